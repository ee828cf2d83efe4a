"""Scores from llama-server's HTTP API alone, against Transformers and the local engine."""

import itertools
import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorer import InputError, LoadError, Scorer, Unsupported
from scorer.engine.readers import StatisticsReader
from scorer.library import bulk
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.work import Span
from scripts import smollm2
from support import models, oracle, servers
from support.replies import E, assert_error, events, in_parallel, join
from support.texts import STORY, distinct_prefixes, few_shot_questions, random_ids

# Parts of characters, special and end-of-generation tokens, NUL, and tokens that repeat.
AWKWARD = "東京 🦩 <|im_start|>a<|im_end|> b<|endoftext|><reponame> a a a\0\0 x\x80 \ufffd done"
SCORING = E | {"prompt": "a b", "max_tokens": 0}


@pytest.fixture(scope="module")
def remote():
    with servers.remote_pair(models.path("tiny")) as proxy:
        yield proxy


def scores(scorer, ids):
    (score,) = scorer.score([(ids[:1], ids[1:])], top=0)
    return [token.logprob for token in score.tokens]


def awkward_ids(scorer):
    pieces = scorer.vocabulary.pieces
    nul = [token for token, piece in enumerate(pieces) if b"\0" in piece]
    ends = sorted(scorer.vocabulary.end_tokens)
    assert nul and ends
    return [*scorer.tokenize(AWKWARD + STORY[:80]), *nul, *ends, len(pieces) - 1, 500]


@pytest.mark.parametrize("name", ["tiny", "spm", "sliding", "hybrid", "recurrent", "moe", "smol"])
def test_every_kind_of_token_matches_transformers(name):
    with (
        servers.remote_server(models.path(name), *servers.EXACT) as server,
        Scorer(server.remote_url) as scorer,
    ):
        ids = [1, *awkward_ids(scorer)]  # 1 is the BOS that `spm` asks for
        expected = oracle.scores(name, ids)
        oracle.assert_close(scores(scorer, ids), expected, 2e-3)
        scorer.unload()  # the same prompts then reach llama-server again
        oracle.assert_close(scores(scorer, ids[:20]), expected[:19], 2e-3)
        assert scorer.vocabulary.is_recurrent == (name in ("hybrid", "recurrent"))
        assert (scorer.engine, scorer.repeatable) == ("server", False)


@pytest.mark.parametrize("name", ["spm", "fim_repo", "undeclared", "thinker"])
def test_the_vocabulary_is_the_one_that_libllama_reads(name):
    own = LlamaTokenizer(ScorerOptions.of(str(models.path(name)), ScorerSettings())).vocabulary
    with (
        servers.llama_server(models.path(name), "-c", 4096) as server,
        Scorer(server.url) as scorer,
    ):
        found = scorer.vocabulary
    same = ("pieces", "keys", "control", "fallback_bytes", "bos", "eos", "asks_for_bos")
    for field in (*same, "adds_space", "kind", "trained_context"):
        assert getattr(found, field) == getattr(own, field), field
    assert found.fim[:3] == own.fim[:3] and found.end_tokens == own.end_tokens
    assert own.fim.missing() or found.fim == own.fim._replace(pad=None)
    assert not own.adds_space or found.special == own.special
    assert (found.chat_template or "").strip() == (own.chat_template or "").strip()


@settings(max_examples=15)
@given(st.lists(st.integers(0, 49151) | st.integers(0, 260), min_size=2, max_size=24))
def test_any_ids_are_scored_and_llama_server_lives(remote, ids):
    oracle.assert_close(remote.scores(ids), oracle.scores("tiny", ids))
    assert remote.upstream.process.poll() is None and remote.upstream.get("/health").ok


def test_tokens_that_the_gguf_bans_from_sampling_are_scored():
    ids = [5, 700, 701, 800, 111]
    with servers.remote_server(models.path("suppressing")) as server:
        with Scorer(server.remote_url) as scorer:
            oracle.assert_close(scores(scorer, ids), oracle.scores("tiny", ids))


def test_scores_below_what_a_float32_probability_holds(tmp_path):
    folder, file = models.hf_folder("tiny"), tmp_path / "sharp.gguf"
    config = smollm2.read_json(folder / "config.json")
    tensors = smollm2.read_tensors(folder, config)
    tensors["output_norm.weight"] = tensors["output_norm.weight"] * 30  # and so are the logits
    metadata = smollm2.model_metadata(config) | smollm2.tokenizer_metadata(folder)
    smollm2.write_gguf(file, metadata, tensors)
    ids = [*random_ids("sharp", 12), 111, 156]
    with Scorer(file) as local:
        expected = scores(local, ids)
    assert min(expected) < -110
    with servers.remote_server(file) as server, Scorer(server.remote_url) as scorer:
        np.testing.assert_allclose(scores(scorer, ids), expected, rtol=5e-3, atol=2e-2)


@pytest.mark.parametrize(
    "flags",
    [
        ("--ignore-eos", "-n", 1, "--mirostat", 2, "--repeat-penalty", 1.8, "-l", "700-inf"),
        ("--top-k", 1, "--dry-multiplier", 2, "--xtc-probability", 1, "-r", "a", "--special"),
        ("--backend-sampling", "--cache-reuse", 2, "--presence-penalty", 2, "--dynatemp-range", 1),
        servers.drafting(models.path("tiny")),
    ],
    ids=["limits", "samplers", "backend sampling", "speculation"],
)
def test_llama_servers_defaults_change_no_score(flags):
    with servers.llama_server(models.path("tiny"), *flags) as server, Scorer(server.url) as scorer:
        ids = [5, 700, *awkward_ids(scorer)]
        for some in (ids, ids[:3] + ids[9:]):
            oracle.assert_close(scores(scorer, some), oracle.scores("tiny", some))


@pytest.mark.parametrize(
    ("name", "flags", "phrase"),
    [("tiny", ("--grammar", "root ::= [a-z]+"), "--grammar"), ("bert", (), "embedding")],
)
def test_a_server_that_cannot_score_is_refused_with_the_cause(name, flags, phrase):
    with servers.llama_server(models.path(name), *flags) as server:
        with pytest.raises(Unsupported, match=phrase):
            Scorer(server.url)
        assert server.get("/health").ok


def test_nan_is_an_error_and_llama_server_lives():
    with servers.remote_pair(models.path("broken")) as proxy:
        reply = proxy.post("/v1/completions", SCORING | {"prompt": [5, 666, 500, 501]})
        assert_error(reply, 500, "NaN")
        assert proxy.upstream.get("/health").ok


def close(first, second):
    """Equal replies, but for rounding and for what only the local engine knows."""
    if isinstance(second, dict) and first.keys() != second.keys():
        # Rounding may swap the last of a top for the next, if the two are all but tied.
        (ours,), (theirs,) = first.keys() - second.keys(), second.keys() - first.keys()
        assert (ours, theirs) == ([*first][-1], [*second][-1])
        assert first[ours] == pytest.approx(second[theirs], abs=5e-3)
        close(dict([*first.items()][:-1]), dict([*second.items()][:-1]))
    elif isinstance(second, dict):
        for key in second.keys() - {"id", "created", "model", "system_fingerprint", "usage"}:
            if key != "timings" and not (key == "rank" and second[key] > 20):
                close(first[key], second[key])
    elif isinstance(second, list):
        for one, other in zip(first, second, strict=True):
            close(one, other)
    else:
        assert first == (pytest.approx(second, abs=2e-2) if type(second) is float else second)


CHAT = {"messages": [{"role": "user", "content": "Hi 🦩"}], "max_tokens": 2, "temperature": 0}
TEXT = {"prompt": ["A 🦩 b", "<s>c</s> d"], "max_tokens": 1, "temperature": 0}
ITEMS = [
    {"context": "The sky is ", "continuations": ["blue", "blue 🦩", ""]},
    {"context": "", "continuations": ["Hi"]},
]


def test_every_route_answers_as_the_local_engine_does(spm):
    with servers.proxy(spm.upstream, "--engine", "server") as on_server:
        for path, body in [
            ("/v1/completions", TEXT | {"echo": True, "logprobs": 2}),
            ("/v1/completions", TEXT | {"echo": True, "logprobs": 25, "add_special_tokens": False}),
            ("/v1/completions", TEXT | {"prompt_logprobs": 1, "truncate_prompt_tokens": 3}),
            ("/v1/completions", TEXT | {"logprob_token_ids": [2, 200, 900], "max_tokens": 2}),
            ("/v1/chat/completions", CHAT | {"prompt_logprobs": 0, "logprobs": True}),
            ("/scoreproxy/score", {"items": ITEMS, "logprobs": 1}),
            ("/tokenize", {"prompt": "A 🦩</s> b"}),
            ("/detokenize", {"tokens": [1, 319, 2, 289]}),
        ]:
            if "messages" in body:
                body = body | {"top_logprobs": 1}
            close(on_server.ask(path, **body), spm.ask(path, **body))
        body = TEXT | {"echo": True, "logprobs": 1, "stream": True}
        close(*(join(events(p.post("/v1/completions", body))) for p in (on_server, spm)))


@pytest.mark.parametrize(
    ("name", "flags"), [("fim_repo", ("--spm-infill", "-c", 4096)), ("fim_by_text", ())]
)
def test_a_middle_is_scored_as_the_local_engine_scores_it(name, flags):
    with servers.pair(models.path(name), *flags) as local:
        with servers.proxy(local.upstream, "--engine", "server") as on_server:
            files = {"suffix": " c", "input_extra": [{"text": "x = 1"}]}
            close(*(proxy.score("a", [" b"], **files) for proxy in (on_server, local)))


def test_a_middle_is_refused_if_llama_server_hides_a_token_of_its_layout():
    with servers.remote_pair(models.path("fim_repo")) as proxy:
        items = [{"context": "a", "continuations": ["b"], "suffix": "c"}]
        assert_error(proxy.post("/scoreproxy/score", {"items": items}), 501, "fim.tokens")


def test_a_rank_is_exact_or_null(remote):
    ids = [5]
    for rank in (1, 7, 20, 21, 3000):
        ids.append(int(np.argsort(-oracle.rows("tiny", ids)[-1])[rank - 1]))
    rows = remote.complete(ids, prompt_logprobs=0, max_tokens=0)["choices"][0]["prompt_logprobs"]
    assert [next(iter(row.values()))["rank"] for row in rows[1:]] == [1, 7, 20, None, None]
    greedy = [score["is_greedy"] for score in remote.score([5], [ids[1:2], ids[1:3]])]
    assert greedy == [True, False]


def test_a_sampled_token_follows_the_distribution_at_its_temperature(remote):
    body = E | {"max_tokens": 1, "temperature": 0.1, "n": 100, "seed": 0, "return_token_ids": True}
    choices = remote.complete([5, 700], **body)["choices"]
    row = oracle.rows("tiny", [5, 700])[-1]
    for choice in choices:
        (token,) = choice["token_ids"]
        oracle.assert_close(choice["logprobs"]["token_logprobs"][-1:], [row[token]])
    odds = np.exp((row - row.max()) / 0.1)
    chance, counts = 1 / odds.sum(), Counter(choice["token_ids"][0] for choice in choices)
    assert len(counts) > 1
    assert abs(counts[row.argmax()] - 100 * chance) < 4 * math.sqrt(100 * chance * (1 - chance))


def test_a_sampled_part_of_a_character_is_scored():
    with servers.remote_pair(models.path("smol-Q8_0")) as proxy:
        ids = proxy.tokenize("🦩" * 6)[:-1]
        entries = proxy.echo(ids, max_tokens=1, temperature=0.01, seed=0)
        assert entries["tokens"][-1] == entries["tokens"][2] and entries["token_logprobs"][-1] > -1


def test_adapters_are_llama_servers_own():
    ids, flags = random_ids("lora", 12), ("--lora-scaled", f"{models.path('lora1')}:0.5")
    with servers.remote_pair(models.path("tiny"), *flags) as proxy:
        for scale, fields in ((0.5, {}), (1, {"lora": [{"id": 0, "scale": 1}]}), (0.5, {})):
            expected = oracle.scores("tiny", ids, ((1, scale),))
            oracle.assert_close(proxy.scores(ids, **fields), expected)
        oracle.assert_close(proxy.scores(ids, lora=[{"id": 0}]), oracle.scores("tiny", ids))
        with Scorer(proxy.upstream.url) as scorer:
            oracle.assert_close(scores(scorer, ids), expected)


def test_no_kv_of_another_adapter_is_reused():
    """Build 9222 would bring it back from its cache in RAM, for us or for another client."""
    prompts = [random_ids(name, 90) for name in ("first", "second")]
    with servers.remote_pair(
        models.path("tiny"), "--lora", models.path("lora1"), "-np", 1
    ) as proxy:
        for scale in (1, 0):
            for ids in prompts:
                (score,) = proxy.score(ids[:-4], [ids[-4:]], lora=[{"id": 0, "scale": scale}])
                expected = oracle.scores("tiny", ids, ((1, scale),))[-4:].sum()
                assert score["logprob"] == pytest.approx(expected, abs=oracle.TOLERANCE)

        ids, is_done = random_ids("interrupted", 150), threading.Event()

        def other_client():
            for prompt in itertools.cycle([ids, *prompts]):
                body = {"prompt": prompt, "n_predict": 1, "logit_bias": [[500, 100]]}
                proxy.upstream.ask(
                    "/completion", **body, lora=[{"id": 0, "scale": int(prompt is ids)}]
                )
                if is_done.is_set():
                    return

        with ThreadPoolExecutor() as pool:
            other = pool.submit(other_client)
            try:
                found = proxy.scores(ids, lora=[{"id": 0, "scale": 0}])
            finally:
                is_done.set()
            other.result()
        oracle.assert_close(found, oracle.scores("tiny", ids))


@pytest.mark.parametrize("echo", [False, True], ids=["pairs", "echo"])
def test_few_requests_and_few_decodes_on_few_shot_questions(remote, echo):
    pairs = few_shot_questions(int(echo))
    whole = [remote.tokenize(context + answer) for context, answer in pairs]
    scored = sum(map(len, whole)) - sum(len(remote.tokenize(context)) for context, _ in pairs)

    def counts():
        return np.array(
            [remote.upstream.log.count("processing task"), remote.status()["tokens_decoded"]]
        )

    before = counts()
    if echo:
        in_parallel(
            lambda n: remote.complete(whole[n : n + 8], **E, max_tokens=1), range(0, 48, 8), 2
        )
        scored = distinct_prefixes(whole)
    else:
        items = [{"context": context, "continuations": [answer]} for context, answer in pairs]
        remote.ask("/scoreproxy/score", items=items)
    requests, decoded = counts() - before
    print(f"{requests / scored:.3f} requests, {decoded / distinct_prefixes(whole):.2f} decodes")
    assert 0 < requests <= 0.25 * scored
    assert 0.9 <= decoded / distinct_prefixes(whole) <= 2.2


def test_the_library_with_a_key_and_a_router(tmp_path):
    for name in ("tiny", "other"):
        (tmp_path / f"{name}.gguf").symlink_to(models.path(name))
    no_cache = {"LLAMA_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "cache")}
    ids, flags = random_ids(0, 8), ("--models-dir", tmp_path, "--api-key", "hush")
    with servers.llama_server(None, *flags, env=no_cache) as router:
        for arguments, error, phrase in [
            ({}, LoadError, "401.*LLAMA_API_KEY"),
            ({"api_key": "hush"}, InputError, "router.*other"),
            ({"api_key": "hush", "name": "absent"}, LoadError, "absent"),
            (
                {"api_key": "hush", "threads": 2},
                InputError,
                "threads does not apply to a llama-server",
            ),
        ]:
            with pytest.raises(error, match=phrase):
                Scorer(router.url, **arguments)
        for name in ("tiny", "other"):
            with Scorer(f"{router.url}/v1/", api_key="hush", name=name) as scorer:
                oracle.assert_close(scores(scorer, ids), oracle.scores(name, ids))
                with pytest.raises(Unsupported, match="needs the local engine"):
                    list(bulk.read(scorer, [[Span.of(ids, 1)._replace(reader=StatisticsReader())]]))
        with servers.proxy(router, "--engine", "server", wait=None) as proxy:
            proxy.headers = {"Authorization": "Bearer hush"}  # the proxy has no key of its own
            oracle.assert_close(proxy.scores(ids, model="other"), oracle.scores("other", ids))
            assert proxy.score("a b", [" c"], model="tiny")
    with pytest.raises(LoadError, match="nothing answers at"):
        Scorer(router.url)
