"""One request, bound to the model that llama-server served when it arrived."""

from dataclasses import dataclass

from proxy.http import limits
from proxy.http.schemas import ModelRequest, ScoringRequest
from proxy.models.adapters import Active
from proxy.models.queue import ScoringQueue
from proxy.models.served import ServedModel
from proxy.upstream.client import Caller
from scorer.errors import ModelMismatch, Unavailable
from scorer.model import Model
from scorer.tasks import Once
from scorer.text.vocabulary import Vocabulary
from scorer.work import Scored, Span, Work


@dataclass
class Binding:
    served: ServedModel
    vocabulary: Vocabulary
    queue: ScoringQueue
    caller: Caller
    request: ModelRequest
    asleep: bool

    def __post_init__(self) -> None:
        self.engine = self.served.model
        self.model: Model = self.engine  # `ImageReader` wraps it
        self.added_positions: int | None = None  # by all of a prompt's images, as we expand them
        self._added_by_server: int | None = None
        self.tokens_scored = self.tokens_cached = 0
        scoring = self.request if isinstance(self.request, ScoringRequest) else ScoringRequest()
        self._scoring = scoring
        self._adapter_mirror = self.served.adapters
        self._adapters: Once[Active] = Once()
        framing = self.model.framing(self.vocabulary)
        self.framing = framing._replace(
            bos=framing.bos if self.request.add_special_tokens else None,
            truncate=scoring.truncate_prompt_tokens,
            tokens=limits.tokens(self.queue.limits),
            characters=limits.characters(self.queue.limits),
        )

    async def adapters(self) -> Active:
        requested = {entry.id: entry.scale for entry in self._scoring.lora}
        return await self._adapters.get(
            lambda: self._adapter_mirror.active(self.caller, requested, self.asleep)
        )

    async def identity(self) -> dict[str, str]:
        """The fields that say which model a reply comes from."""
        adapters = (await self.adapters()).values()
        return {
            "model": self.caller.model or self.served.props.name,
            "system_fingerprint": await self.model.fingerprint(self.vocabulary, adapters),
        }

    def expect_added_positions(self, count: int | None) -> None:
        """Scores about llama-server's reply stand only if its images took as many positions."""
        self._added_by_server, ours = count, self.added_positions
        if count is not None and ours not in (None, count):
            raise ModelMismatch(
                f"these images take {ours} positions here and {count} in llama-server, whose "
                "build, projector or image settings differ; use --engine server"
            )

    async def score(
        self, spans: list[Span], top: int, in_parts: bool = False, bulk: bool = False
    ) -> list[Scored]:
        """`in_parts` says that a longer version of the text will follow, so its KV is kept."""
        tokens, metrics = sum(len(span.tokens) for span in spans), self.queue.metrics
        with self.queue.place_for(tokens):
            active = await self.adapters()
            if await self.served.verify(self.caller, active, self.asleep) is not self.engine:
                raise Unavailable("the scoring engine has just changed; try again", 1)
            metrics.tokens_requested.inc(tokens)
            use_cache = self._scoring.cache_prompt or in_parts
            ranks = getattr(self.request, "prompt_logprobs", None) is not None  # only it has ranks
            work = Work(spans, top, use_cache, tuple(active.values()), bulk=bulk, ranks=ranks)
            results = await self.model.score(work)
        if added := [result.added_positions for result in results if result.added_positions]:
            tokens, self.added_positions = tokens + sum(added), max(added)
            self.expect_added_positions(self._added_by_server)
        cached = sum(result.cached_tokens for result in results)
        metrics.tokens_cached.inc(cached)
        self.tokens_scored += tokens
        self.tokens_cached += cached
        return results
