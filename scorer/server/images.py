"""Sends llama-server a prompt that has images.

/completion takes such a prompt only as a string, with a marker for each image, and tokenizes it
again. A prefix of a text can then come out as other tokens than it has in that text: two line
breaks are two tokens before a word, and one at the end. So llama-server is first asked what it
makes of each text, and its reply must count the tokens that we sent.
"""

import base64
from collections.abc import Mapping
from itertools import groupby

from scorer.errors import InputError, ScorerError, TooLong, Unsupported
from scorer.scores import Ids
from scorer.server.api import Api, Json, Refusal
from scorer.server.props import Props
from scorer.text.vocabulary import Vocabulary
from scorer.work import Image

_LONGEST_LEAD = 4


def cannot_spell() -> Unsupported:
    return Unsupported(
        "after an image llama-server takes only text, and no text gives the tokens of this prompt, "
        "as when a character is split between tokens. The local engine can score it"
    )


class ImagePrompts:
    """An `Api` whose /completion takes image tokens. Its replies count an image as one token."""

    def __init__(
        self,
        api: Api,
        props: Props,
        vocabulary: Vocabulary,
        images: Mapping[int, Image],
        positions: dict[str, int],  # `added_positions` by `digests`
    ) -> None:
        self._api, self._props, self._vocabulary, self._images = api, props, vocabulary, images
        self._texts: dict[tuple[tuple[int, ...], bool], str | None] = {}
        self._encoded = {n: base64.b64encode(image.data).decode() for n, image in images.items()}
        self._positions = positions

    def _tokens_of(self, ids: list[int]) -> tuple[int, ...]:
        return tuple(token for token in ids if token in self._images)

    def digests(self, ids: list[int]) -> str:
        return " ".join(self._images[token].digest for token in self._tokens_of(ids))

    def added_positions(self, ids: list[int]) -> int:
        """How much longer the images make a prompt, once a reply has shown that."""
        return self._positions.get(self.digests(ids), 0)

    async def lead(self, prompt: Ids) -> list[int] | None:
        """The fewest last tokens without which the prompt can be sent. They must be forced."""
        ids = prompt.tolist()
        for stop in range(len(ids), max(len(ids) - _LONGEST_LEAD - 1, 0), -1):
            if ids[stop - 1] in self._images:
                break
            if await self.spelled(ids[:stop]):
                return list(ids[stop:])
        return None

    async def spelled(self, ids: list[int]) -> Json | None:
        """The `prompt` that llama-server reads as these ids, if there is one."""
        pieces: list[str | None] = []
        if ids[0] in self._images:
            pieces.append(await self._text((), is_first=True))
        for is_image, tokens in groupby(ids, self._images.__contains__):
            if is_image:
                pieces += [self._props.marker for _ in tokens]
            else:
                pieces.append(await self._text(tuple(tokens), is_first=not pieces))
        if None in pieces:
            return None
        data = [self._encoded[token] for token in self._tokens_of(ids)]
        return {"prompt_string": "".join(map(str, pieces)), "multimodal_data": data}

    async def _text(self, ids: tuple[int, ...], is_first: bool) -> str | None:
        if (ids, is_first) not in self._texts:
            vocabulary = self._vocabulary
            adds_bos = is_first and vocabulary.asks_for_bos and ids[:1] == (vocabulary.bos,)
            text = vocabulary.prompt_text(ids[adds_bos:])
            read = await self._api("/tokenize", {"content": text, "add_special": is_first})
            is_same = tuple(read["tokens"]) == ids and self._props.marker not in text
            self._texts[ids, is_first] = text if is_same else None
        return self._texts[ids, is_first]

    async def __call__(self, path: str, body: Json | None = None) -> Json:
        assert body
        if not self._tokens_of(ids := body["prompt"]):
            return dict(await self._api(path, body))
        if not (prompt := await self.spelled(ids)):
            raise cannot_spell()
        fields = [*body["response_fields"], "tokens_evaluated"]
        body = body | {"prompt": prompt, "response_fields": fields}
        if "repeat_last_n" in body:  # libmtmd puts tokens of its own around an image
            body["repeat_last_n"] = self._props.n_ctx
        try:
            reply: Json = await self._api(path, body)
        except Refusal as refusal:
            raise self._explained(refusal) from None
        more = reply["tokens_evaluated"] - len(ids)
        if more < 0 or self._positions.setdefault(self.digests(ids), more) != more:
            raise ScorerError("llama-server read a prompt with an image as other tokens than ours")
        reply["tokens_cached"] -= more
        reply["timings"]["cache_n"] = max(reply["timings"].get("cache_n", 0) - more, 0)
        return reply

    def _explained(self, refusal: Refusal) -> ScorerError:
        if refusal.status == 400 and "context size" in str(refusal):
            error = TooLong.of("more, with its images", self._props.n_ctx, "messages")
            error.truncation_helps = False
            return error
        if refusal.status == 400:
            return InputError(f"llama-server cannot read an image: {refusal}", "messages")
        return refusal
