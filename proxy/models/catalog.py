"""Follows llama-server: for each request, finds the model that it serves right now."""

import asyncio
from collections import deque
from dataclasses import replace

from proxy.config.settings import Settings
from proxy.http.errors import ApiError, UpstreamError
from proxy.metrics import Metrics
from proxy.models import choice, files, lifecycle
from proxy.models.mirror import Mirror, read_mirror
from proxy.models.served import Hosted, ServedModel
from proxy.models.slots import ScorerSlots
from proxy.upstream.client import Caller, Upstream, current_caller
from scorer import identity
from scorer.errors import LoadError, ModelMismatch
from scorer.identity import FileVersion
from scorer.model import Progress
from scorer.options import ScorerOptions
from scorer.server.model import ServerModel
from scorer.server.props import Props
from scorer.tasks import spawn
from scorer.worker.local import Host, LocalModel
from scorer.worker.pool import WorkerPool

_REMEMBERED_RUNS = 16


class Catalog:
    def __init__(
        self, settings: Settings, upstream: Upstream | None, metrics: Metrics, workers: WorkerPool
    ) -> None:
        self.served: dict[str | None, ServedModel] = {}  # by a router's name, oldest use first
        self._settings = settings
        self._upstream = upstream
        self._metrics = metrics
        self._on_server = ScorerOptions((), settings.scorer, settings.add_bos)
        slots = ScorerSlots(settings.scorer.max_loaded)
        self._host = Host(slots.hold, workers, self._count, metrics.restarts.inc)
        self._local: list[LocalModel] = []  # a retired one too, until its processes have ended
        self._runs: deque[tuple[str | None, ServedModel]] = deque(maxlen=_REMEMBERED_RUNS)
        self._reading = asyncio.Lock()
        self._preparing: asyncio.Task[None] | None = None
        metrics.cache_bytes.set_function(self._cache_bytes)
        metrics.scorer_memory.set_function(lambda: sum(map(lifecycle.memory, self._local)))

    async def props(self, caller: Caller) -> Props:
        if self._upstream:
            return self._upstream.props(await self._upstream.json("/props", caller))
        assert self._settings.model
        return Props(str(self._settings.model), self._settings.model.name)

    async def find(self, caller: Caller, props: Props) -> ServedModel:
        name = caller.model
        if not (run := self._known_run(name, props)):
            # After llama-server restarts, the lock lets only one request read its settings.
            async with self._reading:
                if run := self._known_run(name, props):
                    return run
                return await self._meet(caller, props)
        files = run.options.every_file
        is_same = all(file.is_current() for file in files) and not await identity.overwritten(files)
        if run is not self._known_run(name, props):  # another request replaced it meanwhile
            return await self.find(caller, props)
        if is_same:
            return self._use(name, run, props)
        return await self._meet(caller, props, run)

    async def _meet(
        self, caller: Caller, props: Props, changed: ServedModel | None = None
    ) -> ServedModel:
        """For a new llama-server process, or for one whose file has `changed` on disk."""
        settings, name = self._settings, caller.model
        if settings.scorer.engine == "server":
            await self._require_served_file(name, props)
        else:
            try:
                path = changed.options.files[0].path if changed else await self._locate(name, props)
                mirror = changed.mirror if changed else await self._read(caller, props, path)
                if not (mirror.refusal and settings.verify_model and choice.is_open(settings)):
                    options = ScorerOptions.of(
                        path, mirror.settings, settings.add_bos, mirror.server
                    )
                    return self._open(name, props, mirror, options, replaced=bool(changed))
                await self._require_served_file(name, props)
                choice.announce(mirror.refusal)
            except LoadError as error:
                if not await choice.server_may_stand_in(settings, name, props, error):
                    raise
                choice.announce(error)
        return self._open(name, props, Mirror(settings.scorer), self._on_server, replaced=False)

    async def _require_served_file(self, name: str | None, props: Props) -> None:
        given = self._settings.model if name is None and self._settings.verify_model else None
        if given and not await choice.names_served_file(str(given), props):
            raise ModelMismatch(
                f"--model names {given}, but llama-server runs {props.model_path}. The server "
                "engine needs no file, so leave --model out; the local one needs upstream_flags"
            )

    def _known_run(self, name: str | None, props: Props) -> ServedModel | None:
        """A balancer answers for several llama-servers in turn, so earlier runs can come back."""
        latest = self.served.get(name)
        if latest is None or latest.is_run(props):
            return latest
        earlier = (run for n, run in self._runs if n == name and props.shows_restarts)
        run = next((run for run in earlier if run.is_run(props)), None)
        if run and run.model is not latest.model:
            raise ApiError(
                502,
                "the upstream answers in turn as llama-servers that may have different models or "
                "settings, so a score could belong to either; "
                "put the balancer in front of scoreproxy, or give equal servers' upstream_flags",
            )
        return run

    async def _read(self, caller: Caller, props: Props, path: str) -> Mirror:
        if self._upstream is None:
            return Mirror(self._settings.scorer)
        settings, file = self._settings, FileVersion.of(path)
        mirror = await read_mirror(settings, self._upstream, caller, props, file)
        if mirror.server and mirror.gpu_layers and await choice.takes_the_faster(settings, props):
            return replace(mirror, server=mirror.server._replace(gpu_layers=mirror.gpu_layers))
        return mirror

    def _open(
        self, name: str | None, props: Props, mirror: Mirror, options: ScorerOptions, replaced: bool
    ) -> ServedModel:
        def open_on_server(old: Hosted) -> tuple[ScorerOptions, Hosted]:
            return self._on_server, self._replace(old, name, props, self._on_server)

        known = self.served.get(name)
        if known and known.local and known.options == options:
            model = known.model
        else:
            model = self._replace(known.model if known else None, name, props, options)
        run = ServedModel(
            self._settings, self._upstream, props, mirror, options, model, open_on_server, replaced
        )
        self._runs.appendleft((name, run))
        return self._use(name, run, props)

    def _use(self, name: str | None, run: ServedModel, props: Props) -> ServedModel:
        if run.local:
            lifecycle.note_server(run.local, is_asleep=props.sleeping)
        self.served.pop(name, None)
        self.served[name] = run
        recent = list(self.served.values())[-self._settings.scorer.max_loaded :]
        for other in self.served.values():
            if other.local:
                lifecycle.note_spare(other.local, other not in recent)
        return run

    def _replace(
        self, old: Hosted | None, name: str | None, props: Props, options: ScorerOptions
    ) -> Hosted:
        if isinstance(old, LocalModel):
            lifecycle.retire(old)
        elif old:
            spawn(old.close())
        in_use = [served.model for served in self.served.values()]
        self._local = [m for m in self._local if lifecycle.is_running(m) or m in in_use]
        if self._upstream and options is self._on_server:
            return ServerModel(self._upstream.api(name), props, name, options, self._count)
        self._local.append(LocalModel(options, self._host))
        return self._local[-1]

    def _cache_bytes(self) -> int:
        in_use = (served.model for served in self.served.values())
        rows = sum(model.cache_bytes for model in in_use if isinstance(model, ServerModel))
        return rows + sum(model.scorers.cache_bytes for model in self._local)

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
        current_caller.set(caller)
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
        await asyncio.gather(*(model.close() for model in self._local))
