"""Scores spans that have images, in a libllama context of their own.

A tile is decoded alone, under its own mask, and its cells may outnumber its positions. The prefix
tree allows neither. So these spans are scored one at a time, sorted, each as a list of *steps*:

    "user: "   <open>  tile  <close>   " what is it? assistant"   ":" " red"
               '-- an image token --'   the rest of the context    has the rows that score

A step is one decode. The context keeps the last span's steps, and the next span decodes only from
the first step that differs. So the questions about an image share its KV, and the choices their
question's. Steps depend only on the span, so a score has the same bits whatever was kept.

An image's embeddings are kept too, for prompts that differ before it.
"""

import time
from collections import OrderedDict
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scorer.engine.decoder import BatchToken, State
from scorer.engine.jobs import Job, Request, query
from scorer.engine.rows import Reducer
from scorer.engine.shapes import Shape
from scorer.engine.tree import Node, PrefixTree
from scorer.errors import NoRoomForImages, ScorerError, TooLong
from scorer.identity import FileVersion
from scorer.llama import placement
from scorer.llama.image_decoder import LEAST_CELLS, TEXT_BATCH, TILE_BATCH, ImageDecoder
from scorer.llama.model import LlamaModel
from scorer.llama.projector import Part, Projector, Tile
from scorer.options import ScorerOptions
from scorer.scores import Floats
from scorer.text.pairs import common_length
from scorer.work import Image, Reply, Scored, Span, Work

_CHECKPOINTS = 4  # of a recurrent state, which can go back to nothing else
_SHARE_OF_CACHE = 4  # embeddings may take a quarter of `cache_size`
_COMPUTE_BYTES = 2**29  # a guess, for the projector's graph and the second context's


@dataclass
class _Seen:
    """What is kept of an image."""

    parts: dict[int, list[Part]] = field(default_factory=dict)  # by the number of earlier images
    embeddings: dict[int, Floats] = field(default_factory=dict)  # by the tile's number


class _Step(NamedTuple):
    key: Hashable  # equal steps after equal steps give equal KV
    part: Part
    start: int | None = None  # the index in the span of its first token, if that is the span's
    is_fork: bool = False  # other spans are likely to go on from its end
    embeddings: dict[int, Floats] = {}  # noqa: RUF012
    tile: int = 0

    @property
    def cells(self) -> int:
        return self.part.cells if isinstance(self.part, Tile) else len(self.part)


class _Held(NamedTuple):
    key: Hashable
    stop: int  # the position after it
    checkpoint: State | None


class ImageEngine:
    """Loads nothing until it gets work. Requests are served in the order in which they came."""

    def __init__(self, model: LlamaModel, options: ScorerOptions) -> None:
        self.tokens_decoded, self.decode_seconds = 0, 0.0
        self._model, self._options = model, options
        self._running: dict[int, Generator[None, None, list[Scored]]] = {}
        self._most_tokens = options.settings.image_max_tokens
        self._projector: Projector | None = None
        self._decoder: ImageDecoder | None = None
        self._reducer = Reducer(options.threads, ImageDecoder.sum_of_exps)
        self._seen: OrderedDict[str, _Seen] = OrderedDict()
        self._held: list[_Held] = []

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def submit(self, id: int, work: Work) -> None:
        self._running[id] = self._score_all(work)

    def cancel(self, id: int) -> None:
        self._running.pop(id, None)

    def step(self) -> list[Reply]:
        """Encodes one tile or decodes one step, and returns the reply if that ended a request."""
        for id, running in self._running.items():
            try:
                next(running)
                break
            except StopIteration as end:
                value = end.value
            except ScorerError as error:
                error.__traceback__ = error.__context__ = None  # see `stop_full_collections`
                value = error
            del self._running[id]
            return [Reply(id, value)]
        return []

    def _score_all(self, work: Work) -> Generator[None, None, list[Scored]]:
        def order(index: int) -> tuple[list[int], bytes]:
            tokens = work.spans[index].tokens
            return [token for token in tokens.tolist() if token in work.images], tokens.tobytes()

        request, results = Request(0, work, [Shape(TEXT_BATCH)] * len(work.spans), []), {}
        if not work.use_cache:
            self._held = []
        for index in sorted(range(len(work.spans)), key=order):
            results[index] = yield from self._score(request, index)
        return [results[index] for index in range(len(work.spans))]

    def _score(self, request: Request, index: int) -> Generator[None, None, Scored]:
        work, span = request.work, request.work.spans[index]
        steps = self._steps(work, span)
        decoder = self._decoder_for(steps)
        decoder.use_adapters(work.adapters)
        tree = PrefixTree(0)  # a job names its rows by nodes
        path = tree.extend(tree.root(None), span.tokens.tolist())
        try:
            job = Job(request, index, path, decoder)
            context = sum(step.start is None or step.start < span.first - 1 for step in steps)
            kept = self._go_back(decoder, [step.key for step in steps[:context]])
            for step in steps[kept:]:
                if isinstance(step.part, Tile) and step.tile not in step.embeddings:
                    step.embeddings[step.tile] = self._loaded(work).encode(step.part)
                    self._loaded(work).drop_pixels(step.part)
                    yield
                self._decode(decoder, work, step, job)
                yield
            cells = [step.cells for step in steps]
            added = sum(cells) - (len(path) - (span.draws is None))
            return job.result()._replace(cached_tokens=sum(cells[:kept]), added_positions=added)
        finally:
            tree.release(path[-1], keep=False)

    def _steps(self, work: Work, span: Span) -> list[_Step]:
        tokens, steps, start, digests = span.tokens.tolist(), list[_Step](), 0, list[str]()

        def text(start: int, stop: int) -> Iterator[_Step]:
            for at in range(start, stop, TEXT_BATCH):
                part = tuple(tokens[at : min(at + TEXT_BATCH, stop)])
                yield _Step((work.adapters, part), part, at, at + len(part) == span.first - 1)

        for place in (place for place, token in enumerate(tokens) if token in work.images):
            image, most_tokens = work.images[tokens[place]], self._most_tokens
            steps += [*text(start, place), *self._steps_of(work, image, len(digests))]
            if most_tokens != self._most_tokens:
                return self._steps(work, span)
            start = place + 1
            digests.append(image.digest)
            self._evict(digests)
            length = sum(step.cells for step in steps) + len(tokens) - start
            if length > work.max_length:  # before anything is encoded
                error = TooLong.of(
                    f"at least {length}, with its images", work.max_length, "messages"
                )
                error.truncation_helps = False
                raise error
        inputs = len(tokens) - (span.draws is None)
        return [*steps, *text(start, span.first - 1), *text(span.first - 1, inputs)]

    def _steps_of(self, work: Work, image: Image, earlier: int) -> list[_Step]:
        projector = self._loaded(work)
        seen = self._seen[image.digest] = self._seen.pop(image.digest, _Seen())
        if earlier not in seen.parts:
            seen.parts[earlier] = projector.parts(image.data, earlier)
        parts, steps, tiles = seen.parts[earlier], list[_Step](), 0
        for number, part in enumerate(parts):
            key = work.adapters, image.digest, earlier, number
            steps.append(_Step(key, part, None, number == len(parts) - 1, seen.embeddings, tiles))
            if isinstance(part, Tile):
                if tiles in seen.embeddings:
                    projector.drop_pixels(part)
                tiles += 1
                self._follow_servers_batch(part)
        return steps

    def _follow_servers_batch(self, tile: Tile) -> None:
        """llama-server scales an image down until a tile that is not causal fits its batch."""
        most = self._options.server.batch if self._options.server else tile.cells
        if not tile.is_causal and tile.cells > most != self._most_tokens:
            self._most_tokens = most
            self._unload()

    def _evict(self, needed: list[str]) -> None:
        """An image that was never encoded still holds its pixels, so it is not kept."""
        room = self._options.settings.cache_size // _SHARE_OF_CACHE
        for digest, seen in reversed([*self._seen.items()]):
            room -= sum(values.nbytes for values in seen.embeddings.values())
            if digest not in needed and (room < 0 or not seen.embeddings):
                del self._seen[digest]

    def _loaded(self, work: Work) -> Projector:
        assert work.projector
        if self._projector is None:
            self._make_room(work.projector)
            self._projector = Projector(
                work.projector, self._model, self._options, self._most_tokens
            )
        return self._projector

    def _unload(self) -> None:
        if self._projector:
            self._projector.close()
        self._projector, self._held = None, []
        self._seen.clear()

    def _make_room(self, projector: FileVersion) -> None:
        """The layers were fitted for text, unless an earlier process has asked for this room."""
        model, options = self._model, self._options
        if not model.layout.margin:
            return
        if options.room_for_images:
            margin = options.settings.device_margin - options.room_for_images
            model.layout = replace(model.layout, margin=margin)
            return
        cell = sum(placement.kv_bytes_per_cell(model.header, options.settings))
        needed = projector.size + cell * LEAST_CELLS + _COMPUTE_BYTES
        if not self._decoder and model.layout.least_free_bytes() < model.layout.margin + needed:
            raise NoRoomForImages.of(needed)

    def _decoder_for(self, steps: list[_Step]) -> ImageDecoder:
        tiles = (step.part for step in steps if isinstance(step.part, Tile))
        batch = max([TILE_BATCH, *(tile.cells for tile in tiles if not tile.is_causal)])
        if self._decoder and self._decoder.batch_size < batch:
            self._decoder.close()
            self._decoder = None
        if self._decoder is None:
            self._held = []
            self._decoder = ImageDecoder(self._model, self._options, batch + -batch % TEXT_BATCH)
        if (cells := sum(step.cells for step in steps)) > self._decoder.cells:
            self._held = []
            self._decoder.grow(cells)
        return self._decoder

    def _go_back(self, decoder: ImageDecoder, keys: list[Hashable]) -> int:
        """Returns how many of these steps the context then holds."""
        held, self._held = self._held, []
        held = held[: common_length([one.key for one in held], keys)]
        while decoder.is_recurrent and held and held[-1].checkpoint is None:
            held.pop()
        if held and decoder.cut(held[-1].stop, held[-1].checkpoint):
            self._held = held
        else:
            decoder.clear(wipe=True)  # a NaN spreads through attention even from a masked cell
        return len(self._held)

    def _decode(self, decoder: ImageDecoder, work: Work, step: _Step, job: Job) -> None:
        held, self._held = self._held, []  # a failure may leave anything in the context
        start, started = held[-1].stop if held else 0, time.perf_counter()
        if isinstance(part := step.part, Tile):
            decoder.decode_tile(self._loaded(work), part, step.embeddings[step.tile], start)
            stop = start + part.positions
        else:
            nodes: list[Node | None] = [None] * len(part)
            if step.start is not None:
                nodes = [*job.path[step.start : step.start + len(part)]]
            placed = enumerate(zip(part, nodes, strict=True), start)
            decoder.decode(
                [BatchToken(t, at, (0,), node in job.missing) for at, (t, node) in placed]
            )
            wanted = [node for node in nodes if node and node in job.missing]
            queries = [query(row, node, [job]) for row, node in enumerate(wanted)]
            for node, row in zip(
                wanted, self._reducer.take(decoder.rows(), queries)(), strict=True
            ):
                job.take(node, row)
            stop = start + len(part)
        self.tokens_decoded += step.cells * work.counted
        self.decode_seconds += time.perf_counter() - started
        checkpoint = decoder.checkpoint() if decoder.is_recurrent and step.is_fork else None
        held.append(_Held(step.key, stop, checkpoint))
        for n in [n for n, one in enumerate(held) if one.checkpoint is not None][:-_CHECKPOINTS]:
            held[n] = held[n]._replace(checkpoint=None)
        self._held = held
