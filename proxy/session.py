"""What a route can do with the model that its request was bound to."""

from dataclasses import dataclass
from typing import Any

from proxy import limits
from proxy.errors import ApiError
from proxy.metrics import value
from proxy.models import adapters
from proxy.models.adapters import Active
from proxy.models.serving import Serving
from proxy.schemas import ModelRequest, ScoringRequest
from proxy.service import Service
from proxy.tasks import Once
from proxy.upstream import Caller, Upstream
from scorer.messages import Scored, Span, Work
from scorer.vocabulary import Vocabulary

_ROPE_SETTINGS = ("rope_scaling", "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx")


@dataclass
class Session:
    service: Service
    caller: Caller
    serving: Serving
    vocabulary: Vocabulary
    request: ModelRequest
    asleep: bool

    def __post_init__(self) -> None:
        self.settings = self.service.settings
        self.context = self.serving.context(self.vocabulary)
        self.bos = self.serving.bos(self.vocabulary) if self.request.add_special_tokens else None
        self.encode = self.serving.model.encode
        self.tokens_scored = self.tokens_cached = 0
        scoring = self.request if isinstance(self.request, ScoringRequest) else ScoringRequest()
        self._scoring = scoring
        self._adapters: Once[Active] = Once()

    @property
    def upstream(self) -> Upstream:
        if self.service.upstream is None:
            raise ApiError(
                501,
                "this request needs llama-server, and scoreproxy runs without an upstream; alone "
                "it scores prompts, with max_tokens 0, or 1 and no sampling field but temperature",
            )
        return self.service.upstream

    def key(self, token: int) -> str:
        """What a reply calls this token."""
        by_id = self._scoring.return_tokens_as_token_ids
        return f"token_id:{token}" if by_id else self.vocabulary.keys[token]

    async def adapters(self) -> Active:
        requested = {entry.id: entry.scale for entry in self._scoring.lora}
        return await self._adapters.get(
            lambda: self.serving.adapters(self.caller, requested, self.asleep)
        )

    async def identity(self) -> dict[str, Any]:
        """The fields that say which model a reply comes from."""
        overrides = self.settings.scorer.model_dump(include={*_ROPE_SETTINGS}, exclude_none=True)
        if self.settings.add_bos not in (None, self.vocabulary.asks_for_bos):
            overrides["add_bos"] = self.settings.add_bos
        changed = ",".join(f"{name}={setting}" for name, setting in overrides.items())
        files = self.serving.model.files
        return {
            "model": self.caller.model or self.serving.props.name,
            "system_fingerprint": await adapters.fingerprint(files, await self.adapters(), changed),
        }

    async def score(self, spans: list[Span], top: int) -> list[Scored]:
        metrics, limit = self.service.metrics, self.settings.limits.queued_tokens
        tokens = sum(len(span.tokens) for span in spans)
        limits.check_tokens(self.settings.limits, tokens)
        if value(metrics.queued_tokens) + tokens > limit:
            message = f"the scorer's queue is full (limits.queued_tokens is {limit})"
            raise ApiError(429, message, retry_after=2)
        metrics.queued_tokens.inc(tokens)
        metrics.queue_depth.inc()
        try:
            active = await self.adapters()
            await self.serving.verify(self.caller, active)
            metrics.tokens_requested.inc(tokens)
            work = Work(spans, top, self._scoring.cache_prompt, tuple(active.values()))
            results = await self.serving.model.score(work)
        finally:
            metrics.queued_tokens.dec(tokens)
            metrics.queue_depth.dec()
        cached = sum(result.cached_tokens for result in results)
        metrics.tokens_cached.inc(cached)
        self.tokens_scored += tokens
        self.tokens_cached += cached
        return results
