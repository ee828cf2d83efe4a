"""The server engine uses a hybrid's prompt cache, and never aborts llama-server by it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorer import Scorer
from support import models, oracle, servers
from support.replies import in_parallel
from support.texts import STORY, distinct_prefixes, few_shot_questions, random_ids


@pytest.fixture(scope="module")
def hybrid():
    with servers.remote_pair(models.path("hybrid"), *servers.EXACT) as proxy:
        yield proxy
        assert proxy.upstream.get("/health").ok


def decoded_by(proxy, ask):
    before = proxy.status()["tokens_decoded"]
    return ask(), proxy.status()["tokens_decoded"] - before


def test_a_text_extends_its_last_request(hybrid):
    words = STORY.split()
    ids = hybrid.tokenize(
        " ".join(words[n * step % len(words)] for step in (1, 3, 7, 11) for n in range(50))
    )[:200]
    scores, decoded = decoded_by(hybrid, lambda: hybrid.scores(ids))
    print(f"{decoded / len(ids):.2f} decodes for each of {len(ids)} tokens")
    oracle.assert_close(scores, oracle.scores("hybrid", ids), 2e-3)
    assert len(ids) - 1 <= decoded <= 5 * len(ids)


@pytest.mark.parametrize("letters", [False, True], ids=["sentences", "letters"])
def test_few_shot_questions_fork_from_their_shared_prefix(hybrid, letters):
    pairs = few_shot_questions(int(letters))
    # A trained model has all of its letters in one top, so one request scores a question.
    pairs = [(question, " A") for question, _ in pairs[::4]] if letters else pairs
    items = [{"context": context, "continuations": [answer]} for context, answer in pairs]
    reply, decoded = decoded_by(hybrid, lambda: hybrid.ask("/scoreproxy/score", items=items))
    whole = [hybrid.tokenize(context + answer) for context, answer in pairs]
    print(f"{decoded / distinct_prefixes(whole):.2f} decodes")
    for ids, (score,) in list(zip(whole, reply["results"], strict=True))[::5]:
        expected = oracle.last_scores("hybrid", ids, score["n_tokens"]).sum()
        assert score["logprob"] == pytest.approx(expected, abs=oracle.TOLERANCE)
    assert decoded <= 2 * distinct_prefixes(whole)


# Few tokens, so that prompts repeat and end where others did. 160 is a part of a character.
ENDINGS = st.lists(
    st.lists(st.sampled_from([500, 501, 502, 160]), min_size=1, max_size=5), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def twins(hybrid):
    with Scorer(hybrid.upstream.url) as first, Scorer(hybrid.upstream.url) as second:
        yield first, second


@settings(max_examples=15)
@given(st.sampled_from([1, 2, 70, 140]), ENDINGS)
def test_any_tree_is_scored_by_two_scorers_at_once(twins, length, endings):
    context = random_ids("hybrid", length)

    def score(scorer):
        scorer.unload()  # so that the same prompts reach llama-server again
        return [score.logprob for score in scorer.score([(context, ids) for ids in endings])]

    expected = [oracle.last_scores("hybrid", context + ids, len(ids)).sum() for ids in endings]
    for found in in_parallel(score, twins):
        oracle.assert_close(found, expected)
