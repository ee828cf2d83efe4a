"""What the lighteval and OpenCompass plug-ins share: a target that acts as a Transformers model."""

from collections.abc import Iterator, Sequence
from typing import Any

from proxy.harness import sampling
from proxy.harness.opening import CONCURRENCY, RETRIES, open_target, refuse_secrets
from proxy.harness.target import Generation, Likelihood, too_short
from scorer import InputError


class PluginModel:
    """`source` is a GGUF or a server's address. The other arguments are the lm-eval backend's."""

    def __init__(
        self,
        source: str,
        max_length: int | None = None,
        model: str | None = None,
        num_concurrent: int = CONCURRENCY,
        max_retries: int = RETRIES,
        **settings: Any,
    ) -> None:
        refuse_secrets(settings | {"source": source})
        self.target = open_target(source, model, max_retries, num_concurrent, settings)
        self.bos = [] if self.target.added_bos is None else [self.target.added_bos]
        self._context = self.target.longest_window + 1 + len(self.bos)
        self.max_length = max_length or self._context  # of a whole sequence, with its BOS
        self._may_cut = bool(max_length) or self._context >= self.target.trained_context
        if not len(self.bos) + 2 <= self.max_length <= self._context:
            self.target.close()
            raise InputError(
                f"a maximum length of {max_length} does not suit this model, whose context holds "
                f"{self._context} tokens. Change it, or give the server a larger context"
            )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Transformers' ids for a text, except that BOS is never doubled."""
        ids = self.target.encode(text)
        if text.startswith(" ") and self.target.adds_space:
            # llama.cpp adds a space even to a text that has one, and Transformers does not. A line
            # break in front takes the added space, and merges with nothing after it.
            lead, led = self.target.encode("\n"), self.target.encode("\n" + text)
            ids = led[len(lead) :] if led[: len(lead)] == lead else ids
        if text.strip() and not ids:
            raise InputError(f"this model's tokenizer drops all of the text {text!r}")
        return self.bos + ids if add_special_tokens and ids[:1] != self.bos else ids

    def kept(self, ids: list[int], length: int) -> list[int]:
        """A sequence cut from the left to `length` tokens. It keeps its BOS."""
        if len(ids) <= length:
            return ids
        if not self._may_cut:
            raise too_short(self._context, self.target.trained_context)
        return self.bos + ids[len(ids) - length + len(self.bos) :]

    def score(
        self, pairs: Sequence[tuple[list[int], list[int]]]
    ) -> Iterator[tuple[int, Likelihood]]:
        """Yields each pair's index and answer, in any order. A context is cut to fit."""
        fitted = []
        for context, continuation in pairs:
            room = self.max_length - len(continuation)
            if room < 1 or room <= len(self.bos) < len(context):
                raise InputError(
                    f"a choice of {len(continuation)} tokens leaves no room for its question in "
                    f"{self.max_length}"
                )
            fitted.append((self.kept(context, room), continuation))
        return self.target.score(fitted, self._context)

    def plan(self, prompt: str, room: int, max_tokens: int, options: dict[str, Any]) -> Generation:
        """`room` is the most tokens of the prompt that are kept. `options` are Transformers'."""
        room = min(room, self._context - max_tokens)
        if room <= len(self.bos):
            raise InputError(
                f"{max_tokens} new tokens leave no room in a context of {self._context}"
            )
        self.kept(self.encode(prompt), room)  # only to refuse, since the target cuts the prompt
        options = {"do_sample": False} | options
        # llama-server needs at least one stop string, or it uses those of its own command line.
        stop = [*sampling.take_stop_strings(options), self.target.special_tokens["eos_token"]]
        stop_ids = sampling.take_stop_ids(options)
        fields = sampling.fields(options, self._context)
        fields |= {"stop": list(filter(None, stop)), "max_tokens": max_tokens}
        return Generation(prompt, room - len(self.bos), fields, stop_ids)

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]:
        # Transformers decodes a reply on its own, which drops SentencePiece's leading space.
        space = " " if self.target.adds_space else ""
        return (text.removeprefix(space) for text in self.target.generate(generations))
