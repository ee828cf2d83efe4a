"""Runs the engine on a `HashDecoder`, and checks its scores."""

import numpy as np
import pytest

from scorer.engine.engine import Engine
from scorer.engine.shapes import Shape, Shapes
from scorer.work import Span
from support.hash_decoder import logits_after


def span(tokens, first=1, draws=None):
    return Span(np.array(tokens, np.int32), first, draws)


def engine_on(decoder, cache=10**9, multiple=None):
    multiple = None if decoder.is_device else multiple
    shapes = Shapes(Shape(decoder.batch_size, multiple or 1), repeatable=bool(multiple))
    return Engine(decoder, cache, 1, shapes)


def drain(engine):
    replies = {}
    for _ in range(5000):
        replies.update(engine.step())
        if not engine.busy:
            return replies
    raise AssertionError("the engine makes no progress")


def assert_entry(entry, prefix, work):
    logits = logits_after(prefix, work.adapters).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits)
    assert entry.logprob == pytest.approx(expected[entry.token], abs=1e-5)
    rank = 1 + np.sum(logits > logits[entry.token])
    assert entry.rank == (rank if work.ranks or rank == 1 else None)
    assert [token for token, _ in entry.top] == list(np.argsort(-logits)[: work.top])
    assert dict(entry.top).get(entry.token, entry.logprob) == entry.logprob


def assert_right(work, results):
    for (tokens, first, draws, reader, named), result in zip(work.spans, results, strict=True):
        tokens = tokens.tolist()
        assert result.scores.tokens.tolist() == tokens[first:]
        for index, entry in enumerate(result.scores.entries(), first):
            assert_entry(entry, tokens[:index], work)
            if named is not None:
                logits = logits_after(tokens[:index], work.adapters)
                logprobs = np.append(logits - np.logaddexp.reduce(logits), -np.inf)  # for the id -1
                expected = logprobs[named[index - first]]
                assert result.named[index - first] == pytest.approx(expected, abs=1e-5)
            if reader:
                expected = index - first, pytest.approx(entry.logprob, abs=1e-5)
                place, logprobs = result.row_values[index - first]
                assert (place, logprobs[entry.token]) == expected
        assert len(result.drawn) == (len(draws.uniforms) if draws else 0)
        for entry in result.drawn.entries():
            assert_entry(entry, tokens, work)
            assert entry.token not in draws.banned
            assert draws.temperature or draws.banned or entry.rank == 1
