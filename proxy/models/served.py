"""One llama-server process, if there is one, with the engine that scores its model."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from proxy.config.settings import Settings
from proxy.models import choice, lifecycle
from proxy.models.adapters import Active, AdapterMirror
from proxy.models.infill import InfillSupport
from proxy.models.mirror import Mirror
from proxy.models.probe import OurModel
from proxy.models.verification import Verifier
from proxy.upstream.client import Caller, Upstream
from scorer import identity
from scorer.errors import ScorerError
from scorer.options import ScorerOptions
from scorer.server.model import ServerModel
from scorer.server.props import Props
from scorer.tasks import Once, together
from scorer.text import templates
from scorer.text.vocabulary import Vocabulary
from scorer.worker.local import LocalModel

T = TypeVar("T")
Hosted = LocalModel | ServerModel


class ServedModel:
    """Until the local engine has passed its checks, the server engine may still replace it.

    `open_on_server` retires the model that it is given, and returns the server engine's.
    """

    def __init__(
        self,
        settings: Settings,
        upstream: Upstream | None,
        props: Props,
        mirror: Mirror,
        options: ScorerOptions,
        model: Hosted,
        open_on_server: Callable[[Hosted], tuple[ScorerOptions, Hosted]],
        replaced: bool,
    ) -> None:
        self.props = props
        self.mirror = mirror
        self.infill = InfillSupport(settings.fim, upstream)
        self._settings, self._upstream, self._replaced = settings, upstream, replaced
        self._open_on_server = open_on_server
        self._adopt(options, model)

    def _adopt(self, options: ScorerOptions, model: Hosted) -> None:
        self.options, self.model = options, model
        upstream, path = self._upstream, model.describe().path if self.local else None
        self.adapters = AdapterMirror(upstream, self.props, path)
        self._verifier = None
        if path and upstream and self._settings.verify_model:
            needs_proof = choice.is_open(self._settings) and self._settings.model is None
            self._verifier = Verifier(
                upstream, self.props, self.mirror, self._replaced, needs_proof
            )
        self._verified = False
        self._vocabulary: Once[Vocabulary] = Once()

    def is_run(self, props: Props) -> bool:
        """Whether these props come from the same llama-server process as ours did."""
        process = self.mirror.process
        is_same = props == self.props and (process is None or process.is_running())
        return is_same and not (isinstance(self.model, ServerModel) and self.model.is_outdated)

    @property
    def local(self) -> LocalModel | None:
        return self.model if isinstance(self.model, LocalModel) else None

    @property
    def settings_source(self) -> str:
        """How the scorer's settings are known to be the served ones."""
        if not self.local:
            return "server"
        if self.mirror.server is None:
            return "given"
        return "unchecked" if self.mirror.theirs is None else "read"

    @property
    def may_change_engine(self) -> bool:
        return bool(self.local) and choice.is_open(self._settings) and not self._verified

    @property
    def known_vocabulary(self) -> Vocabulary | None:
        return self._vocabulary.peek()

    def chat_template(self, vocabulary: Vocabulary) -> str | None:
        """The GGUF's template, or one that llama-server was given, but not its ChatML default."""
        own, served = vocabulary.chat_template, self.props.chat_template
        if not served or not templates.is_jinja(served) or served.strip() == (own or "").strip():
            return own
        return None if own is None and self.props.has_fallback_template else served

    async def vocabulary(self, caller: Caller) -> Vocabulary:
        return await self._on_either_engine(caller, lambda: self._checked_vocabulary(caller))

    async def choose_engine(self, caller: Caller, asleep: bool) -> None:
        """Loads and checks the local engine, with the adapters that llama-server applies."""

        async def try_local() -> None:
            if self.may_change_engine:
                if self._verifier:
                    self._verifier.raise_known_mismatch()
                await self.model.load()
                await self._verify(caller, await self.adapters.active(caller, {}, asleep))

        await self._on_either_engine(caller, try_local)

    async def verify(self, caller: Caller, active: Active, asleep: bool) -> Hosted:
        """Returns the model once it is known to agree with llama-server, with these adapters."""
        model = self.model
        await self.choose_engine(caller, asleep)
        if self.model is model:
            await self._verify(caller, active)
        return self.model

    async def warm_up(self, caller: Caller, asleep: bool) -> None:
        """Does ahead of time what the first request would wait for, without waking the server."""

        async def load() -> None:
            if not (self.local and lifecycle.is_unloaded(self.local)):
                await self.model.load()

        async def prepare() -> None:
            if self._verifier:
                self._verifier.raise_known_mismatch()
            if asleep and not self.local:
                return
            await together([self._checked_vocabulary(caller), load()])
            if not (self._verified or asleep):
                await self._verify(caller, await self.adapters.active(caller, {}, asleep))
                vocabulary = await self._checked_vocabulary(caller)
                if not self.infill.tokens(vocabulary).missing():
                    await self.infill.layout(caller, vocabulary)

        await self._on_either_engine(caller, prepare)
        if self.local:
            await identity.digest(self.options.files)

    async def _on_either_engine(self, caller: Caller, attempt: Callable[[], Awaitable[T]]) -> T:
        model = self.model
        try:
            return await attempt()
        except ScorerError as error:
            may_switch = self.may_change_engine and await choice.server_may_stand_in(
                self._settings, caller.model, self.props, error
            )
            if self.model is model:  # else another request has switched already
                if not may_switch:
                    raise
                choice.announce(error)
                self._adopt(*self._open_on_server(model))
        return await attempt()

    async def _checked_vocabulary(self, caller: Caller) -> Vocabulary:
        model, verifier = self.model, self._verifier

        async def load() -> Vocabulary:
            vocabulary = await model.vocabulary()
            if verifier:
                await verifier.check_vocabulary(caller, model, vocabulary)
            return vocabulary

        return await self._vocabulary.get(load)

    async def _verify(self, caller: Caller, active: Active) -> None:
        model, options, verifier = self.model, self.options, self._verifier
        if verifier:
            vocabulary = await self._checked_vocabulary(caller)
            await verifier.check_weights(caller, OurModel(model, options, vocabulary, active))
        if self.local and not self._verified:  # the engine is settled, however a later load fits
            lifecycle.note_server(self.local, gpu_layers=0)
        self._verified = True
