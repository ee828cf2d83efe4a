"""The tokenizer check, on GGUFs that hold a real vocabulary and no weights."""

import json

import numpy as np
import pytest

from scorer.compare.inputs.building import Builder, Inputs
from scorer.compare.inputs.corpus import Corpus
from scorer.compare.measuring import tokenization
from scorer.library.scorer import Scorer
from scorer.reader import files
from scripts import smollm2
from support import models, oracle, small_models
from support.compare import CHAT, LINE, compare
from support.texts import STORY

TEXT = f"So they paid (in 1987) all 25,000.\n\n  It's   so. {STORY}"


def built(scorer, **inputs):
    builder = Builder(scorer, Inputs(**inputs))
    builder.add_files()
    return builder.corpus


@pytest.fixture(scope="module")
def tiny():
    with Scorer(models.path("tiny"), lazy=True) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def corpora(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, content in {
        "a.txt": TEXT,
        "b.txt": "the cat sat",
        "c.jsonl": f"{json.dumps(CHAT[1:])}\n{LINE}",
    }.items():
        (folder / name).write_text(content, encoding="utf-8")
    text = built(tiny, texts=files.find([folder / "a.txt"]), context=37)
    return {
        "text": text,
        "easy": built(tiny, texts=files.find([folder / "b.txt"])),
        "chats": built(tiny, chats=files.find([folder / "c.jsonl"])),
        "version 1": Corpus(text.pieces, text.spare, text.windows, text.files),
    }


@pytest.fixture
def changed(tmp_path):
    def open_with(changes, **settings):
        metadata = smollm2.model_metadata(
            smollm2.read_json(models.hf_folder("tiny") / "config.json")
        )
        metadata = {k: v for k, v in (metadata | models._bpe() | changes).items() if v is not None}
        smollm2.write_gguf(tmp_path / "changed.gguf", metadata, {})
        return Scorer(tmp_path / "changed.gguf", lazy=True, **settings)

    return open_with


def differences(scorer, corpus):
    return {d.kind: d.message for d in tokenization.check(scorer, corpus).differences}


def test_the_same_tokenizer_differs_in_nothing(tiny, corpora):
    for name, corpus in corpora.items():
        check = tokenization.check(tiny, corpus)
        assert not check.differences
        assert check.checked == ["tokens", "flags", "template"][: 2 if name == "version 1" else 3]


def test_a_missing_pre_tokenizer_is_shown_with_an_example(changed, corpora):
    with changed(
        {"tokenizer.ggml.pre": None}, override_kv="tokenizer.ggml.pre=str:default"
    ) as scorer:
        found = {name: differences(scorer, corpus) for name, corpus in corpora.items()}
        counts = f"{len(scorer.tokenize(TEXT))} tokens for {len(oracle.encode(TEXT))}"
    assert found["text"] == {
        "tokens": f"tokenizes otherwise, with {counts}: in a.txt it has ' ' '(' where the "
        "reference has ' ('"
    }
    assert "in a built-in sample it has" in found["easy"]["tokens"]
    assert "in a.txt it has ' ' '('" in found["version 1"]["tokens"]


def test_a_pre_tokenizer_that_we_repair_and_llama_server_does_not_is_reported(tmp_path):
    whole = models.vocabulary("llama-bpe")
    (tmp_path / "old.gguf").write_bytes(whole.read_bytes().replace(b"ggml.pre", b"ggml.xyz", 1))
    with Scorer(whole, lazy=True) as reference, Scorer(tmp_path / "old.gguf", lazy=True) as old:
        (message,) = differences(old, built(reference)).values()
    assert message.startswith("names no tokenizer.ggml.pre")


def test_other_flags_and_another_template_are_shown(changed, corpora):
    template = models.CHAT_TEMPLATE.replace("m.role", "m.role | replace('system', 'user')")
    flags = {f"tokenizer.ggml.add_{end}_token": True for end in ("bos", "eos")}
    with changed(flags | {"tokenizer.chat_template": "{{ bos_token }}" + template}) as scorer:
        found = {name: differences(scorer, corpus) for name, corpus in corpora.items()}
    assert found["chats"] == {
        "flags": "puts '<|endoftext|>' before a prompt, where the reference puts nothing, and "
        "puts EOS after a prompt, where the reference puts nothing",
        "template": "renders 1 of 2 chats otherwise: in c.jsonl, line 2 it has "
        r"'im_start|>user\nBe brief.<|im_end|>\n<|im_' where the reference has "
        r"'im_start|>system\nBe brief.<|im_end|>\n<|i'",
    }
    assert found["text"]["template"].startswith("renders chats otherwise: in a built-in sample")
    assert found["version 1"]["flags"].startswith("puts '<|endoftext|>' before")


def test_a_model_card_quotes_only_the_built_in_samples(tmp_path):
    (small_models.write(tmp_path) / "text.txt").write_text("my secret xyzzy is here")
    chat = [{"role": "user", "content": "secret"}, {"role": "assistant", "content": "xyzzy"}]
    rows = [{"messages": chat}, {"messages": [{"role": "secret", "content": "a"}, chat[1]]}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = (tmp_path / "near.gguf").read_bytes().replace(b"role }}: {{", b"role }}; {{")
    scores = [np.float32(-n).tobytes() for n in range(286, 988)]
    (tmp_path / "near.gguf").write_bytes(model.replace(b"".join(scores), b"".join(scores[::-1])))
    words = [tmp_path / "base.gguf", tmp_path / "near.gguf", "--text", tmp_path / "text.txt"]
    words += ["--chats", tmp_path / "chats.jsonl", "--skip-bad-rows", "--settings", "threads=1"]
    done, card = compare(*words, "--markdown", tmp_path / "a.md"), (tmp_path / "a.md").read_text()
    assert "in text.txt it has" in done.table and "secret" in done.table
    assert card.count("otherwise") == card.count("it has") == card.count("a built-in sample") == 2
    assert "secret" not in card and "xyzzy" not in card


def test_a_template_counts_by_what_it_renders(tiny, corpora):
    def against(template):
        corpus = corpora["chats"]
        sources = corpus.sources.model_copy(update={"template": template})
        return differences(tiny, Corpus(**vars(corpus) | {"sources": sources}))

    assert not against("{# another spelling #}" + models.CHAT_TEMPLATE)
    thinking = models.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>")
    assert "2 of 2 chats" in against(thinking)["template"]  # only the generation prompt differs
