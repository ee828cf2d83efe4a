"""Reads the images of a request's messages, within its limits, in worker processes."""

import base64
from collections.abc import Sequence
from typing import Any

from proxy.http import limits
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from scorer.errors import InputError
from scorer.images import decoding, parts
from scorer.images.album import Album
from scorer.images.model import ModelWithImages, refuse_truncation
from scorer.work import Image


class ImageReader:
    """Serves one request. From its first image on, the binding's model knows the markers.

    With `as_sent`, images are only checked, since llama-server generates from the client's files.
    """

    def __init__(self, exchange: Exchange, binding: Binding, as_sent: bool = False) -> None:
        self._workers, self._limits = exchange.state.workers, exchange.state.settings.limits
        self._binding, self._as_sent = binding, as_sent
        self._album = Album()
        self._files: dict[str, bytes] = {}  # by URL

    async def marked(self, messages: Sequence[Any]) -> Sequence[Any]:
        if not (urls := dict.fromkeys(map(_url_of, parts.images_in(messages)))):
            return messages
        binding, bounds = self._binding, self._limits
        refuse_truncation(binding.framing)
        new = [url for url in urls if url not in self._files]
        limits.check(bounds, "images", len(self._files) + len(new), "messages")
        for url in new:
            given = url, bounds.image_pixels, self._as_sent
            image = await self._workers.run(len(url), decoding.of_url, *given)
            self._files[url] = image.data
            # A photo that had to be turned or converted is a PNG now, and many times as large.
            limits.check(bounds, "body_size", sum(map(len, self._files.values())), "messages")
            self._album.keep(url, image)
        marked = parts.with_markers(messages, self._album.add)
        await binding.engine.projector()
        binding.model = ModelWithImages(binding.engine, self._album)
        return marked

    def by_token(self) -> dict[int, Image]:
        first = len(self._binding.vocabulary)
        return {first + number: self._album.image(number) for number in range(len(self._album))}

    def as_read(self, messages: Sequence[Any]) -> list[Any]:
        """Messages that have been `marked`, with the files that the scorer sees."""

        def replaced(part: Any) -> Any:
            if not parts.is_image(part):
                return part
            encoded = base64.b64encode(self._files[_url_of(part)]).decode()
            return {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{encoded}"}}

        return [
            one | {"content": [*map(replaced, one["content"])]} if parts.has_images([one]) else one
            for one in messages
        ]


def _url_of(part: Any) -> str:
    if not isinstance(url := parts.source_of(part), str):
        raise InputError("an image's url must be a string", "messages")
    return url
