"""Follows llama-server: for each request, finds the model that it serves right now."""

import asyncio

from proxy.errors import ApiError, UpstreamError
from proxy.metrics import Metrics
from proxy.models import files
from proxy.models.model import Model, ScorerSlots
from proxy.models.props import Props
from proxy.models.serving import Serving
from proxy.settings import Settings
from proxy.tasks import spawn
from proxy.upstream import Caller, Upstream
from scorer.messages import FileVersion


class Catalog:
    def __init__(self, settings: Settings, upstream: Upstream | None, metrics: Metrics) -> None:
        self.servings: dict[str | None, Serving] = {}  # by a router's name; last used last
        self._settings = settings
        self._upstream = upstream
        self._metrics = metrics
        self._slots = ScorerSlots(settings.scorer.max_loaded)
        self._models: list[Model] = []
        self._preparing: asyncio.Task[None] | None = None
        metrics.cache_bytes.set_function(lambda: sum(m.cache_bytes for m in self._models))

    async def props(self, caller: Caller) -> Props:
        if self._upstream:
            return Props.parse(await self._upstream.json("/props", caller))
        assert self._settings.model
        return Props(str(self._settings.model), self._settings.model.name)

    async def serving(self, name: str | None, props: Props) -> Serving:
        known = self.servings.get(name)
        same_run = known is not None and known.props == props
        path = known.model.path if known and same_run else await self._locate(name, props)
        versions = files.versions(path)

        known = self.servings.pop(name, None)
        if known and known.props == props and known.model.files == versions:
            serving = known
        else:
            model = self._model(known, versions, props)
            # A file that changed under a running llama-server is probably not what it holds.
            replaced = known is not None and known.props == props
            serving = Serving(self._settings, self._upstream, props, model, replaced)
        self.servings[name] = serving
        if name is not None:
            self._rest_spare_tokenizers()
        return serving

    def _model(
        self, known: Serving | None, versions: tuple[FileVersion, ...], props: Props
    ) -> Model:
        if known and (known.model.files, known.props.context) == (versions, props.context):
            return known.model
        if known:
            known.model.retire()
        serving = [serving.model for serving in self.servings.values()]
        self._models = [model for model in self._models if model.is_running or model in serving]
        settings = self._settings.scorer
        self._models.append(Model(versions, props.context, settings, self._slots, self._metrics))
        return self._models[-1]

    def _rest_spare_tokenizers(self) -> None:
        recent = list(self.servings.values())[-self._settings.scorer.max_loaded :]
        for serving in self.servings.values():
            tokenizer = serving.model.tokenizer
            timeout = None if serving in recent else 30.0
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
        raise ApiError(
            503,
            f"llama-server serves {props.model_path}, which scoreproxy cannot find (the path may "
            f"be relative, or belong to another container); {cure}",
            retry_after=5,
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
            known = self.servings.get(None)
            if error.status != 401 or known is None or not known.known_vocabulary:
                raise
            await known.prepare(caller, asleep=True)
            return
        if not props.is_router:
            await (await self.serving(None, props)).prepare(caller, props.sleeping)

    async def close(self) -> None:
        if self._preparing:
            self._preparing.cancel()
        children = [child for model in self._models for child in (model.scorer, model.tokenizer)]
        await asyncio.gather(*(child.stop() for child in children))
