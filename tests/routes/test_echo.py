"""echo + logprobs on /v1/completions."""

import openai
import pytest

from support import models, oracle, servers
from support.replies import ARRAYS, E, assert_error, spelled, strict_json

OWLS = "Owls hunt at night"


def test_the_shape_of_a_reply(smol):
    reply = smol.complete(OWLS, **E, max_tokens=1)
    (choice,) = reply["choices"]
    tokens, scores, tops, offsets = map(choice["logprobs"].get, ARRAYS)
    assert reply["object"] == "text_completion" and reply["id"].startswith("cmpl-")
    assert len(tokens) == len(scores) == len(tops) == len(offsets) == 6 + 1
    assert "".join(tokens) == choice["text"] and choice["text"].startswith(OWLS)
    assert offsets == [len("".join(tokens[:index])) for index in range(7)]
    assert scores[0] is tops[0] is None
    for token, score, top in list(zip(tokens, scores, tops, strict=True))[1:]:
        assert next(iter(top.items())) == (token, score) and len(top) in (1, 2)
    assert scores[-1] == max(tops[-1].values())
    assert choice["finish_reason"] == "length"
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        6,
        1,
        7,
    ]


def test_the_openai_sdk_reads_it(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")
    reply = client.completions.create(model="any", prompt=OWLS, max_tokens=3, **E)
    ids = oracle.encode(reply.choices[0].text)
    oracle.assert_close(reply.choices[0].logprobs.token_logprobs[1:], oracle.scores("smol", ids))
    with pytest.raises(openai.BadRequestError, match="empty"):
        client.completions.create(model="any", prompt="", **E)


def test_scores_are_not_off_by_one(smol):
    reply = smol.complete("1, 2, 3, 4, 5, 6, 7, 8", **E, max_tokens=0)
    assert all(score > -0.3 for score in reply["choices"][0]["logprobs"]["token_logprobs"][-6:])
    assert reply["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a b", [[81, 278]]),
        ([81, 278], [[81, 278]]),
        (["a b", "a"], [[81, 278], [81]]),
        ([[1, 450, 7575], [1, 450]], [[1, 450, 7575], [1, 450]]),
        ([450, " b", 451], [[450, 278, 451]]),
        (["a", [450, " b"], {"prompt_string": "a b"}], [[81], [450, 278], [81, 278]]),
        ("<|im_start|>a", [[1, 81]]),
    ],
)
def test_every_form_of_prompt(tiny, prompt, expected):
    reply = tiny.complete(prompt, **E, max_tokens=1, n=2, return_token_ids=True)
    assert [choice["index"] for choice in reply["choices"]] == list(range(2 * len(expected)))
    for index, choice in enumerate(reply["choices"]):
        assert choice["prompt_token_ids"] == expected[index // 2]
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        oracle.assert_close(choice["logprobs"]["token_logprobs"][1:], oracle.scores("tiny", ids))
    assert reply["usage"]["prompt_tokens"] == sum(map(len, expected))


def test_logprobs_zero_gives_the_actual_token_alone(tiny):
    arrays = tiny.echo(OWLS, logprobs=0, max_tokens=1)
    pairs = list(zip(arrays["tokens"], arrays["token_logprobs"], strict=True))
    assert arrays["top_logprobs"][1:] == [{token: score} for token, score in pairs[1:]]


def test_a_generated_end_of_text_has_its_entry(tiny):
    ids = oracle.encode(OWLS)
    (choice,) = tiny.complete(ids, **E, max_tokens=5, logit_bias=[[0, 100]])["choices"]
    assert (choice["text"], choice["finish_reason"]) == (OWLS, "stop")
    assert choice["logprobs"]["tokens"][len(ids) :] == ["<|endoftext|>"]
    oracle.assert_close(choice["logprobs"]["token_logprobs"][1:], oracle.scores("tiny", [*ids, 0]))


def test_so_has_one_that_the_scorer_chose():
    with servers.scorer_alone(models.path("ending")) as proxy:
        (choice,) = proxy.complete("Good night", **E, max_tokens=1)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("Good night", "stop")
    expected = oracle.scores("tiny", [*oracle.encode("Good night"), 0])
    oracle.assert_close(choice["logprobs"]["token_logprobs"][1:], expected)


def test_the_scorer_never_draws_a_suppressed_token():
    fields = E | {"max_tokens": 1, "temperature": 1, "n": 16, "return_tokens_as_token_ids": True}
    with servers.scorer_alone(models.path("suppressing")) as proxy:
        choices = proxy.complete("Good night", **fields)["choices"]
    drawn = {int(choice["logprobs"]["tokens"][-1].split(":")[1]) for choice in choices}
    assert len(drawn) > 4 and not any(token % 100 for token in drawn)


def test_offsets_count_characters(tiny):
    arrays = tiny.echo("naïve 東京", max_tokens=2, grammar=spelled("abc def"))
    assert arrays["text_offset"][-2] == 8
    response = tiny.post("/v1/completions", E | {"prompt": "a🦩b", "max_tokens": 0})
    (choice,) = response.json()["choices"]
    assert choice["text"] == "a🦩b" and "\ufffd" not in response.text
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 2]
    assert choice["logprobs"]["tokens"][1] == "bytes:\\xf0\\x9f"


def test_alternatives_that_are_parts_of_characters_keep_distinct_keys(smol):
    assert all(len(top) >= 20 for top in smol.echo("龘靐齉", logprobs=20)["top_logprobs"][1:])


def test_sampling_settings_do_not_touch_the_scores(tiny):
    body = {"prompt": OWLS, "echo": True, "logprobs": 5, "temperature": 1, "top_k": 1}
    reply = strict_json(tiny.post("/v1/completions", body).text)
    assert reply["usage"]["completion_tokens"] == 16
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:6] == tiny.scores(OWLS)


def test_one_sampled_token_follows_its_seed_and_keeps_its_raw_score(tiny):
    def draw(seed):
        fields = {"echo": True, "logprobs": 0, "max_tokens": 1, "return_token_ids": True}
        return tiny.complete(OWLS, **fields, temperature=1.5, seed=seed, n=8, top_p=1)["choices"]

    choices, row = draw(1), oracle.rows("tiny", oracle.encode(OWLS))[-1]
    tokens = [choice["token_ids"][0] for choice in choices]
    assert len(set(tokens)) > 4 and draw(1) == choices != draw(100)
    oracle.assert_close([c["logprobs"]["token_logprobs"][-1] for c in choices], row[tokens])
    unseeded = tiny.complete([OWLS] * 8, echo=True, logprobs=0, max_tokens=1)["choices"]
    assert len({choice["text"] for choice in unseeded}) > 1


def test_echo_without_logprobs_scores_nothing(tiny):
    before = tiny.status()["tokens_requested"]
    direct = tiny.upstream.complete(OWLS, max_tokens=4, temperature=0)["choices"][0]["text"]
    (choice,) = tiny.complete(OWLS, echo=True, max_tokens=4, temperature=0)["choices"]
    assert (choice["text"], choice["logprobs"]) == (OWLS + direct, None)
    assert tiny.status()["tokens_requested"] == before


def test_the_prompt_is_scored_once_however_many_samples(tiny):
    before = tiny.status()["tokens_requested"]
    fields = {
        "echo": True,
        "logprobs": 1,
        "max_tokens": 3,
        "seed": 5,
        "grammar": "root ::= [a-z ]+",
    }
    choices = tiny.complete(OWLS, **fields, n=7, temperature=1)["choices"]
    assert len({choice["text"] for choice in choices}) == 7
    assert tiny.status()["tokens_requested"] - before == 6


def test_best_of_keeps_the_likeliest_samples(tiny):
    def means(**fields):
        reply = tiny.complete(OWLS, logprobs=0, max_tokens=3, temperature=1, seed=3, **fields)
        return [sum(c["logprobs"]["token_logprobs"]) / 3 for c in reply["choices"]]

    oracle.assert_close(means(n=2, best_of=6), sorted(means(n=6), reverse=True)[:2])


def test_truncation_keeps_the_end_and_ids_can_stand_for_tokens(tiny):
    ids = list(range(1000, 4000))
    arrays = tiny.echo(ids, truncate_prompt_tokens=3, return_tokens_as_token_ids=True)
    assert arrays["tokens"] == [f"token_id:{token}" for token in ids[-3:]]
    assert all(key.startswith("token_id:") for key in arrays["top_logprobs"][1])
    assert len(tiny.echo(ids, truncate_prompt_tokens=-1, max_tokens=1)["tokens"]) == 2048


def test_prompts_are_accepted_as_long_as_llama_server_accepts_them(tiny):
    for length, status in ((2047, 200), (2048, 400)):
        body = {"prompt": [1000] * length, "max_tokens": 1}
        assert tiny.upstream.post("/v1/completions", body).status_code == status
        assert tiny.post("/v1/completions", body | E).status_code == status


def test_llama_servers_error_in_generating_arrives_unchanged(tiny):
    body = {"prompt": OWLS, "max_tokens": 2, "json_schema": {"type": "nonsense"}}
    direct = tiny.upstream.post("/v1/completions", body)
    for stream in (False, True):
        merged = tiny.post("/v1/completions", body | E | {"stream": stream})
        assert_error(merged, direct.status_code, "nonsense")
        assert merged.content == direct.content
