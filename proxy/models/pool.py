"""The proxy's models: each counts its work, and scores only while it holds a slot."""

from dataclasses import replace

from proxy.metrics import Metrics
from proxy.models.slots import ScorerSlots
from scorer.options import ScorerInfo, ScorerOptions
from scorer.work import Scored, Trial, Work
from scorer.worker.messages import Progress
from scorer.worker.model import Model


class PooledModel(Model):
    def __init__(self, options: ScorerOptions, slots: ScorerSlots, metrics: Metrics) -> None:
        super().__init__(options)
        self.metrics = metrics
        self.scorer.on_crash = metrics.restarts.inc
        self._slots = slots

    async def load(self) -> ScorerInfo:
        async with self._slots.hold(self):
            return await super().load()

    async def score(self, work: Work | Trial) -> list[Scored]:
        async with self._slots.hold(self):
            return await super().score(work)

    def note_sleep(self, asleep: bool) -> None:
        """For the scorer's next start, which must leave a sleeping llama-server its memory."""
        if server := self.options.server:
            self.scorer.options = replace(self.options, server=server._replace(is_asleep=asleep))

    def retire(self) -> None:
        """Ends the processes as soon as the requests that still use them are done."""
        for child in (self.tokenizer, self.scorer):
            child.idle_timeout = 0.5
            child.restart_idle_timer()

    def _note_progress(self, progress: Progress) -> None:
        super()._note_progress(progress)
        self.metrics.tokens_decoded.inc(progress.decoded)
        self.metrics.decode_seconds.inc(progress.decode_seconds)
