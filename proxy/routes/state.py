"""The parts that all requests share."""

from proxy.config.settings import Settings
from proxy.http.receiving import Receiver
from proxy.metrics import Metrics
from proxy.models.catalog import Catalog
from proxy.models.queue import ScoringQueue
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.guard import Guard
from scorer.worker.pool import WorkerPool


class ProxyState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics(has_upstream=bool(settings.upstream))
        timeouts = settings.limits.upstream_timeout, settings.scorer.load_timeout
        self.upstream = Upstream(settings.upstream, *timeouts) if settings.upstream else None
        self.workers = WorkerPool(settings.scorer.stall_timeout)
        self.catalog = Catalog(settings, self.upstream, self.metrics, self.workers)
        self.queue = ScoringQueue(settings.limits, self.metrics)
        self.receiver = Receiver(settings.limits)
        self.metrics.body_memory.set_function(lambda: self.receiver.reserved)
        self.metrics.bodies_waiting.set_function(lambda: self.receiver.waiting)
        self.guard = Guard(settings, self.upstream)
        # For the proxy's own checks at start. A client's request uses the client's key.
        self.own_caller = Caller.proxy(settings.key_for_upstream())

    async def close(self) -> None:
        await self.catalog.close()
        if self.upstream:
            await self.upstream.client.close()
