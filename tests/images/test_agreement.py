"""Both engines against llama-server's own generating pass, under each of libmtmd's rules."""

import pytest

from scorer import Scorer
from support.vision import drawn, part, user

RED, BLUE = part(drawn("red")), part(drawn("blue"))
WIDE = part(drawn("green", "square", (168, 56)))
ANSWER = {"role": "assistant", "content": "a dot"}
CHATS = {
    "one": [user(RED, "what is it")],
    "another of its size": [user(BLUE, "what is it")],
    "two": [user("is", RED, "like", BLUE, "or not")],
    "two in the other order": [user("is", BLUE, "like", RED, "or not")],
    "adjacent": [user(RED, BLUE, "which")],
    "an earlier turn": [user("see", RED), ANSWER, user("and its colour")],
}
ENGINES = ("server", "local")
CLOSE = 5e-3  # a projector's attention rounds to 16 bits, and in each build differently


def generated(server, messages):
    """The ids and scores of a reply of words, straight from llama-server."""
    words = [server.ask("/tokenize", content=f"x {letter}")["tokens"][-1] for letter in "abcdefgh"]
    fields = {"logit_bias": [[word, 100] for word in words], "seed": 1, "temperature": 4}
    fields |= {"max_tokens": 6, "logprobs": True, "top_logprobs": 1, "cache_prompt": False}
    reply = server.ask("/v1/chat/completions", messages=messages, **fields)
    entries = reply["choices"][0]["logprobs"]["content"]
    return [entry["id"] for entry in entries], [entry["logprob"] for entry in entries]


@pytest.mark.filterwarnings("ignore:with this model and hardware")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family", ["gemma", "qwen", "hybrid"])
def test_scores_are_those_of_llama_servers_own_reply(files, running, family, engine):
    server, (model, projector) = running(family), files[family]
    chats = CHATS | ({"wide": [user(WIDE, "and", RED, "so")]} if family == "qwen" else {})
    ids, expected = zip(*(generated(server, chat) for chat in chats.values()), strict=True)
    assert abs(expected[0][0] - expected[1][0]) > 10 * CLOSE  # the image matters
    exact = {"mmproj": projector, "cache_type_k": "f32", "cache_type_v": "f32", "threads": 1}
    name, settings = (server.url, {}) if engine == "server" else (model, exact)
    with Scorer(name, **settings) as scorer:
        pairs = list(zip(chats.values(), ids, strict=True))
        together = scorer.score(pairs, top=0)
        # Alone, every image is its call's first, and the caches hold another one of its size.
        alone = [scorer.score([pair], top=0)[0] for pair in pairs]
        first_ids = [scorer.score([(chat, ids[0])])[0].logprob for chat in [*chats.values()][:2]]
    for results in (together, alone):
        for name, result, values in zip(chats, results, expected, strict=True):
            assert [t.logprob for t in result.tokens] == pytest.approx(values, abs=CLOSE), name
    assert abs(first_ids[0] - first_ids[1]) > 10 * CLOSE
    if engine == "local":
        assert [one.logprob for one in together] == [one.logprob for one in alone]
