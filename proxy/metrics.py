"""The proxy's counters, for /scoreproxy/metrics and /scoreproxy/status."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self, has_upstream: bool) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests answered.", "route", "status")
        self.latency = Histogram(
            "scoreproxy_request_seconds",
            "Time to the end of the reply.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.tokens_requested = self._counter("tokens_requested", "Tokens sent to the scorer.")
        self.tokens_cached = self._counter("tokens_cached", "Tokens that needed no decoding.")
        self.tokens_decoded = self._counter("tokens_decoded", "Tokens decoded, without padding.")
        self.decode_seconds = self._counter("decode_seconds", "Time inside llama_decode.")
        self.restarts = self._counter("scorer_restarts", "Scorers that died or hung.")
        self.cache_bytes = self._gauge("cache_bytes", "Host memory of the prefix cache.")
        self.queue_depth = self._gauge("queue_depth", "Requests that wait for a scorer.")
        self.queued_tokens = self._gauge("queued_tokens", "Tokens of those requests.")
        self.scorer_memory = self._gauge("scorer_memory_bytes", "Resident memory of the scorers.")
        self.upstream_up = Gauge(
            "scoreproxy_upstream_up",
            "Whether llama-server answered this scrape.",
            registry=self.registry if has_upstream else None,
        )
        self.body_memory = self._gauge("body_memory_bytes", "Reserved of limits.body_memory.")
        self.bodies_waiting = self._gauge("bodies_waiting", "Requests that wait for that memory.")

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"scoreproxy_{name}", text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"scoreproxy_{name}", text, registry=self.registry)


def value(metric: Counter | Gauge) -> int:
    return int(next(iter(metric.collect())).samples[0].value)
