"""The scoring processes of one model. There is one, unless `data_parallel_size` asks for more."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from scorer.errors import Crashed, NoRoomForImages, Unavailable
from scorer.model import Progress
from scorer.options import REMOTE, ScorerInfo, ScorerOptions
from scorer.tasks import together
from scorer.work import OnPart, Scored, Trial, Work
from scorer.worker.process import NO_DEVICES
from scorer.worker.routing import Router, Share
from scorer.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


class Replicas:
    def __init__(
        self,
        options: ScorerOptions,
        on_progress: Callable[[Progress], None],
        on_crash: Callable[[], None],
    ) -> None:
        settings, count = options.settings, options.settings.data_parallel_size
        devices = options.server.variables if options.server else ()
        self.info: ScorerInfo | None = None
        self.supervisors = [
            Supervisor(
                "scorer",
                "scorer.worker.scoring",
                options.for_replica(replica),
                dict(NO_DEVICES if settings.is_cpu_only else devices) | settings.variables,
                settings.idle_timeout,
                on_start=partial(self._note_start, replica),
                on_progress=partial(self._note_progress, replica),
                on_crash=on_crash,
            )
            for replica in range(count)
        ]
        self._on_progress = on_progress
        self._router = Router(count)
        self._infos: dict[int, ScorerInfo] = {}
        self._cache_bytes = [0] * count

    @property
    def pids(self) -> list[int]:
        return [scorer.pid for scorer in self.supervisors if scorer.pid]

    @property
    def cache_bytes(self) -> int:
        return sum(n for n, own in zip(self._cache_bytes, self.supervisors, strict=True) if own.pid)

    @property
    def load_seconds(self) -> float | None:
        return self.supervisors[0].load_seconds

    async def load(self) -> ScorerInfo:
        """Every replica must load once. After that, one that still runs is enough."""
        if len(self._infos) < len(self.supervisors) or not self.pids:
            await together(scorer.ready() for scorer in self.supervisors)
        assert self.info
        return self.info

    async def stop(self) -> None:
        await asyncio.gather(*(scorer.stop() for scorer in self.supervisors))

    async def score(self, work: Work | Trial, on_part: OnPart) -> list[Scored]:
        if len(self.supervisors) == 1 or isinstance(work, Trial) or not work.spans:
            return await self._call(0, work, on_part)
        return await self._spread(work, on_part, set(range(len(self.supervisors))))

    async def _call(self, replica: int, work: Work | Trial, on_part: OnPart) -> list[Scored]:
        scorer = self.supervisors[replica]
        try:
            return cast(list[Scored], await scorer.call(work, on_part))
        except NoRoomForImages as error:
            if error.pid == scorer.pid:  # else another request has seen to it
                log.warning("loading the model again, with room on the device for its projector")
                scorer.options = scorer.options.with_room_for_images(error.needed)
                await scorer.stop()
        return cast(list[Scored], await scorer.call(work, on_part))

    async def _spread(self, work: Work, on_part: OnPart, among: set[int]) -> list[Scored]:
        if work.exclusive:  # its batches must not depend on what else is waiting
            replica = min(among, key=self._router.waiting.__getitem__)
            tokens = sum(len(span.tokens) for span in work.spans)
            shares = {replica: Share([*range(len(work.spans))], tokens)}
        else:
            shares = self._router.share(work.spans, among)
        results: dict[int, Scored] = {}

        async def run(replica: int, share: Share) -> None:
            def renumber(part: Mapping[int, Scored]) -> None:
                on_part({share.indices[index]: scored for index, scored in part.items()})

            own = replace(work, spans=[work.spans[index] for index in share.indices])
            try:
                done = await self._call(replica, own, renumber)
            except Unavailable as error:
                # An input that has crashed one replica twice would crash the others too.
                if isinstance(error, Crashed) or among == {replica}:
                    raise
                done = await self._spread(own, renumber, among - {replica})
            finally:
                self._router.waiting[replica] -= waiting.pop(replica)
            results.update(zip(share.indices, done, strict=True))
            renumber(dict(enumerate(done)))

        # The shares count at once, since another request may be routed before they start.
        waiting = {replica: share.tokens for replica, share in shares.items()}
        for replica, tokens in waiting.items():
            self._router.waiting[replica] += tokens
        try:
            await together(run(*share) for share in shares.items())
        finally:
            for replica, tokens in waiting.items():  # those that were cancelled before they started
                self._router.waiting[replica] -= tokens
        return [results[index] for index in range(len(work.spans))]

    def _note_start(self, replica: int, hello: object) -> None:
        scorer, logged = self.supervisors[replica], self.info.warnings if self.info else ()
        self._infos[replica], self._cache_bytes[replica] = cast(ScorerInfo, hello), 0
        self.info = _combined([info for _, info in sorted(self._infos.items())])
        log.info("scorer %s has loaded %s", scorer.pid, scorer.options.files[0].path)
        for warning in self.info.warnings:
            if warning not in logged:
                log.warning("%s", warning)

    def _note_progress(self, replica: int, progress: Progress) -> None:
        self._cache_bytes[replica] = progress.cache_bytes
        self._on_progress(progress._replace(cache_bytes=sum(self._cache_bytes)))


def _combined(infos: Sequence[ScorerInfo]) -> ScorerInfo:
    first, *others = infos
    if not others:
        return first
    assert first.hardware
    products = [info.hardware.devices for info in infos if info.hardware]
    # Other devices round otherwise. Nothing shows what kind of machine a remote one is.
    are_alike = len({*products}) == len({info.gpu_layers for info in infos}) == 1
    are_alike &= REMOTE not in first.hardware.devices
    warnings = dict.fromkeys(warning for info in infos for warning in info.warnings)
    return replace(
        first,
        repeatable=are_alike and all(info.repeatable for info in infos),
        gpu_layers=min(info.gpu_layers or 0 for info in infos),
        devices=tuple(name for info in infos for name in info.devices),
        warnings=tuple(warnings),
        hardware=first.hardware._replace(devices=sum(products, ())),
    )
