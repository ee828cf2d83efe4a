"""The tokenizer routes, and token strings and offsets over any text."""

import os
import signal
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.text.offsets import locate
from support import models, oracle
from support.replies import E, as_bytes, assert_error
from support.texts import STORY, random_ids

# SmolLM2 has no token for some control characters and lead bytes, and SentencePiece reads U+2581
# as a space. test_lossy_* cover those.
characters = st.characters(
    codec="utf-8", min_codepoint=32, max_codepoint=0x3FFFF, exclude_characters="▁"
)
pieces = characters | st.sampled_from([" ", "  ", "\n", "the", "🦩", "東京", "<s>", "<|im_end|>"])
texts = st.lists(pieces, min_size=1, max_size=12).map("".join)


@pytest.mark.parametrize("name", ["tiny", "spm"])
@settings(max_examples=40)
@given(text=texts)
@example(text=" a")
@example(text="<s> a<s>b")
def test_tokens_spell_the_text_and_offsets_point_into_it(request, name, text):
    proxy = request.getfixturevalue(name)
    arrays = proxy.echo(text, logprobs=3)
    parts = [as_bytes(key) for key in arrays["tokens"]]
    if name == "spm":
        before = [b"<s>", *parts]
        parts = [
            p.removeprefix(b" ") if b == b"<s>" else p for p, b in zip(parts, before, strict=False)
        ]
    assert b"".join(parts) == text.encode()
    character_ends = list(accumulate(len(character.encode()) for character in text))
    starts = list(accumulate(map(len, parts), initial=0))[:-1]
    assert arrays["text_offset"] == [bisect_right(character_ends, start) for start in starts]
    for token, top in zip(arrays["tokens"], arrays["top_logprobs"], strict=True):
        assert top is None or (next(iter(top)) == token and len(top) in (3, 4))

    ids = proxy.tokenize(text)
    assert proxy.ask("/detokenize", tokens=ids)["prompt"] == text
    assert proxy.echo(ids, logprobs=3) == arrays


def test_lossy_tokenizers_still_give_offsets_in_the_text(tiny, spm):
    assert spm.echo("a▁b c")["text_offset"] == [0, 1, 3]
    # Phi-3's special tokens swallow the whitespace after them.
    assert locate("<|end|>\n  Hi you", [b"<|end|>", b"Hi", b" you"], [False] * 3) == [0, 10, 12]
    assert tiny.echo("a\x04b c")["text_offset"] == [0, 2, 3]


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "gemma-4", "qwen2", "phi-3"])
@pytest.mark.quick
def test_no_two_ids_share_a_key_in_real_vocabularies(name):
    tokenizer = LlamaTokenizer(ScorerOptions.of(str(models.vocabulary(name)), ScorerSettings()))
    vocabulary, text = tokenizer.vocabulary, " naïve 東京 🦩\nA  b"
    assert len(set(vocabulary.keys)) == len(vocabulary)
    assert vocabulary.prompt_text(tokenizer.encode(text, True)) == text


def test_tokenize(tiny, spm):
    ids = oracle.encode(STORY)
    assert tiny.ask("/tokenize", prompt=STORY) == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 2048,
    }
    assert spm.ask("/tokenize", prompt="Hello")["tokens"] == [1, 15043]
    assert spm.tokenize("Hello") == [15043]


def test_detokenize_keeps_llama_servers_content(spm):
    ids = [1, 15043, 3186, 243, 2, 15043]
    reply = spm.ask("/detokenize", tokens=ids)
    assert reply["content"] == spm.upstream.ask("/detokenize", tokens=ids)["content"]
    assert reply["prompt"] == "<s>Hello world\ufffd</s>Hello"
    assert_error(spm.post("/detokenize", {"tokens": [32000]}), 400, "32000")


def test_tokenizer_info(tiny, spm):
    assert tiny.get("/tokenizer_info").json()["chat_template"] == models.CHAT_TEMPLATE
    info = spm.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "</s>", None)


def test_they_do_not_wait_behind_scoring(tiny):
    scorer = tiny.status()["scorer_pid"]
    os.kill(scorer, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            scoring = pool.submit(tiny.complete, random_ids("stuck", 9), **E, max_tokens=0)
            assert tiny.ask("/detokenize", tokens=tiny.tokenize("a b"))["prompt"] == "a b"
            assert tiny.get("/tokenizer_info").ok and not scoring.done()
        finally:
            os.kill(scorer, signal.SIGCONT)
    assert scoring.result()["choices"]
