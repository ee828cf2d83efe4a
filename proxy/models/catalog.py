"""Follows llama-server: for each request, finds the model that it serves right now."""

import asyncio

from proxy.config.settings import Settings
from proxy.http.errors import UpstreamError
from proxy.metrics import Metrics
from proxy.models import files
from proxy.models.mirror import Mirror, read_mirror
from proxy.models.pool import PooledModel
from proxy.models.served import ServedModel
from proxy.models.slots import ScorerSlots
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.props import Props
from scorer.errors import LoadError
from scorer.identity import FileVersion
from scorer.options import ScorerOptions
from scorer.tasks import spawn


class Catalog:
    def __init__(self, settings: Settings, upstream: Upstream | None, metrics: Metrics) -> None:
        self.served: dict[str | None, ServedModel] = {}  # by a router's name; last used last
        self._settings = settings
        self._upstream = upstream
        self._metrics = metrics
        self._slots = ScorerSlots(settings.scorer.max_loaded)
        self._models: list[PooledModel] = []
        self._reading = asyncio.Lock()
        self._preparing: asyncio.Task[None] | None = None
        metrics.cache_bytes.set_function(lambda: sum(m.cache_bytes for m in self._models))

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
            # One at a time, so that the requests which meet a new run share one reading of it.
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
            model = self._reopen(known.model if known else None, options)
            # A file that changed under a running llama-server is probably not what it holds.
            served = ServedModel(
                settings, self._upstream, props, mirror, model, self._reopen, replaced=same_run
            )
        served.model.note_sleep(props.sleeping)
        self.served[name] = served
        if name is not None:
            self._rest_spare_tokenizers()
        return served

    def _reopen(self, old: PooledModel | None, options: ScorerOptions) -> PooledModel:
        if old and old.options == options:
            return old
        if old:
            old.retire()
        in_use = [served.model for served in self.served.values()]
        self._models = [model for model in self._models if model.is_running or model in in_use]
        self._models.append(PooledModel(options, self._slots, self._metrics))
        return self._models[-1]

    def _rest_spare_tokenizers(self) -> None:
        recent = list(self.served.values())[-self._settings.scorer.max_loaded :]
        for served in self.served.values():
            tokenizer = served.model.tokenizer
            timeout = None if served in recent else 30.0
            if timeout != tokenizer.idle_timeout:
                tokenizer.idle_timeout = timeout
                tokenizer.restart_idle_timer()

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
            # With no key of our own, go by what clients' requests have shown.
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
