"""A model class for OpenCompass. It follows `HuggingFaceBaseModel` with a batch of one."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from opencompass.models.base import BaseModel

from proxy.harness.plugin import PluginModel
from scorer import InputError, Unsupported


class Scoreproxy(BaseModel):  # type: ignore[misc]
    """`path` is a GGUF or a server's address. docs/clients.md explains the arguments."""

    def __init__(
        self,
        path: str,
        max_seq_len: int | None = None,
        tokenizer_only: bool = False,  # the weights load when they are first needed anyway
        meta_template: dict[str, Any] | None = None,
        generation_kwargs: dict[str, Any] | None = None,
        stop_words: list[str] | None = None,
        **arguments: Any,
    ) -> None:
        self._model = PluginModel(path, max_seq_len, **arguments)
        length, options = self._model.max_length, dict(generation_kwargs or {})
        super().__init__(path, length, tokenizer_only, meta_template, options)
        self.stop_words = stop_words or []

    def get_token_len(self, prompt: str, add_special_tokens: bool = True) -> int:
        return len(self._model.encode(str(prompt), add_special_tokens))

    def get_ppl(
        self, inputs: list[str], mask_length: list[int] | None = None
    ) -> NDArray[np.float64]:
        """Each text's loss per token, without its first `mask_length` tokens."""
        pairs, lengths = [], []
        for text, masked in zip(inputs, mask_length or [0] * len(inputs), strict=True):
            whole = self._model.encode(text)
            if masked and len(whole) > self.max_seq_len:
                raise InputError(
                    f"a text of {len(whole)} tokens is longer than max_seq_len, and cutting it "
                    "would move its mask. Raise max_seq_len, or the server's context"
                )
            ids, first = self._model.kept(whole, self.max_seq_len), max(masked, 1)
            if len(ids) <= first:
                # A loss of 0 would win any ranking.
                raise InputError(f"{text!r} has no token to score after its first {first}")
            pairs.append((ids[:first], ids[first:]))
            # OpenCompass counts an unmasked first token, though it has no score.
            lengths.append(len(ids) - masked)
        losses = [-logprob for _, (logprob, _) in sorted(self._model.score(pairs))]
        return np.array(losses, np.float64) / np.array(lengths, np.float64)

    def get_loglikelihood(self, inputs: list[str], conts: list[str]) -> NDArray[np.float64]:
        # As in HuggingFaceBaseModel, the length of the ending masks the start of the text.
        return -self.get_ppl(inputs, [self.get_token_len(ending, False) for ending in conts])

    def get_ppl_tokenwise(self, *_: object) -> NoReturn:
        raise Unsupported("scoreproxy cannot run InferencePPLOnlyInferencer; use a ppl or gen task")

    def generate(
        self,
        inputs: list[str],
        max_out_len: int,
        min_out_len: int | None = None,
        stopping_criteria: list[str] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        options = {"eos_token_id": self.eos_token_id} | self.generation_kwargs | kwargs
        options["until"] = [*(stopping_criteria or []), *self.stop_words]
        options.pop("max_new_tokens", None)  # `max_out_len` overrides it in OpenCompass too
        if min_out_len:
            options["min_new_tokens"] = min_out_len
        plans = [self._model.plan(text, self.max_seq_len, max_out_len, options) for text in inputs]
        return list(self._model.generate(plans))
