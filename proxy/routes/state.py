"""The parts that all requests share."""

from proxy.config.settings import Settings
from proxy.metrics import Metrics
from proxy.models.catalog import Catalog
from proxy.models.queue import ScoringQueue
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.guard import Guard


class ProxyState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        timeouts = settings.limits.upstream_timeout, settings.scorer.load_timeout
        self.upstream = Upstream(settings.upstream, *timeouts) if settings.upstream else None
        self.catalog = Catalog(settings, self.upstream, self.metrics)
        self.queue = ScoringQueue(settings.limits, self.metrics)
        self.guard = Guard(settings, self.upstream)
        # Only for checks that no client's request causes.
        self.own_caller = Caller.proxy(settings.key_for_upstream())

    async def close(self) -> None:
        await self.catalog.close()
        if self.upstream:
            await self.upstream.client.close()
