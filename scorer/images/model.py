"""The `Model` of a call that has images. A call without any never meets it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from scorer.errors import InputError
from scorer.identity import Adapter
from scorer.images.album import Album, ImageTokenizer, Markers
from scorer.model import Description, Model
from scorer.options import ScorerInfo
from scorer.tasks import in_thread
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import OnPart, Scored, Span, Trial, Work

P = ParamSpec("P")
T = TypeVar("T")

_IMAGES_AT_ONCE = 8  # in one `Work`, unless a single prompt has more


@dataclass
class ModelWithImages(Model):
    model: Model
    album: Album

    def describe(self) -> Description:
        return self.model.describe()

    async def vocabulary(self) -> Vocabulary:
        return await self.model.vocabulary()

    def framing(self, vocabulary: Vocabulary) -> Framing:
        return self.model.framing(vocabulary)

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        return self.model.effective_settings(vocabulary)

    async def projector(self) -> str:
        return await self.model.projector()

    async def load(self) -> ScorerInfo:
        return await self.model.load()

    async def close(self) -> None:
        await self.model.close()

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        projector = hashlib.sha256((await self.model.projector()).encode()).hexdigest()[:8]
        return f"{await self.model.fingerprint(vocabulary, adapters)}-mm{projector}"

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self.model.apply(_with_markers, self.album.markers, rule, *args, **kwargs)

    async def score(self, work: Work | Trial, on_part: OnPart | None = None) -> list[Scored]:
        """The spans without images are one `Work`, so that they get the scores that they had."""
        assert isinstance(work, Work)
        await self.projector()
        first_image, results = len(await self.vocabulary()), dict[int, Scored]()
        for indices, tokens in _groups([_images_of(span, first_image) for span in work.spans]):
            images = {
                token: await in_thread(self.album.image, token - first_image) for token in tokens
            }

            def take(part: Mapping[int, Scored], indices: list[int] = indices) -> None:
                results.update(own := {indices[n]: scored for n, scored in part.items()})
                if on_part:
                    on_part(own)

            some = replace(work, spans=[work.spans[n] for n in indices], images=images)
            take(dict(enumerate(await self.model.score(some, take if on_part else None))))
        return [results[index] for index in range(len(work.spans))]


def refuse_truncation(framing: Framing) -> None:
    if framing.truncate is not None:
        raise InputError("a prompt with an image cannot be truncated", "messages")


def _with_markers(
    tokenizer: Tokenizer, markers: Markers, rule: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    return rule(ImageTokenizer(tokenizer, markers), *args, **kwargs)


def _images_of(span: Span, first_image: int) -> tuple[int, ...]:
    # No engine gives the logits that follow an image's last position.
    if (span.tokens[span.first - 1 :] >= first_image).any():
        reason = "only text can be scored, and some other text must lie between it and an image"
        raise InputError(reason, "messages")
    if span.named is not None and (span.named >= first_image).any():
        raise InputError(f"a token id is outside the vocabulary, 0 to {first_image - 1}", "labels")
    return tuple(span.tokens[span.tokens >= first_image].tolist())


def _groups(images: list[tuple[int, ...]]) -> Iterator[tuple[list[int], set[int]]]:
    """Indices of spans, with their image tokens. Spans that share an image stay together."""
    indices, tokens = list[int](), set[int]()
    for index in sorted(range(len(images)), key=images.__getitem__):
        new = set(images[index]) - tokens
        if indices and new and not 0 < len(tokens) <= _IMAGES_AT_ONCE - len(new):
            yield indices, tokens
            indices, tokens = [], set()
        indices.append(index)
        tokens.update(images[index])
    if indices:
        yield indices, tokens
