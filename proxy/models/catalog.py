"""Follows llama-server: for each request, finds the model that it serves right now."""

import asyncio

from proxy.config.settings import Settings
from proxy.http.errors import UpstreamError
from proxy.metrics import Metrics
from proxy.models import files
from proxy.models.mirror import Mirror, read_mirror
from proxy.models.served import ServedModel
from proxy.models.slots import ScorerSlots
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.props import Props
from scorer.errors import LoadError
from scorer.identity import FileVersion
from scorer.model import Model
from scorer.options import ScorerOptions
from scorer.tasks import spawn
from scorer.worker.local import Host, LocalModel
from scorer.worker.messages import Progress
from scorer.worker.pool import WorkerPool


class Catalog:
    def __init__(
        self, settings: Settings, upstream: Upstream | None, metrics: Metrics, workers: WorkerPool
    ) -> None:
        self.served: dict[str | None, ServedModel] = {}  # by a router's name, oldest use first
        self._settings = settings
        self._upstream = upstream
        self._metrics = metrics
        slots = ScorerSlots(settings.scorer.max_loaded)
        self._host = Host(slots.hold, workers, self._count, metrics.restarts.inc)
        self._models: list[Model] = []
        self._reading = asyncio.Lock()
        self._preparing: asyncio.Task[None] | None = None
        metrics.cache_bytes.set_function(lambda: sum(m.usage.cache_bytes for m in self._models))

    async def props(self, caller: Caller) -> Props:
        if self._upstream:
            return Props.parse(await self._upstream.json("/props", caller))
        assert self._settings.model
        return Props(str(self._settings.model), self._settings.model.name)

    async def find(self, caller: Caller, props: Props) -> ServedModel:
        name = caller.model
        if (known := self.served.get(name)) and known.is_run(props):
            path, mirror = known.model.path, known.mirror
        else:
            # After llama-server restarts, the lock lets only one request read its settings.
            async with self._reading:
                if (known := self.served.get(name)) and known.is_run(props):
                    return known
                path = await self._locate(name, props)
                mirror = await self._read(caller, props, path)
        return self._keep(name, props, path, mirror)

    async def _read(self, caller: Caller, props: Props, path: str) -> Mirror:
        if self._upstream is None:
            return Mirror(self._settings.scorer)
        return await read_mirror(
            self._settings, self._upstream, caller, props, FileVersion.of(path)
        )

    def _keep(self, name: str | None, props: Props, path: str, mirror: Mirror) -> ServedModel:
        settings = self._settings
        options = ScorerOptions.of(path, mirror.settings, settings.add_bos, mirror.server)
        known = self.served.pop(name, None)
        same_run = known is not None and known.mirror is mirror
        if known and same_run and known.options == options:
            served = known
        else:
            old = known.model if known else None
            is_reusable = known and known.model_options == options
            model = old if old and is_reusable else self._reopen(old, options)
            # A file that changed under a running llama-server is probably not what it holds.
            served = ServedModel(
                settings, self._upstream, props, mirror, options, model, self._reopen, same_run
            )
        served.model.note_server_sleep(props.sleeping)
        self.served[name] = served
        if name is not None:
            recent = list(self.served.values())[-settings.scorer.max_loaded :]
            for other in self.served.values():
                other.model.note_spare(other not in recent)
        return served

    def _reopen(self, old: Model | None, options: ScorerOptions) -> Model:
        if old:
            old.retire()
        in_use = [served.model for served in self.served.values()]
        self._models = [m for m in self._models if m.usage.is_running or m in in_use]
        self._models.append(LocalModel(options, self._host))
        return self._models[-1]

    def _count(self, progress: Progress) -> None:
        self._metrics.tokens_decoded.inc(progress.decoded)
        self._metrics.decode_seconds.inc(progress.decode_seconds)

    async def _locate(self, name: str | None, props: Props) -> str:
        given = self._settings.model
        if given and name is None:
            return str(given)
        if path := await asyncio.to_thread(files.find, props.model_path):
            return path
        cure = (
            "name the file with --model"
            if name is None
            else "behind a router, the GGUFs must be at the same paths for both"
        )
        raise LoadError(
            f"llama-server serves {props.model_path}, which scoreproxy cannot find (the path may "
            f"be relative, or belong to another container); {cure}",
        )

    def prepare(self, caller: Caller) -> asyncio.Task[None]:
        """Readies the scorer. The task fails with whatever stands in the way of scoring."""
        if self._preparing is None or self._preparing.done():
            self._preparing = spawn(self._prepare(caller))
        return self._preparing

    async def _prepare(self, caller: Caller) -> None:
        try:
            props = await self.props(caller)
        except UpstreamError as error:
            # We have no key of our own, so we rely on what clients' requests have found.
            known = self.served.get(None)
            if error.status != 401 or known is None or not known.known_vocabulary:
                raise
            await known.warm_up(caller, asleep=True)
            return
        if not props.is_router:
            await (await self.find(caller, props)).warm_up(caller, props.sleeping)

    async def close(self) -> None:
        if self._preparing:
            self._preparing.cancel()
        await asyncio.gather(*(model.close() for model in self._models))
