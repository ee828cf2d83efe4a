"""Replies, moments, windows and words, in the library and over HTTP, against Transformers."""

import copy
import re
from contextlib import suppress
from functools import partial
from itertools import pairwise

import jinja2
import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from scorer import InputError, Scorer, Unsupported
from support import models, oracle
from support.replies import assert_error
from support.texts import STORY, random_ids

ROUTE = "/scoreproxy/score"
ASKED = [{"role": "user", "content": "What is the capital of France?"}]
TOOL = {"name": "look", "description": "Looks", "parameters": {"type": "object", "properties": {}}}
AWKWARD = " Ünïcode  東京 🦩\nnext line,\tdone. "
# How the vendored templates end the assistant's turn. Our vocabulary has one token for that.
END_OF_TURN = re.compile(
    r"<\|(eot_id|end|return|end_of_text|END_OF_TURN_TOKEN|assistant_end|end_of_msg|eot|endofturn)\|>"
    r"|<end_of_turn>|<turn\|>|<｜end▁of▁sentence｜>|</s>|<SPECIAL_12>|<seed:eos>|\[e~\["
)


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture(scope="module")
def scorer():
    with Scorer(models.path("tiny"), threads=1, max_context=2048) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def sentencepiece():
    with Scorer(models.path("spm"), threads=1, chat_template=models.CHAT_TEMPLATE) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def theirs():
    special = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    return PreTrainedTokenizerFast.from_pretrained(models.smol_folder(), **special)


def with_template(scorer, template):
    other = copy.copy(scorer)  # so that each template needs no process of its own
    other.chat_template = template
    return other


def rendered(theirs, template, reply):
    """Transformers' text. Some templates demand tools, or a field of reasoning."""
    tool = {"type": "function", "function": TOOL}
    demands = [({}, {}), ({"reasoning_content": ""}, {}), ({}, {"tools": [tool]})]
    demands.append(({}, {"functions": "[]", "datetime": "today"}))
    for fields, variables in demands:
        with suppress(jinja2.TemplateError, TypeError):
            chat, options = [*ASKED, reply | fields], {"chat_template": template, **variables}
            return chat[-1], variables, theirs.apply_chat_template(chat, tokenize=False, **options)
    return reply, {}, ""


def test_a_reply_is_its_tokens_and_its_end_token_on_each_vendored_template(scorer, theirs):
    answer, compared, closed = "Paris, on the Seine 🦩", 0, 0
    for path in sorted(models.template("any").parent.glob("*.jinja")):
        template = END_OF_TURN.sub("<|im_end|>", path.read_text(encoding="utf-8"))
        reply, variables, text = rendered(theirs, template, said(answer))
        ask = partial(with_template(scorer, template).score, chat_template_args=variables, top=0)
        if answer not in text:  # such as the templates of speech models
            with pytest.raises(InputError, match="template"):
                ask([(ASKED, reply)])
            continue
        encoded = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, start = encoded["input_ids"], text.rindex(answer)
        first, last = encoded.char_to_token(start), start + len(answer)
        stop = max(n for n, (a, _) in enumerate(encoded["offset_mapping"]) if a < last) + 1
        if ends := [n for n in range(stop, len(ids)) if ids[n] in (0, 2)]:
            stop, closed = ends[0] + 1, closed + 1
        (score,) = ask([(ASKED, reply)])
        assert [token.id for token in score.tokens] == ids[first:stop], path.name
        expected = oracle.last_scores("tiny", ids[:stop], stop - first)
        oracle.assert_close([token.logprob for token in score.tokens], expected)
        compared += 1
    assert compared >= 70 and closed >= 50


def test_a_reply_gets_bos_once_and_may_be_truncated(sentencepiece):
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    scorer = with_template(sentencepiece, template + "{% endfor %}")
    ids = scorer.tokenize(
        scorer.apply_chat_template([*ASKED, said("Paris")], add_generation_prompt=False)
    )
    score, *_ = scorer.score([(ASKED, [said("Paris")]), (ids, [5]), ("a", "b")])
    assert ids.count(1) == 1 and (score.n_tokens, score.truncated) == (2, False)
    assert score.logprob == pytest.approx(oracle.scores("spm", ids)[-2:].sum(), abs=2e-2)
    (cut,) = scorer.score([(ASKED, said("Paris"))], truncate=5)
    assert cut.truncated and cut == scorer.score([(ids[-5:-2], ids[-2:])])[0]


def test_reasoning_and_tool_calls_are_scored_or_refused(scorer):
    qwen = with_template(scorer, models.template("Qwen-Qwen3-0.6B").read_text(encoding="utf-8"))
    call = {"type": "function", "function": {"name": "look", "arguments": '{"at":7}'}}
    thought, calling = said("Paris", reasoning_content="Hmm"), said(None, tool_calls=[call])
    scores = qwen.score([(ASKED, thought), (ASKED, calling)], top=0)
    texts = [scorer.detokenize([token.id for token in score.tokens]) for score in scores]
    assert texts[0] == "Hmm\n</think>\n\nParis<|im_end|>"
    assert texts[1].endswith('{"name": "look", "arguments": {"at": 7}}\n</tool_call><|im_end|>')
    with pytest.raises(InputError, match="item 1: this chat has reasoning that the template drops"):
        scorer.score([(ASKED, said("Paris")), (ASKED, thought)])
    assert scorer.score([(ASKED, said(""))])[0].n_tokens == 1


@pytest.mark.parametrize(
    ("context", "reply", "phrase"),
    [
        ("a text", said("b"), "must be a list of messages"),
        (ASKED, ASKED[0], 'the role "assistant"'),
        (ASKED, [said("a"), said("b")], "one message"),
        (ASKED, said(5), "must be text"),
        (ASKED, said("a\ud83d"), "surrogate"),
        (ASKED, said("", tool_calls=[{"function": {"name": "f"}}]), "renders nothing of this"),
        (ASKED, said("word " * 3000), "maximum context length"),
    ],
)
def test_a_bad_reply_is_named(scorer, context, reply, phrase):
    with pytest.raises(InputError, match=f"item 1: .*{phrase}"):
        scorer.score([(ASKED, said("a")), (context, reply)])


def moments_of(rows):
    rows = rows.astype(np.float64)
    entropy = -(np.exp(rows) * rows).sum(1)
    return entropy, (np.exp(rows) * rows**2).sum(1) - entropy**2


def test_moments_of_a_real_model(smol):
    ids = oracle.encode(STORY[:150])
    entropy, variance = moments_of(oracle.rows("smol", ids)[:-1])
    item = {"context": ids[:1], "continuations": [ids[1:]]}
    ((answer,),) = smol.ask(ROUTE, items=[item], moments=True)["results"]
    assert np.ptp(entropy) > 3
    oracle.assert_close(answer["logprobs"]["entropy"], entropy, 1e-2)
    np.testing.assert_allclose(answer["logprobs"]["variance"], variance, rtol=1e-2, atol=1e-2)


def test_moments_are_computed_even_for_cached_tokens_and_change_no_score(scorer):
    ids = random_ids("moments", 12)
    plain, (first, *tokens) = scorer.score_tokens(ids), scorer.score_tokens(ids, moments=True)
    assert first.entropy is plain[1].entropy is None
    assert [token.logprob for token in tokens] == [token.logprob for token in plain[1:]]
    entropy, variance = moments_of(oracle.rows("tiny", ids)[:-1])
    oracle.assert_close([token.entropy for token in tokens], entropy, 1e-3)
    oracle.assert_close([token.variance for token in tokens], variance, 1e-3)
    (score,) = scorer.score([(ids[:8], ids[8:])], moments=True)
    assert [token.entropy for token in score.tokens] == [token.entropy for token in tokens[7:]]


def test_each_token_spans_what_transformers_says(scorer, theirs):
    spans = theirs(AWKWARD, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    (score,) = scorer.score([("", AWKWARD)], top=0)
    for tokens in (score.tokens, *(scorer.score_tokens(AWKWARD, window=w) for w in (None, 5))):
        assert [(token.offset, token.end) for token in tokens] == spans


@pytest.mark.parametrize("stride", [None, 7])
def test_tokens_in_windows_add_up_to_the_perplexity(scorer, stride):
    tokens = scorer.score_tokens(STORY[:400], window=30, stride=stride)
    whole = scorer.perplexity(STORY[:400], window=30, stride=stride)
    assert "".join(token.text for token in tokens) == STORY[:400]
    assert sum(token.logprob for token in tokens) == pytest.approx(whole.logprob, abs=1e-9)
    fed = [token.id for token in tokens[-31:]]
    assert tokens[-1].logprob == pytest.approx(oracle.scores("tiny", fed)[-1], abs=2e-2)


def test_a_score_says_whether_its_context_was_cut(scorer, sentencepiece):
    ids = [1, *random_ids("cut", 9)]
    for model, enough in ((scorer, 11), (sentencepiece, 10)):  # the second adds its BOS anyway
        assert not model.score([(ids, [5])], truncate=enough)[0].truncated
        assert model.score([(ids, [5])], truncate=enough - 1)[0].truncated
    scores = scorer.score([("word " * 50_000, "a"), ("word", " a")], truncate=100)
    assert [score.truncated for score in scores] == [True, False]


@pytest.mark.parametrize("name", ["tiny", "spm"])
def test_words_and_their_correction_against_transformers(scorer, sentencepiece, name):
    model = scorer if name == "tiny" else sentencepiece
    text, pieces = "The flamingos weren't 12 at 東京.", model.vocabulary.pieces
    ids = [model.vocabulary.start, *model.tokenize(text)]
    rows, plain, corrected = oracle.rows(name, ids), [], []
    starts = np.array([piece.startswith(b" ") for piece in pieces])
    mass = np.logaddexp.reduce(rows[:, starts], axis=1)
    bounds = [0, *(n for n in range(1, len(ids) - 1) if starts[ids[n + 1]]), len(ids) - 1]
    for first, stop in pairwise(bounds):
        plain.append(sum(rows[n, ids[n + 1]] for n in range(first, stop)))
        corrected.append(plain[-1] + mass[stop] - (mass[first] if first else 0))
    for correction, expected in ((False, plain), (True, corrected)):
        words = model.score_words(text, bow_correction=correction)
        assert [word.text for word in words] == text.split()
        oracle.assert_close([word.logprob for word in words], expected)
        assert model.score_words(text + "\n", bow_correction=correction) == words


@pytest.mark.parametrize("window", [None, 4])
def test_words_cover_any_whitespace_and_any_length(scorer, window):
    text = AWKWARD.rstrip()
    words = scorer.score_words(text, window=window)
    assert [text[word.offset : word.end] for word in words] == text.split()
    total = scorer.perplexity(text, window=window).logprob
    assert sum(word.logprob for word in words) == pytest.approx(total, abs=1e-9)
    # The corrections cancel, but for the one after the last word.
    ids = [0, *scorer.tokenize(text)][-(window or 0) :]
    starts = [piece.startswith(b" ") for piece in scorer.vocabulary.pieces]
    last = np.logaddexp.reduce(oracle.rows("tiny", ids)[-1, starts])
    words = scorer.score_words(text, window=window, bow_correction=True)
    assert sum(word.logprob for word in words) == pytest.approx(total + last, abs=1e-3)


def test_a_word_without_tokens_is_an_error_and_a_spelt_bos_is_no_word(scorer):
    with pytest.raises(InputError, match="word at character 2 has no tokens"):
        scorer.score_words("a \x04 b")
    assert scorer.score_words(" \n") == []
    (spelt,), (plain,) = scorer.score_words("<|endoftext|>Hi"), scorer.score_words("Hi")
    assert (spelt.text, spelt.offset, spelt.logprob) == ("Hi", 13, plain.logprob)


def test_the_route_gives_the_bits_of_the_library(tiny, scorer):
    def columns(tokens):
        names = {"token_logprobs": "logprob", "text_offset": "offset", "text_end": "end"}
        names |= {"entropy": "entropy", "variance": "variance", "tokens": "text"}
        return {name: [getattr(token, own) for token in tokens] for name, own in names.items()}

    endings = [said("Paris 🦩"), "Paris", [said("Rome")], ""]
    items = [{"text": AWKWARD}, {"messages": ASKED, "continuations": endings}, {"text": [7, 8]}]
    reply = tiny.ask(ROUTE, items=items, moments=True, window=8, stride=3)
    scores = scorer.score([(ASKED, ending) for ending in endings], moments=True)
    lossy = {"messages": ASKED, "continuations": [said("Rome", reasoning_content="Hmm")]}
    assert_error(tiny.post(ROUTE, {"items": [lossy]}), 400, "reasoning that the template drops")
    texts = [scorer.score_tokens(t, moments=True, window=8, stride=3) for t in (AWKWARD, [7, 8])]
    answers = [answer for answers in reply["results"] for answer in answers]
    for answer, tokens in zip(
        answers, [texts[0], *(s.tokens for s in scores), texts[1]], strict=True
    ):
        del answer["logprobs"]["top_logprobs"]
        assert answer["logprobs"] == columns(tokens)
        assert (answer["logprob"], answer["n_tokens"]) == (
            sum(t.logprob for t in tokens),
            len(tokens),
        )
    item = {"context": "one two three", "continuations": [" four", " four five six"]}
    (answers,) = tiny.ask(ROUTE, items=[item], truncate_prompt_tokens=4)["results"]
    assert [answer["truncated"] for answer in answers] == [False, True]


@pytest.mark.parametrize(
    ("item", "fields", "phrase"),
    [
        ({"context": "a", "continuations": [said("b")]}, {}, "a reply follows messages"),
        ({"messages": ASKED, "continuations": ASKED}, {}, "item 1: a reply must be"),
        (
            {"messages": ASKED, "continuations": [said("a")], "continue_final_message": True},
            {},
            "new turn",
        ),
        ({"text": ""}, {}, "item 1: the text is empty"),
        ({"text": [10**6]}, {}, "item 1: token id"),
        ({"text": "a", "context": "b"}, {}, "cannot be combined with context"),
        ({"text": "a"}, {"window": 4, "stride": 5}, "stride must be"),
        ({"text": "a"}, {"truncate_prompt_tokens": 5}, "no truncate_prompt_tokens"),
        ({"text": "a " * 20_000}, {"window": 2000, "stride": 1}, "limits.queued_tokens"),
        ({"context": "a", "continuations": ["b"]}, {"window": 4}, "only to items with a text"),
    ],
)
def test_the_route_names_what_is_wrong(tiny, item, fields, phrase):
    items = [{"context": "a", "continuations": ["b"]}, item]
    assert_error(tiny.post(ROUTE, {"items": items, **fields}), 400, phrase)


def test_the_server_engine_scores_replies_and_words_and_refuses_the_rest_by_name(tiny, scorer):
    with Scorer(tiny.upstream.url) as remote:
        ours, local = (model.score([(ASKED, said("Paris"))])[0] for model in (remote, scorer))
        assert ours.n_tokens == local.n_tokens
        assert ours.logprob == pytest.approx(local.logprob, abs=2e-2)
        ours, local = ([w.logprob for w in m.score_words("Owls hunt")] for m in (remote, scorer))
        oracle.assert_close(ours, local)
        with pytest.raises(Unsupported, match=r"^moments needs the logits"):
            remote.score_tokens("a b", moments=True)
        with pytest.raises(Unsupported, match=r"^bow_correction needs the logits"):
            remote.score_words("a b", bow_correction=True)
