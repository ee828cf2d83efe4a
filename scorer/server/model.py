"""The server engine's `Model`. It is tied to one llama-server process, and ends with it."""

import asyncio
import contextvars
import hashlib
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from scorer.errors import InputError, ServerChanged, Unavailable, Unsupported
from scorer.identity import Adapter
from scorer.model import Description, Model, Progress
from scorer.options import ScorerInfo, ScorerOptions
from scorer.server import check, discovery
from scorer.server.api import Api, Json, Refusal
from scorer.server.forcing import Forcer, KnownRow
from scorer.server.images import ImagePrompts
from scorer.server.job import ServerJob, decoded_tokens
from scorer.server.props import Props, listed_model
from scorer.server.rows import RowCache
from scorer.server.slots import Slots
from scorer.tasks import Once, in_thread, together
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import OnPart, Scored, Trial, Work

P = ParamSpec("P")
T = TypeVar("T")

_LOOKS = 4
_SHORTEST_SLEEP = 1.0  # seconds; the least value of --sleep-idle-seconds
# Some BPE tokenizers run a recursive std::regex, and a long match overflows the server's stack.
_LONGEST_WORD = 4096
_MOST_IMAGES = 2**16  # whose rows are cached
_CLASSES = (r"[^\s\d.,;:!?\"'()/+_，。、-]", r"[\W_]", r"\d")
_UNBROKEN = re.compile("|".join(f"(?<!{c}){c}{{{_LONGEST_WORD + 1}}}" for c in _CLASSES))
_reloads: Counter[str] = Counter()  # of another model, by each llama-server process's marker
_NO_ADAPTERS = [{"id": 0, "scale": 0}]  # an empty list would mean the server's own scales


class _Opened(NamedTuple):
    found: discovery.Discovery
    abilities: check.Abilities
    meta: Json
    reference: KnownRow  # the scores after a fixed text, by which another model is noticed


@dataclass
class _Tokenizer:
    """Runs in a thread, and waits there for each answer of llama-server's /tokenize."""

    vocabulary: Vocabulary
    api: Api
    loop: asyncio.AbstractEventLoop
    is_cancelled: bool = False

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        if self.is_cancelled:
            raise CancelledError
        if self.vocabulary.kind != "llama" and _UNBROKEN.search(text):
            raise InputError(
                f"the text has over {_LONGEST_WORD} letters, digits or symbols in a row, which can "
                "crash llama-server's tokenizer; send token ids, or use the local engine"
            )
        asking = discovery.tokenize(self.api, text, parse_special=parse_special)
        return asyncio.run_coroutine_threadsafe(asking, self.loop).result()


class ServerModel(Model):
    """`name` is a router's name for the model."""

    def __init__(
        self,
        api: Api,
        props: Props,
        name: str | None,
        options: ScorerOptions,
        on_progress: Callable[[Progress], None] = lambda progress: None,
    ) -> None:
        self._info: ScorerInfo | None = None
        self._api, self._props, self._name, self._options = api, props, name, options
        self._on_progress = on_progress
        slots = min(options.settings.server_slots or props.slots, props.slots)
        self._cells = props.n_ctx * slots // props.slots
        self._slots = Slots(slots, self._cells)
        self._cache = RowCache(options.settings.cache_size)
        self._opened: Once[_Opened] = Once()
        self._refusal: Unsupported | None = None
        self._checking = asyncio.Lock()
        self._jobs = 0
        self._last_reply = 0.0
        # Without a random marker, nothing tells one start of llama-server from the next.
        self._start = (
            (props.marker, _reloads[props.marker]) if props.shows_restarts else uuid.uuid4()
        )
        self._change = ""  # how llama-server's model has changed, if it has

    def describe(self) -> Description:
        return Description("server", self._props.model_path, self._info, whole_rows=False)

    @property
    def is_outdated(self) -> bool:
        return bool(self._change)

    @property
    def cache_bytes(self) -> int:
        return self._cache.bytes

    async def vocabulary(self) -> Vocabulary:
        return (await self._opened.get(self._open)).found.vocabulary

    def framing(self, vocabulary: Vocabulary) -> Framing:
        return Framing.of(self._options, vocabulary, self._props.n_ctx)

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        tokenizer = _Tokenizer(await self.vocabulary(), self._ask, asyncio.get_running_loop())
        context = contextvars.copy_context()  # the proxy keeps the client's key there
        try:
            return await in_thread(context.run, lambda: rule(tokenizer, *args, **kwargs))
        finally:
            tokenizer.is_cancelled = True

    async def score(self, work: Work | Trial, on_part: OnPart | None = None) -> list[Scored]:
        if isinstance(work, Trial) or any(span.reader for span in work.spans):
            raise Unsupported("this needs the local engine; llama-server cannot compute it")
        self._require_room(work)
        opened = await self._opened.get(self._open)
        lora = [{"id": adapter.server_id, "scale": adapter.scale} for adapter in work.adapters]
        forcer = self._forcer(opened.found, {"lora": lora or _NO_ADAPTERS, "cache_prompt": True})
        forcer.on_reply = self._count
        async with self._checking:
            await self._notice_a_reload(opened)
        if len(self._cache.added_positions) > _MOST_IMAGES:  # no row may outlive its entry there
            await self.close()
        cache = self._cache if work.use_cache else RowCache(self._options.settings.cache_size)
        if work.images:
            seen = opened.found.vocabulary, work.images, cache.added_positions
            forcer.api = forcer.images = ImagePrompts(self._ask, self._props, *seen)

        async def pass_on(part: dict[int, Scored]) -> None:
            await self._require_same_server()
            assert on_part
            on_part(part)

        job = ServerJob(
            work, forcer, opened.abilities, self._slots, cache, pass_on if on_part else None
        )
        self._jobs += 1
        try:
            results = await job.run()
        except Refusal as refusal:
            await self._require_same_server()
            if refusal.status == 500 and "context" in str(refusal).lower():
                cure = "lower scorer.server_slots, or give llama-server a larger -c"
                reason = "llama-server's KV cache is full, since other requests use it too"
                raise Unavailable(f"{reason}; try again, {cure}") from None
            raise
        finally:
            self._jobs -= 1
        await self._require_same_server()
        return results

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        """llama-server shows no hash and few settings, so each start of it gets a new value."""
        opened, file = (
            await self._opened.get(self._open),
            PureWindowsPath(self._props.model_path).name,
        )
        model = file, len(vocabulary), opened.meta.get("n_params"), opened.meta.get("size")
        run = self._start, next(iter(opened.reference.top))
        settings = [*adapters], self.effective_settings(vocabulary)
        return f"sp-server-{_digest(model)}-{_digest((run, settings))}"

    async def projector(self) -> str:
        if not (self._props.has_vision and self._props.marker):
            cure = "start a current build of it with --mmproj"
            raise Unsupported(f"llama-server takes no images; {cure}", "messages")
        return ""  # the fingerprint names this start of llama-server

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        add_bos = self._options.add_bos
        return {} if add_bos in (None, vocabulary.asks_for_bos) else {"add_bos": add_bos}

    async def load(self) -> ScorerInfo:
        await self._opened.get(self._open)
        assert self._info
        return self._info

    async def close(self) -> None:
        self._cache = RowCache(self._options.settings.cache_size)

    def _require_room(self, work: Work) -> None:
        """Beyond our share, we could fill the KV cache and so fail other clients' requests."""
        longest = max((len(span.tokens) + bool(span.draws) for span in work.spans), default=0)
        if self._cells < min(longest, self._props.n_ctx):
            raise InputError(
                f"this needs {longest} tokens of llama-server's KV cache, and with server_slots at "
                f"{self._options.settings.server_slots} our share is {self._cells}; raise "
                "server_slots, or give llama-server a larger -c"
            )

    async def _open(self) -> _Opened:
        if self._refusal:  # asking again would only disturb llama-server
            raise self._refusal.with_traceback(None)
        # A balancer would send these to different llama-servers.
        await together(self._require_same_server() for _ in range(_LOOKS))
        meta = await self._meta()
        try:
            found = await discovery.discover(self._ask, self._props, meta)
            forcer = self._forcer(found, {"lora": _NO_ADAPTERS})
            abilities = await check.check(forcer, found.sample, self._props.n_ctx)
        except Unsupported as refusal:
            self._refusal = refusal
            raise
        except KeyError as missing:
            self._refusal = discovery.lacking(f"{missing} in a reply")
            raise self._refusal from None
        abilities = abilities._replace(has_adapters=bool(await self._ask("/lora-adapters")))
        if abilities.needs_chain:  # llama-server empties an idle slot when another starts to work
            self._slots = Slots(1, self._cells)
        found.vocabulary.is_recurrent = not abilities.reuses_kv
        opened = _Opened(found, abilities, meta, await self._reference(found))
        await self._require_same_server()
        self._info = ScorerInfo(meta.get("n_params", 0), meta.get("size", 0), False, None, (), ())
        return opened

    async def _meta(self) -> Json:
        return listed_model(await self._ask("/v1/models"), self._name).get("meta") or {}

    def _forcer(self, found: discovery.Discovery, fields: Json) -> Forcer:
        return Forcer(self._ask, found.vocabulary.pieces, found.anchor, fields)

    async def _reference(self, found: discovery.Discovery) -> KnownRow:
        forcer, prompt = self._forcer(found, {"lora": _NO_ADAPTERS}), np.array(found.sample[:8])
        async with self._slots.hold(len(prompt), prompt):
            await forcer.force(prompt, [found.anchor], [row := KnownRow()], check.TOP)
        self._last_reply = time.monotonic()
        return row

    async def _notice_a_reload(self, opened: _Opened) -> None:
        """When llama-server wakes from sleep it reads its file again, which may be another now."""
        has_paused = not self._jobs and time.monotonic() - self._last_reply > _SHORTEST_SLEEP
        if not (self._change or has_paused):
            return
        props = await self._require_same_server()
        if props.sleeping or not props.shows_restarts:
            await self.close()  # the checks below would miss a similar model
        is_same = check.is_same(opened.reference, await self._reference(opened.found))
        if not is_same or await self._meta() != opened.meta:
            _reloads[props.marker] += 1
            self._change = "has loaded another model"
            await self._require_same_server()

    async def _require_same_server(self) -> Props:
        props, opened = Props.parse(await self._ask("/props")), self._opened.peek()
        is_same = props == self._props
        if is_same and opened and not props.shows_restarts:
            is_same = await self._meta() == opened.meta
        self._change = self._change or ("" if is_same else "was restarted, or is behind a balancer")
        if self._change:
            raise ServerChanged(
                f"llama-server {self._change}, so scores could mix two models. Send the request "
                "again, or in Python open a new Scorer",
                retry_after=1,
            )
        return props

    async def _ask(self, path: str, body: Json | None = None) -> Any:
        try:
            async with asyncio.timeout(self._options.settings.stall_timeout):
                return await self._api(path, body)
        except TimeoutError:
            raise Unavailable("llama-server gave no answer within scorer.stall_timeout") from None

    def _count(self, timings: Json) -> None:
        self._last_reply = time.monotonic()
        # No time is counted, since the slots' times overlap.
        self._on_progress(Progress(decoded_tokens(timings), 0.0, self._cache.bytes))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
