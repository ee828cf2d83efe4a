"""Bounds the work that waits for a scorer."""

from collections.abc import Iterator
from contextlib import contextmanager

from proxy.config.settings import Limits
from proxy.http import limits as quotas
from proxy.http.errors import ApiError
from proxy.metrics import Metrics


class ScoringQueue:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.metrics = metrics
        self._requests = self._tokens = 0
        metrics.queue_depth.set_function(lambda: self._requests)
        metrics.queued_tokens.set_function(lambda: self._tokens)

    @contextmanager
    def place_for(self, tokens: int) -> Iterator[None]:
        quotas.tokens(self.limits).check(tokens)
        if self._tokens + tokens > (limit := self.limits.queued_tokens):
            message = f"the scorer's queue is full (limits.queued_tokens is {limit})"
            raise ApiError(429, message, retry_after=2)
        self._tokens += tokens
        self._requests += 1
        try:
            yield
        finally:
            self._tokens -= tokens
            self._requests -= 1
