"""Learns a model's vocabulary from llama-server, which has no route that lists it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from scorer.errors import Unscorable, Unsupported
from scorer.server.api import Api, Json, Refusal
from scorer.server.forcing import NEUTRAL, is_whole_text
from scorer.server.props import Props
from scorer.tasks import in_thread
from scorer.text.vocabulary import FimTokens, Vocabulary

SAMPLE_TEXT = (
    "The night bus to Orlow was late again, so the driver told the six of us how he had once kept "
    "bees on the roof of the depot. They liked the lime trees by the station, he said, and they "
    "never stung anyone who paid the fare. In 2004 a storm took the hives, and the bees moved into "
    "the clock tower, where they still live. When the bus came to the last stop, he sold us honey."
)

_IDS_PER_REQUEST = 8192
_SEARCH_STEP = 1024
_SEPARATOR = -1  # /tokenize copies ids to its reply unchecked
_INVENTED = 11  # libllama's BOS and EOS for a BPE vocabulary that declares none
_KINDS = {1: "llama", 2: "gpt2", 3: "bert", 4: "t5", 5: "rwkv"}
_ORDINARY = re.compile(rb"\s*\w*|.{1,2}", re.DOTALL)  # no special token is spelt like this
_INFILL = re.compile(r"(.+?) ?(QPQ|QSQ)(.+?) ?(?:QPQ|QSQ)(.+)")
# For the tokens in /infill's header: the word that follows each, and how models spell it.
_HEADER = {"rep": ("myproject", rb"(?i)repo"), "sep": ("filename", rb"(?i)file.?sep")}


class Discovery(NamedTuple):
    vocabulary: Vocabulary
    anchor: int  # an ordinary token that llama-server is able to sample
    sample: list[int]  # the ids of SAMPLE_TEXT


async def discover(api: Api, props: Props, meta: Json) -> Discovery:
    sample = await tokenize(api, SAMPLE_TEXT)
    anchor = await _find_anchor(api, sample)
    size, end_tokens = await _size_and_end_tokens(api, sample[:1], anchor)
    pieces = await _pieces(api, range(size))
    plain = await tokenize(api, "a", parse_special=False)
    adds_space = b"".join(pieces[token] for token in plain) == b" a"
    control, special = await _special_tokens(api, pieces, adds_space)
    by_piece = {pieces[token]: token for token in (*range(size), *special)}

    def named(text: str | None) -> int | None:
        return by_piece.get(text.encode()) if text else None

    framed = await tokenize(api, "a", add_special=True)
    asks_for_bos = framed[: len(plain)] != plain
    bos, eos = framed[0] if asks_for_bos else named(props.bos_text), named(props.eos_text)
    end_pieces = [pieces[token] for token in sorted(end_tokens)]
    fim = await _fim_texts(api, anchor, props.bos_text if asks_for_bos else "", end_pieces)
    fields = {
        "kind": _KINDS.get(meta.get("vocab_type", 0), ""),
        "control": control,
        "special": special,
        "fallback_bytes": _byte_tokens(pieces),
        "end_tokens": end_tokens,
        "bos": None if bos == _INVENTED and not asks_for_bos else bos,
        "eos": None if eos == _INVENTED and eos not in special else eos,
        "fim": FimTokens(*(named(fim.get(role)) for role in FimTokens._fields)),
        "chat_template": None if props.has_fallback_template else props.chat_template,
        "trained_context": meta.get("n_ctx_train", 0),
        "asks_for_eos": framed[-len(plain) :] != plain,
    }
    unknown: Json = {"pad": None, "longrope": None, "suppressed": (), "is_recurrent": True}
    vocabulary = await in_thread(
        lambda: Vocabulary(
            pieces=pieces, asks_for_bos=asks_for_bos, adds_space=adds_space, **fields | unknown
        )
    )
    return Discovery(vocabulary, anchor, sample)


def lacking(feature: str) -> Unsupported:
    return Unsupported(
        f"this server lacks {feature}, which the server engine needs; it is a fork or an old "
        "build of llama-server. Score the GGUF with the local engine"
    )


def require_no_grammar(reply: Json) -> None:
    """`reply` is /completion's, to a request that had no grammar."""
    if reply["generation_settings"].get("grammar"):
        raise Unsupported(
            "llama-server runs with --grammar or --json-schema, which no request can turn off; "
            "start it without that flag"
        )


async def tokenize(api: Api, content: str | list[str | int], **options: bool) -> list[int]:
    return list((await api("/tokenize", {"content": content, **options}))["tokens"])


async def _pieces(api: Api, ids: Sequence[int]) -> list[bytes]:
    pieces = []
    for start in range(0, len(ids), _IDS_PER_REQUEST):
        body = {"content": list(ids[start : start + _IDS_PER_REQUEST]), "with_pieces": True}
        tokens = (await api("/tokenize", body))["tokens"]
        if not all(isinstance(token, dict) for token in tokens):
            raise lacking("with_pieces on /tokenize")
        spelt = (token["piece"] for token in tokens)
        pieces += [p.encode() if isinstance(p, str) else bytes(p) for p in spelt]
    return pieces


async def _complete(api: Api, prompt: list[int], biases: dict[int, int], **fields: object) -> Json:
    body = NEUTRAL | {"prompt": prompt, "logit_bias": [*biases.items()], **fields}
    return dict(await api("/completion", body))


async def _find_anchor(api: Api, sample: list[int]) -> int:
    """A GGUF may ban tokens from sampling, so llama-server picks one among many."""
    ids = range(max(max(sample) - _SEARCH_STEP, 0), max(sample) + 1)
    pieces = await _pieces(api, ids)
    biases = {t: 1000 for t, piece in zip(ids, pieces, strict=True) if is_whole_text(piece)}
    try:
        reply = await _complete(api, sample[:1], biases)
    except Refusal as refusal:
        if refusal.status == 501 or "logits computation" in str(refusal):
            raise Unscorable("llama-server runs an embedding model, which has no scores") from None
        raise
    require_no_grammar(reply)
    if reply["tokens"][0] not in biases or reply["stop_type"] == "eos":
        raise Unsupported("llama-server cannot be made to sample a given token, so it cannot score")
    return int(reply["tokens"][0])


async def _size_and_end_tokens(
    api: Api, prompt: list[int], anchor: int
) -> tuple[int, frozenset[int]]:
    """The reply lists the biases that apply: ours if the id exists, and a ban on each end token."""
    last = 0
    for step in (_SEARCH_STEP, 1):
        tried = dict.fromkeys(range(last, last + step * _SEARCH_STEP, step), 0)
        reply = await _complete(api, prompt, tried | {anchor: 1000}, ignore_eos=True)
        applied = reply["generation_settings"]["logit_bias"]
        last = max(item["token"] for item in applied if item["token"] in tried)
    return last + 1, frozenset(item["token"] for item in applied if item["bias"] is None)


async def _special_tokens(
    api: Api, pieces: list[bytes], adds_space: bool
) -> tuple[frozenset[int], frozenset[int]]:
    """A control token's spelling gives that token only if special tokens are parsed."""
    ids = await in_thread(
        lambda: [t for t, p in enumerate(pieces) if not _ORDINARY.fullmatch(p) and is_whole_text(p)]
    )
    control, special = set(), set()
    for start in range(0, len(ids), _IDS_PER_REQUEST):
        some = ids[start : start + _IDS_PER_REQUEST]
        content = [part for token in some for part in (pieces[token].decode(), _SEPARATOR)]
        parsed, literal = [
            _split(await tokenize(api, content, parse_special=parses)) for parses in (True, False)
        ]
        for token, one, other in zip(some, parsed, literal, strict=True):
            if one == [token] and other != one:
                control.add(token)
            # SentencePiece puts a space before any text that is not a special token.
            elif one == [token] and adds_space and not pieces[token].startswith(b" "):
                special.add(token)
    return frozenset(control), frozenset(control | special)


def _split(ids: list[int]) -> list[list[int]]:
    parts: list[list[int]] = [[]]
    for token in ids:
        if token == _SEPARATOR:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts[:-1]


def _byte_tokens(pieces: list[bytes]) -> frozenset[int]:
    """SentencePiece keeps its 256 fall-back bytes together and in order."""
    every_byte = [bytes([value]) for value in range(256)]
    starts = (token for token, piece in enumerate(pieces) if piece == b"\0")
    start = next((s for s in starts if pieces[s : s + 256] == every_byte), None)
    return frozenset() if start is None else frozenset(range(start, start + 256))


async def _fim_texts(api: Api, anchor: int, bos: str, end_pieces: list[bytes]) -> dict[str, str]:
    """The spellings of the fill-in-the-middle tokens, from the prompt that /infill builds."""
    body = {"input_prefix": "QPQ", "input_suffix": "QSQ", "logit_bias": [[anchor, 1000]]}
    try:
        *header, last = (await api("/infill", NEUTRAL | body))["prompt"].split("\n")
    except Refusal as refusal:
        if refusal.status != 501:
            raise
        return {}
    if not (found := _INFILL.fullmatch(last.removeprefix(bos))):
        return {}
    pre, suf = (found[1], found[3]) if found[2] == "QPQ" else (found[3], found[1])
    texts = {"pre": pre, "suf": suf, "mid": found[4]}
    for role, (word, spelling) in _HEADER.items():
        shown = [line.removesuffix(word).rstrip() for line in header if line.endswith(word)]
        # With a small context, /infill cuts the header's start. Its tokens all end generation.
        usual = [piece.decode() for piece in end_pieces if re.search(spelling, piece)]
        if text := next(filter(None, shown + usual), None):
            texts[role] = text
        elif shown:  # a prompt without this token would give wrong scores
            return {}
    return texts
