"""POST /scoreproxy/score."""

import pytest

from support import oracle
from support.replies import assert_error
from support.texts import distinct_prefixes, random_ids


def expected(name, context, continuation):
    scores = oracle.scores(name, context + continuation)[len(context) - 1 :]
    return pytest.approx(scores.sum(), abs=oracle.TOLERANCE)


def test_text_against_transformers(smol):
    context, endings = "The capital of the United Kingdom is", [" London", " a large fish", ""]
    london, fish, nothing = smol.score(context, endings)
    for result, ending in ((london, endings[0]), (fish, endings[1])):
        ids = oracle.encode(ending)
        assert result["logprob"] == expected("smol", oracle.encode(context), ids)
        assert result["n_tokens"] == len(ids)
    assert (london["is_greedy"], fish["is_greedy"]) == (True, False)
    assert nothing == {"logprob": 0, "is_greedy": True, "n_tokens": 0}


def test_it_decodes_each_distinct_prefix_once_and_no_last_token(tiny):
    preamble, start = random_ids("preamble", 90), random_ids("start", 4)
    items = [
        {
            "context": preamble + random_ids(question, 10),
            "continuations": [start + random_ids(choice, 3) for choice in range(3)]
            + [[500], [501]],
        }
        for question in range(6)
    ]
    before = tiny.status()["tokens_decoded"]
    usage = tiny.ask("/scoreproxy/score", items=items)["usage"]
    fed = [(item["context"] + ids)[:-1] for item in items for ids in item["continuations"]]
    decoded = tiny.status()["tokens_decoded"] - before
    assert decoded == distinct_prefixes(fed)
    assert usage["prompt_tokens"] == sum(len(ids) + 1 for ids in fed)
    assert usage["prompt_tokens_details"]["cached_tokens"] == sum(map(len, fed)) - decoded


def test_trailing_whitespace_moves_to_the_continuation(tiny):
    assert tiny.score("The sky is ", ["blue"]) == tiny.score("The sky is", [" blue"])


def test_a_token_that_spans_the_boundary_is_scored(tiny):
    assert len(oracle.encode(" blue")) == 1
    assert tiny.score("The sky is bl", ["ue"]) == tiny.score("The sky is", [" blue"])


@pytest.mark.parametrize("context", ["The sky is", "The sky is ", "", [500]])
def test_a_continuation_that_the_tokenizer_drops_is_refused(tiny, context):
    assert oracle.encode("\x04") == []
    items = [{"context": "a", "continuations": [""]}]
    items.append({"context": context, "continuations": ["blue", "\x04"]})
    response = tiny.post("/scoreproxy/score", {"items": items})
    assert_error(response, 400, "item 1: continuation 1 has no tokens")


def test_a_start_token_alone_is_scored(tiny):
    assert tiny.score("", [[0]])[0]["logprob"] == expected("tiny", [0], [0])


@pytest.mark.parametrize("length", [2048, 5000])
def test_truncation_is_not_advised_for_a_continuation_that_is_too_long(tiny, length):
    item = {"context": "a", "continuations": [random_ids("long", length)]}
    response = tiny.post("/scoreproxy/score", {"items": [item], "truncate_prompt_tokens": -1})
    assert_error(response, 400, "maximum context length", "The continuation alone is too long")
    assert "truncate_prompt_tokens" not in response.text


def test_an_empty_context_means_bos(tiny, spm):
    assert tiny.score("", ["Hello"])[0]["logprob"] == expected("tiny", [0], oracle.encode("Hello"))
    assert spm.score("", ["Hello", "<s>Hello"]) == spm.score([], [[15043]]) * 2
    assert spm.score("", ["Hello"])[0]["logprob"] == expected("spm", [1], [15043])


def test_ids_and_text_mix_without_sentencepieces_added_space(spm):
    (result,) = spm.score("Hello", [" world"])
    assert result["logprob"] == expected("spm", [1, 15043], [3186])
    assert (
        spm.score([15043], [" world", [3186]])
        == [result, result]
        == spm.score("Hello", [[3186]]) * 2
    )


def test_logprobs_adds_the_arrays_of_the_continuation(tiny):
    result, empty = tiny.score("The sky is", [" a 🦩 fish", ""], logprobs=2)
    echoed = tiny.echo("The sky is a 🦩 fish", logprobs=2)
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert result["logprobs"][name] == echoed[name][3:]
    assert result["logprobs"]["text_offset"] == [n - 10 for n in echoed["text_offset"][3:]]
    assert empty["logprobs"]["tokens"] == []


def test_a_long_context_is_cut_only_on_request(tiny):
    context, ending = random_ids("long", 3000), [500, 501]
    body = {"items": [{"context": context, "continuations": [ending]}]}
    assert_error(tiny.post("/scoreproxy/score", body), 400, "maximum context length", "3002")
    cut = tiny.score(context, [ending], truncate_prompt_tokens=10)
    assert cut == [tiny.score(context[-8:], [ending])[0] | {"truncated": True}]
    assert_error(
        tiny.post("/scoreproxy/score", body | {"truncate_prompt_tokens": 2}), 400, "no context"
    )


def test_an_overlong_item_is_named(tiny):
    items = [{"context": "a", "continuations": [" b"]} for _ in range(2200)]
    items[1234]["context"] = "word " * 3000
    response = tiny.post("/scoreproxy/score", {"items": items})
    assert_error(response, 400, "item 1234", "maximum context length")
    assert response.json()["error"]["param"] == "items.1234"


def test_a_small_body_cannot_stand_for_a_huge_request(tiny):
    item = {"context": "word " * 100_000, "continuations": ["a"] * 16_000}
    body = {"items": [item], "truncate_prompt_tokens": -1}
    assert_error(tiny.post("/scoreproxy/score", body), 400, "limits.queued_tokens")


def test_a_misspelt_field_is_refused(tiny):
    body = {"items": [{"context": "a", "continuations": ["b"], "sufix": "c"}]}
    assert_error(tiny.post("/scoreproxy/score", body), 400, "items.0.sufix")
