"""From a client's text and ids to the tokens that the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proxy.errors import ApiError, too_long
from proxy.session import Session
from scorer.fim import Source
from scorer.messages import Span
from scorer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    added: int = 0  # 1 if `ids` starts with a BOS that the client did not send
    text: str | None = None  # as sent, if it was one string

    @property
    def sent(self) -> list[int]:
        return self.ids[self.added :]

    def span(self, first: int = 1) -> Span:
        return Span(np.array(self.ids, np.int32), first)


def check_ids(vocabulary: Vocabulary, ids: list[int], param: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < len(vocabulary):
            message = f"token id {token} is outside the vocabulary, 0 to {len(vocabulary) - 1}"
            raise ApiError(400, message, param)


def check_sources(session: Session, sources: Sequence[Source], cut: int | None, param: str) -> None:
    """Checks ids, and refuses without tokenizing a text that cannot fit."""
    for source in sources:
        if not isinstance(source, str):
            check_ids(session.vocabulary, source, param)
        elif cut is None:
            fewest = len(source) // session.vocabulary.longest_piece
            if fewest > session.context:
                raise too_long(f"at least {fewest}", session.context, param)


def fit(session: Session, ids: list[int], reserved: int, cut: int | None, param: str) -> Prompt:
    """Adds BOS, and leaves room for `reserved` more tokens. Cuts from the left only if asked to."""
    bos = [] if session.bos is None else [session.bos]
    room = session.context - reserved
    if cut is not None:
        starts_right = ids[:1] == bos and len(ids) <= room
        keep = room if starts_right else room - len(bos)
        ids = ids[-max(keep if cut < 0 else min(cut, keep), 1) :]
    added = [] if ids[:1] == bos else bos
    if len(added) + len(ids) > room:
        raise too_long(len(added) + len(ids) + reserved, session.context, param)
    return Prompt(added + ids, len(added))


async def prepare(
    session: Session, prompts: list[list[Source]], reserved: int, cut: int | None, param: str
) -> list[Prompt]:
    parts = [part for prompt in prompts for part in prompt]
    check_sources(session, parts, cut, param)
    encoded = iter(await session.encode([part for part in parts if isinstance(part, str)]))
    prepared = []
    for prompt in prompts:
        ids: list[int] = []
        for part in prompt:
            ids += next(encoded) if isinstance(part, str) else part
        if not ids:
            raise ApiError(400, "the prompt is empty; it must hold at least one token", param)
        fitted = fit(session, ids, reserved, cut, param)
        whole = len(fitted.ids) - fitted.added == len(ids)
        text = prompt[0] if whole and len(prompt) == 1 and isinstance(prompt[0], str) else None
        prepared.append(Prompt(fitted.ids, fitted.added, text))
    return prepared


async def encode_following(session: Session, texts: list[str], special: bool) -> list[list[int]]:
    """Tokenizes texts that go on from other tokens, so without SentencePiece's added space."""
    if not session.vocabulary.adds_space:
        return await session.encode(texts, special)
    # A line break takes the added space, and no piece joins it to what follows.
    lead, *led = await session.encode(["\n" + text for text in ("", *texts)], special)
    plain = await session.encode(texts, special)
    return [
        ids[len(lead) :] if ids[: len(lead)] == lead else alone
        for ids, alone in zip(led, plain, strict=True)
    ]
