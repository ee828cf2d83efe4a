"""The reduction of logits, against plain float64 arithmetic."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from scorer.engine.decoder import Rows
from scorer.engine.readers import StatisticsReader
from scorer.engine.rows import TOP_ENTRY, Query, Reducer, numpy_sum_of_exps
from scorer.errors import ScorerError
from scorer.llama.decoder import LlamaDecoder
from scorer.scores import LOWEST_LOGPROB, UNKNOWN_RANK

pytestmark = pytest.mark.quick


def reduce(reducer, logits, queries):
    return reducer.take(Rows(logits), queries)()


def logits_and_queries(width):
    generator = np.random.default_rng(width)
    logits = (generator.standard_normal((40, width)) * 3).round(1).astype(np.float32)  # with ties
    logits[3, 4:] = -np.inf
    tops = generator.choice([0, 1, 32, 2000], len(logits))
    return logits, [Query(row, int(tops[row]), (0, 9), (9,)) for row in range(1, len(logits), 2)]


@pytest.mark.parametrize("width", [10, 1500, 50_001, 262_144])
@pytest.mark.parametrize("sum_of_exps", [numpy_sum_of_exps, LlamaDecoder.sum_of_exps])
def test_a_row_gives_the_right_numbers_and_the_same_bits_alone_or_with_others(width, sum_of_exps):
    logits, queries = logits_and_queries(width)
    reducer = Reducer(2, sum_of_exps)
    for query, answer in zip(queries, reduce(reducer, logits, queries), strict=True):
        row = logits[query.row].astype(np.float64)
        expected = np.maximum(row - np.log(np.exp(row).sum()), LOWEST_LOGPROB)
        summary, top = answer.summary, np.frombuffer(answer.summary.top, TOP_ENTRY)
        assert top["token"].tolist() == np.argsort(-row, kind="stable")[: query.top].tolist()
        assert top["logprob"] == pytest.approx(expected[top["token"]], abs=1e-5)
        for token in query.tokens:
            rank = 1 + (row > row[token]).sum()
            rank = rank if rank == 1 or token in query.ranked else UNKNOWN_RANK
            assert summary.scores[token] == (pytest.approx(expected[token], abs=1e-5), rank)
        assert reduce(reducer, logits, [query]) == [answer]
        # A token's bits are the same in the top as when it is asked for, with no top.
        named = Query(query.row, 0, *[tuple(top["token"][:5].tolist())] * 2)
        for token, (logprob, rank) in reduce(reducer, logits, [named])[0].summary.scores.items():
            assert replace(summary, scores={}).score(token) == (np.float32(logprob), rank)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_damaged_logit_is_an_error(value):
    logits, queries = logits_and_queries(50_001)
    logits[-1, -1] = value
    for top in (0, 5):
        queries[-1].top = top
        with pytest.raises(ScorerError, match="NaN or infinite"):
            reduce(Reducer(2), logits, queries)


def test_a_row_past_the_batch_is_an_error():
    logits, _ = logits_and_queries(10)
    with pytest.raises(IndexError):
        reduce(Reducer(2), logits, [Query(len(logits), 1, (0,))])


@pytest.mark.parametrize("width", [10, 150_000])
@pytest.mark.parametrize("sharpness", [0.01, 1, 30])
def test_moments_and_a_mass_are_those_of_the_whole_row(width, sharpness):
    logits = logits_and_queries(width)[0][:5] * sharpness + 20
    some = np.arange(5, width, 3, dtype=np.int32)
    readers = [partial(StatisticsReader(moments=True, mass_of=some), 0)]
    queries = [Query(row, readers=readers) for row in range(len(logits))]
    for row, answer in zip(logits, reduce(Reducer(2), logits, queries), strict=True):
        logprobs = row.astype(np.float64) - np.logaddexp.reduce(row.astype(np.float64))
        finite = logprobs[np.isfinite(logprobs)]
        entropy = -np.exp(finite) @ finite
        variance = np.exp(finite) @ (finite + entropy) ** 2
        mass = max(np.logaddexp.reduce(logprobs[some]), LOWEST_LOGPROB)
        (read,) = answer.row_values
        assert read.entropy == pytest.approx(entropy, abs=1e-5)
        assert read.variance == pytest.approx(variance, rel=1e-4, abs=1e-12)
        assert read.log_mass == pytest.approx(mass, abs=1e-4)
