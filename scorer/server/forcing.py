"""The requests that read raw log-probabilities from llama-server's /completion.

`n_probs` reports a sampled token's log-probability before any sampler has acted. So whatever forces
a token also scores it, and shows the likeliest tokens at its position.

A **run** of tokens is forced in one request. Each token gets a large bias, the first the largest.
Once a token is sampled, a still larger frequency penalty pushes it to the bottom:

    step    " blue"  " over"  " the"     sampled
    1        1536     1024     512       " blue"
    2      -31232     1024     512       " over"
    3      -31232   -31744     512       " the"

So a run ends before its first repeated token. A grammar could force repeats too. But it aborts the
server on a token that it cannot match, and not all of those can be known from outside. It also
costs a pass over the vocabulary at every step. A bias that fails only gives another token.

llama-server reports nothing for a token that is part of a UTF-8 character. Such a token is scored
by its **odds** against a token whose score is known, which `post_sampling_probs` gives.
"""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from scorer.errors import ScorerError, Unsupported
from scorer.scores import LOWEST_LOGPROB, Ids
from scorer.server.api import Api, Json, Refusal
from scorer.server.chain import Chain
from scorer.server.images import ImagePrompts, cannot_spell

LONGEST_RUN = 32
_BIAS_STEP = 512  # more than any two logits differ by
_PENALTY = 2 * LONGEST_RUN * _BIAS_STEP
_UNDERFLOW = -80.0  # llama-server takes the logarithm of a float32, which is inexact below this
# A high temperature brings the odds of very unlikely tokens within a float32's range.
_ODDS_TEMPERATURE = 4.0
_ODDS_LEAD = 12 * _ODDS_TEMPERATURE  # of the known token, so that it is the one that is sampled

# These override every default of the server that could change what is sampled or reported.
NEUTRAL: Json = {
    **dict.fromkeys(("temperature", "dynatemp_range", "mirostat", "presence_penalty"), 0),
    **dict.fromkeys(("ignore_eos", "backend_sampling", "post_sampling_probs"), False),
    "samplers": ["temperature"],
    "logit_bias": [],
    "repeat_penalty": 1,
    "n_cache_reuse": 0,  # it shifts the KV of another prompt into place, which is approximate
    "stop": [uuid.uuid4().hex],  # an empty list would mean the server's own
    "seed": 0,
    "n_predict": 1,
    "cache_prompt": False,
    "return_tokens": True,
}
_REPLY_FIELDS = ["tokens", "completion_probabilities", "timings", "id_slot", "tokens_cached"]


@dataclass(slots=True)
class KnownRow:
    """What is known of the distribution at one position."""

    top: dict[int, float] = field(default_factory=dict)  # best first
    others: dict[int, float] = field(default_factory=dict)

    def logprob(self, token: int) -> float | None:
        value = self.top.get(token, LOWEST_LOGPROB)
        return value if value > _UNDERFLOW else self.others.get(token)

    def learn(self, entry: Json) -> None:
        """Only a wider top replaces the known one. A token in the top always has its value."""
        listed = entry.get("top_logprobs") or ()  # a drafted token has none on some builds
        if any(item["logprob"] is None for item in listed):
            raise ScorerError("the model computed NaN on llama-server")
        if len(listed) > len(self.top):
            self.top = {item["id"]: max(item["logprob"], LOWEST_LOGPROB) for item in listed}
        if listed and entry["logprob"] > _UNDERFLOW:
            self.others.setdefault(entry["id"], entry["logprob"])


def is_whole_text(piece: bytes) -> bool:
    """Whether llama-server reports a token. It shows some invalid bytes as U+FFFD."""
    return "\ufffd" not in piece.decode(errors="replace")


@dataclass
class Forcer:
    """The requests of one scoring call."""

    api: Api
    pieces: Sequence[bytes]
    anchor: int  # an ordinary token that can be forced, for a position that has no such token
    fields: Json  # for every request, such as `lora`
    on_reply: Callable[[Json], None] = lambda timings: None
    chain: Chain | None = None
    images: ImagePrompts | None = None  # is then the `api` too

    @property
    def _spare_steps(self) -> int:
        """They leave a recurrent state that no prompt equals, ours or another scorer's."""
        return 2 if self.chain and self.chain.is_recurrent else 0

    def forceable(self, tokens: Sequence[int]) -> list[int]:
        """The run that these tokens start with. It may end with the anchor in place of one."""
        run: list[int] = []
        for token in tokens:
            forced = token if token >= 0 and is_whole_text(self.pieces[token]) else self.anchor
            if forced in run:
                break
            run.append(forced)
            if forced != token:
                break
        return run

    async def force(self, prompt: Ids, run: list[int], rows: Sequence[KnownRow], top: int) -> Json:
        """Fills the rows for as long as llama-server follows the run. Returns its timings."""
        is_single = len(run) == 1
        if lead := await self._lead(prompt):
            prompt, run = prompt[: -len(lead)], self.forceable([*lead, *run])
            if run[: len(lead)] != lead or len(run) == len(lead):
                raise cannot_spell()
            rows = [*(KnownRow() for _ in lead), *rows]
        # The anchor comes last, in case the model's GGUF bans all of the run's tokens.
        order = list(dict.fromkeys([*run, self.anchor]))
        # The penalty also counts the prompt's tokens, so the biases make up for those.
        biases = [
            [token, (len(order) - step) * _BIAS_STEP + _PENALTY * int((prompt == token).sum())]
            for step, token in enumerate(order)
        ]
        sampling = {
            "samplers": ["top_k", "penalties", "temperature"],
            "top_k": len(order),
            "frequency_penalty": _PENALTY,
            "repeat_last_n": len(prompt) + len(run),
        }
        if is_single and not lead:  # this is the fall-back, so it must not depend on the penalty
            sampling = {}
            biases = [[token, (2 - step) * _BIAS_STEP] for step, token in enumerate(order)]
        # After these runs, the slot would hold just what the next request for that position sends.
        length = len(run) + self._spare_steps * (len(run) == 1 or run[-1] == self.anchor)
        reply = await self._ask(
            prompt, sampling | {"logit_bias": biases, "n_predict": length, "n_probs": top}
        )
        if reply["tokens"][: len(lead)] != lead:
            raise cannot_spell()
        entries = reply.get("completion_probabilities", ())
        for row, wanted, sampled, entry in zip(rows, run, reply["tokens"], entries, strict=False):
            if entry["id"] == sampled:
                row.learn(entry)
            if not entry["id"] == sampled == wanted:
                break
        return dict(reply["timings"])

    async def by_odds(self, prompt: Ids, tokens: Sequence[int], row: KnownRow) -> None:
        """Scores tokens that are no likelier than the last of the row's top."""
        known = [
            t for t in (*row.top, *row.others) if t not in tokens and row.logprob(t) is not None
        ]
        base = next((t for t in known if is_whole_text(self.pieces[t])), None)
        if base is None or (score := row.logprob(base)) is None or await self._lead(prompt):
            return
        ceiling = max(min(row.top.values()), _UNDERFLOW)
        lead = _ODDS_LEAD + ceiling - score
        body = {
            "logit_bias": [[base, _BIAS_STEP + lead], *([token, _BIAS_STEP] for token in tokens)],
            "samplers": ["top_k", "temperature"],
            "temperature": _ODDS_TEMPERATURE,
            "post_sampling_probs": True,
            "n_predict": 1 + self._spare_steps,
            **dict.fromkeys(("top_k", "n_probs"), len(tokens) + 1),
        }
        reply = await self._ask_for_any_token(prompt, body)
        for entry in reply.get("completion_probabilities", ())[:1]:
            odds = {item["id"]: item["prob"] for item in entry.get("top_probs", ())}
            for token in tokens:
                if min(odds.get(token) or 0, odds.get(base) or 0) > math.exp(_UNDERFLOW):
                    ratio = math.log(odds[token] / odds[base])
                    row.others[token] = score + _ODDS_TEMPERATURE * ratio + lead

    async def by_whole_row(self, prompt: Ids, tokens: Sequence[int], row: KnownRow) -> None:
        """The last resort, for tokens that the GGUF bans from sampling. The reply is megabytes."""
        whole = await self._whole_row(prompt)
        for token in tokens:
            if (score := whole.logprob(token)) is None:
                raise Unsupported(
                    f"llama-server cannot report the score of token {token}, which is too "
                    "unlikely; the local engine can"
                )
            row.others[token] = score

    async def sample(self, prompt: Ids, temperature: float, uniform: float) -> int:
        seed = int(uniform * (2**32 - 1))
        body = {"temperature": temperature, "seed": seed}
        if reply := await self._ask_for_any_token(prompt, body):
            return int(reply["tokens"][0])
        # llama-server sampled a part of a character, but did not say which. We sample among those.
        top = (await self._whole_row(prompt)).top
        parts = [token for token in top if not is_whole_text(self.pieces[token])]
        logits = np.array([top[token] for token in parts]) / temperature
        noise = np.random.default_rng(seed).gumbel(size=len(parts))
        return parts[int(np.argmax(logits + noise))]

    async def _lead(self, prompt: Ids) -> list[int]:
        """The prompt's last tokens, if they cannot be sent and must be forced first."""
        lead = await self.images.lead(prompt) if self.images else []
        if lead is None:
            raise cannot_spell()
        return lead

    async def _whole_row(self, prompt: Ids) -> KnownRow:
        await self.force(prompt, [self.anchor], [row := KnownRow()], len(self.pieces))
        return row

    async def _ask_for_any_token(self, prompt: Ids, body: Json) -> Json:
        """Empty if the token was invalid UTF-8, for which build 9222 answers with an error."""
        try:
            return await self._ask(prompt, body)
        except Refusal as refusal:
            if "Failed to parse input" not in str(refusal):
                raise
            return {}

    async def _ask(self, prompt: Ids, body: Json) -> Json:
        body = body | {"prompt": prompt.tolist(), "response_fields": _REPLY_FIELDS}
        body = NEUTRAL | self.fields | body
        if self.chain:
            reply = await self.chain.complete(self.api, prompt, body)
        else:
            reply = await self.api("/completion", body)
        self.on_reply(reply["timings"])
        return dict(reply)
