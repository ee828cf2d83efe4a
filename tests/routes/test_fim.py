"""Fill-in-the-middle through `suffix`."""

from contextlib import ExitStack

import pytest

from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.text.vocabulary import FimTokens
from support import models, oracle, servers, wire
from support.models import FIM_IDS
from support.replies import FOREVER, E, assert_error, events, join

PREFIX, SUFFIX = "def add(a, b):\n    ", "\n    return total\n"
FILES = [{"filename": "util.py", "text": "ZERO = 0\n"}, {"text": "ONE = 1\n"}]
GREEDY = {"max_tokens": 8, "temperature": 0, "cache_prompt": False}
PRE, SUF, MID = (FIM_IDS[role] for role in ("pre", "suf", "mid"))


@pytest.fixture(scope="module")
def fim():
    with servers.pair(models.path("fim_by_text"), "--context-shift", "-c", 4096) as proxy:
        yield proxy


def middle(proxy, prompt=PREFIX, suffix=SUFFIX, **fields):
    return proxy.complete(prompt, suffix=suffix, return_token_ids=True, **GREEDY | fields)[
        "choices"
    ][0]


def between_markers(ids):
    return ids[ids.index(PRE) + 1 : ids.index(SUF)], ids[ids.index(SUF) + 1 : ids.index(MID)]


@pytest.mark.parametrize(
    ("name", "order"),
    [("fim", "prefix_first"), ("fim_repo", "prefix_first"), ("fim_repo", "suffix_first")],
)
def test_ids_and_output_equal_those_of_infill(name, order):
    flags = ["--spm-infill"] if order == "suffix_first" else []
    with servers.pair(models.path(name), "-c", 4096, *flags) as proxy:
        for files in ([], FILES):
            ours = middle(proxy, input_extra=files)
            body = {"input_prefix": PREFIX, "input_suffix": SUFFIX, "input_extra": files}
            theirs = proxy.ask("/infill", **body, **GREEDY, return_tokens=True)
            assert (
                proxy.ask("/detokenize", tokens=ours["prompt_token_ids"])["content"]
                == theirs["prompt"]
            )
            assert len(ours["prompt_token_ids"]) == theirs["tokens_evaluated"]
            assert ours["token_ids"] == theirs["tokens"]
            # /infill's prompt is in a slot's cache now, and matches ours id for id.
            again = middle(proxy, input_extra=files, cache_prompt=True, id_slot=theirs["id_slot"])
            assert again["text"] == ours["text"]
            reply = proxy.complete(
                PREFIX, suffix=SUFFIX, input_extra=files, max_tokens=1, id_slot=theirs["id_slot"]
            )
            assert (
                reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                == theirs["tokens_evaluated"] - 1
            )
        status = proxy.status()["fim"]
        assert (status["order"], status["tokens"]["mid"]) == (order, MID)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("fim_repo", tuple(FIM_IDS.values())),
        ("fim_old_keys", (PRE, SUF, MID)),
        ("fim_by_text", (PRE, SUF, MID)),
        ("qwen2", (None, None, None)),  # these two files predate Qwen's FIM tokens
        ("qwen35", (None, None, None)),
        ("starcoder", ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")),
        ("deepseek-coder", ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")),
    ],
)
def test_detection(file, expected):
    path = models.path(file) if file in models.RECIPES else models.vocabulary(file)
    vocabulary = LlamaTokenizer(ScorerOptions.of(str(path), ScorerSettings())).vocabulary
    found = vocabulary.fim[: len(expected)]
    assert expected in (found, tuple(map(vocabulary.spelling, found)))


def test_an_empty_suffix_selects_it_and_null_does_not(fim):
    assert between_markers(middle(fim, "import ", "")["prompt_token_ids"]) == (
        oracle.encode("import "),
        [],
    )
    assert middle(fim, "import ", None)["prompt_token_ids"] == oracle.encode("import ")


def test_marker_text_in_code_stays_text(fim):
    code = "x = '<|fim_suffix|>'"
    ids = middle(fim, code, code, input_extra=[{"filename": code, "text": code}])[
        "prompt_token_ids"
    ]
    assert ids.count(SUF) == 1
    assert fim.score(code, [code], suffix=code)[0]["n_tokens"] == len(between_markers(ids)[0])


def test_the_whole_context_is_used_and_cut_only_on_request(fim):
    prefix, suffix = between_markers(
        middle(fim, " a" * 2500, " b" * 1000, max_tokens=0)["prompt_token_ids"]
    )
    assert (len(prefix), len(suffix)) == (2500, 1000)
    body = {"prompt": " a" * 4000 + " x", "suffix": " y" + " b" * 1000}
    assert_error(fim.post("/v1/completions", body), 400, "maximum context length")
    ids = middle(fim, *body.values(), truncate_prompt_tokens=11)["prompt_token_ids"]
    assert between_markers(ids) == (oracle.encode(" a a a a a x"), oracle.encode(" y b"))


def test_lists_n_stop_logprobs_and_the_engines_route(fim):
    body = {"prompt": [PREFIX, "x = "], "suffix": SUFFIX, "n": 2, "logprobs": 1, "stop": ["c"]}
    body |= GREEDY | {"grammar": 'root ::= "abcd"', "return_token_ids": True}
    choices = fim.ask("/v1/engines/copilot/completions", **body)["choices"]
    assert [choice["text"] for choice in choices] == ["ab"] * 4
    for choice in choices:
        expected = oracle.scores("tiny", choice["prompt_token_ids"] + choice["token_ids"])
        oracle.assert_close(
            choice["logprobs"]["token_logprobs"], expected[-len(choice["token_ids"]) :]
        )
    streamed = join(events(fim.post("/v1/engines/copilot/completions", body | {"stream": True})))
    assert [(choice["text"], choice["finish_reason"]) for choice in streamed] == [
        ("ab", "stop")
    ] * 4


@pytest.mark.parametrize(
    ("name", "flags", "settings"),
    [
        ("fim_repo", ["--special"], {}),
        ("tiny", [], {f"fim_tokens_{role}": token for role, token in FIM_IDS.items()}),
    ],
    ids=["found", "named"],
)
def test_generation_ends_at_pad_rep_and_sep_unseen(name, flags, settings):
    with servers.pair(models.path(name), *flags, **settings) as proxy:
        for role in ("pad", "rep", "sep"):
            fields = {"logit_bias": [[FIM_IDS[role], 100]]}
            plain = middle(proxy, **fields)
            assert (plain["text"], plain["finish_reason"], len(plain["token_ids"])) == (
                "",
                "stop",
                1,
            )
            body = {"prompt": PREFIX, "suffix": SUFFIX, "stream": True} | GREEDY | fields
            (streamed,) = join(events(proxy.post("/v1/completions", body)))
            assert (streamed["text"], streamed["finish_reason"]) == ("", "stop")


def test_editors_stream_without_a_limit_and_hang_up(fim):
    body = {"prompt": PREFIX, "suffix": SUFFIX, "stream": True} | FOREVER
    with ExitStack() as stack:
        for _ in range(3):
            stream = stack.enter_context(wire.start_post(fim, "/v1/completions", body))
            received = b""
            while received.count(b"data: ") <= 20:
                received += wire.read_until(stream, b"data: ")
            assert b"[DONE]" not in received
        assert fim.upstream.busy_slots() == 3
    fim.upstream.wait_until_idle()


def test_a_middles_score_and_its_sharing(fim):
    middles, before = ["total = a + b", "total = a - b", "pass"], fim.status()["tokens_decoded"]
    results = fim.score(PREFIX, middles, suffix=SUFFIX, input_extra=FILES)
    context = middle(fim, input_extra=FILES, max_tokens=0)["prompt_token_ids"]
    for text, result in zip(middles, results, strict=True):
        expected = oracle.scores("tiny", context + oracle.encode(text))[len(context) - 1 :]
        assert result["logprob"] == pytest.approx(expected.sum(), abs=oracle.TOLERANCE)
    assert fim.status()["tokens_decoded"] - before <= len(context) + 5
    assert_error(
        fim.post("/v1/completions", E | {"prompt": "a", "suffix": "b"}), 400, "/scoreproxy/score"
    )


def test_a_model_without_the_tokens(tiny):
    body = {"prompt": PREFIX, "suffix": SUFFIX} | GREEDY
    assert_error(
        tiny.post("/v1/completions", body), 501, "PRE, SUF, MID", "fim.fallback: drop_suffix"
    )
    assert middle(tiny, suffix="")["prompt_token_ids"] == oracle.encode(PREFIX)


def test_settings_drop_the_suffix_or_fix_the_order(fim):
    with servers.proxy(fim.upstream, fim_enabled="false", fim_fallback="drop_suffix") as proxy:
        response = proxy.post("/v1/completions", {"prompt": PREFIX, "suffix": SUFFIX} | GREEDY)
        assert response.headers["X-Scoreproxy-Fim"] == "suffix-dropped"
        assert response.json()["usage"]["prompt_tokens"] == len(oracle.encode(PREFIX))
        assert proxy.status()["fim"] == {"tokens": FimTokens()._asdict(), "order": None}
    with servers.proxy(
        fim.upstream, fim_order="suffix_first", fim_tokens_mid="<gh_stars>"
    ) as proxy:
        ids = middle(proxy)["prompt_token_ids"]
        assert ids.index(SUF) < ids.index(PRE) and ids[-1] == 7
