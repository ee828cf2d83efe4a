"""One run of llama-server, if there is one, paired with our copy of its model."""

from proxy.config.settings import Settings
from proxy.models.adapters import Active, AdapterMirror
from proxy.models.infill import InfillSupport
from proxy.models.pool import PooledModel
from proxy.models.verification import Verifier
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.props import Props
from scorer import identity
from scorer.tasks import Once
from scorer.text import templates
from scorer.text.vocabulary import Vocabulary


class ServedModel:
    def __init__(
        self,
        settings: Settings,
        upstream: Upstream | None,
        props: Props,
        model: PooledModel,
        replaced: bool,
    ) -> None:
        self.props = props
        self.model = model
        self.adapters = AdapterMirror(upstream, props, model.path)
        self.infill = InfillSupport(settings.fim, upstream)
        verifies = upstream and settings.verify_model
        self._verifier = (
            Verifier(upstream, props, model, replaced) if upstream and verifies else None
        )
        self._verified = False
        self._vocabulary: Once[Vocabulary] = Once()

    async def vocabulary(self, caller: Caller) -> Vocabulary:
        async def load() -> Vocabulary:
            vocabulary = await self.model.vocabulary()
            if self._verifier:
                await self._verifier.check_vocabulary(caller, vocabulary)
            return vocabulary

        return await self._vocabulary.get(load)

    @property
    def known_vocabulary(self) -> Vocabulary | None:
        return self._vocabulary.peek()

    def chat_template(self, vocabulary: Vocabulary) -> str | None:
        """The GGUF's template, or one that llama-server was given. Never its stand-in for none."""
        own, served = vocabulary.chat_template, self.props.chat_template
        if not served or not templates.is_jinja(served) or served.strip() == (own or "").strip():
            return own
        return None if own is None and self.props.has_fallback_template else served

    async def verify(self, caller: Caller, active: Active) -> None:
        """Raises unless the scorer, with these adapter files, agrees with llama-server."""
        if self._verifier:
            await self._verifier.check_weights(caller, await self.vocabulary(caller), active)
        self._verified = True

    async def warm_up(self, caller: Caller, asleep: bool) -> None:
        """Does ahead of time what the first request would wait for, without waking the server."""
        vocabulary = await self.vocabulary(caller)
        if not self.model.scorer.resting:
            await self.model.load()
            await identity.digest(self.model.options.files)
        if self._verified:
            return
        if self._verifier:
            self._verifier.raise_known_mismatch()
        if not asleep:
            await self.verify(caller, await self.adapters.active(caller, {}, asleep))
            if not self.infill.tokens(vocabulary).missing():
                await self.infill.layout(caller, vocabulary)
