"""One run of llama-server, if there is one, paired with our copy of its model."""

from collections.abc import Callable
from dataclasses import replace

from proxy.config.settings import Settings
from proxy.models.adapters import Active, AdapterMirror
from proxy.models.infill import InfillSupport
from proxy.models.mirror import Mirror
from proxy.models.probe import OurModel
from proxy.models.verification import Verifier
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.props import Props
from scorer import identity
from scorer.model import Model
from scorer.options import ScorerOptions
from scorer.tasks import Once, together
from scorer.text import templates
from scorer.text.vocabulary import Vocabulary


class ServedModel:
    """`model` is replaced once if the probe finds that llama-server has another cache type."""

    def __init__(
        self,
        settings: Settings,
        upstream: Upstream | None,
        props: Props,
        mirror: Mirror,
        options: ScorerOptions,
        model: Model,
        reopen: Callable[[Model, ScorerOptions], Model],
        replaced: bool,
    ) -> None:
        self.props = props
        self.mirror = mirror
        self.model = model
        self.options = options  # as they were read
        self.model_options = options  # with what the probe found
        self.adapters = AdapterMirror(upstream, props, model.path)
        self.infill = InfillSupport(settings.fim, upstream)
        self._reopen = reopen
        self._verifier = None
        if upstream and settings.verify_model:
            self._verifier = Verifier(upstream, props, mirror, replaced)
        self._verified = False
        self._vocabulary: Once[Vocabulary] = Once()

    def is_run(self, props: Props) -> bool:
        """Whether these props come from the same llama-server process as ours did."""
        process = self.mirror.process
        return props == self.props and (process is None or process.is_running())

    @property
    def settings_source(self) -> str | None:
        """How the scorer's settings are known to be the served ones. None until they are."""
        if self.mirror.server is None:
            return "given"
        if self.mirror.theirs is not None and self.model_options == self.options:
            return "read"
        if self._verifier is None:
            return "unchecked"
        return "probed" if self._verified else None

    @property
    def may_change_settings(self) -> bool:
        return bool(self._verifier and self._verifier.tries_caches)

    async def vocabulary(self, caller: Caller) -> Vocabulary:
        async def load() -> Vocabulary:
            vocabulary = await self.model.vocabulary()
            if self._verifier:
                await self._verifier.check_vocabulary(caller, self.model, vocabulary)
            return vocabulary

        return await self._vocabulary.get(load)

    @property
    def known_vocabulary(self) -> Vocabulary | None:
        return self._vocabulary.peek()

    def chat_template(self, vocabulary: Vocabulary) -> str | None:
        """The GGUF's template, or one that llama-server was given, but not its ChatML default."""
        own, served = vocabulary.chat_template, self.props.chat_template
        if not served or not templates.is_jinja(served) or served.strip() == (own or "").strip():
            return own
        return None if own is None and self.props.has_fallback_template else served

    async def verify(self, caller: Caller, active: Active) -> None:
        """Raises unless the scorer, with these adapter files, agrees with llama-server."""
        if self._verifier:
            vocabulary = await self.vocabulary(caller)
            ours = OurModel(self.model, self.model_options, vocabulary, active)
            changes = await self._verifier.check_weights(caller, ours)
            if changes and self.model_options == self.options:
                settings = self.options.settings.model_copy(update=changes)
                self.model_options = replace(self.options, settings=settings)
                self.model = self._reopen(self.model, self.model_options)
        self._verified = True

    async def warm_up(self, caller: Caller, asleep: bool) -> None:
        """Does ahead of time what the first request would wait for, without waking the server."""
        if self._verifier:
            self._verifier.raise_known_mismatch()
        await together([self.vocabulary(caller), self._load()])
        if not (self._verified or asleep):
            await self.verify(caller, await self.adapters.active(caller, {}, asleep))
            await self._load()
            vocabulary = await self.vocabulary(caller)
            if not self.infill.tokens(vocabulary).missing():
                await self.infill.layout(caller, vocabulary)
        await identity.digest(self.options.files)

    async def _load(self) -> None:
        if not self.model.usage.is_unloaded:
            await self.model.load()
