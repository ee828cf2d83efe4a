"""A Transformers model's weights, which compute in float32 within a bounded amount of memory.

In bfloat16 the model's own rounding would be larger than the error of a good GGUF. But float32
weights take twice the memory of their files. So only those that fit a budget are held, and
Accelerate reads each of the others from its file when its layer runs.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from accelerate.utils import get_max_memory
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)
from transformers.modeling_utils import load_state_dict

from scorer.engine.decoder import Rows
from scorer.engine.rows import Query, Reducer
from scorer.errors import LoadError, Unscorable
from scorer.options import ScorerInfo
from scorer.original.messages import OriginalOptions
from scorer.scores import Floats, Scores
from scorer.work import Sampling, Scored, Span

_ROWS_AT_ONCE = 256
_LEAST_BUDGET = 4 * 2**30  # a small model is held whole, since that is faster
_TOKENS_SAMPLED_AT_ONCE = 8192
# Towers for other media, heads that draft more tokens, and masks that old checkpoints store.
_NOT_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|audio|projector|\bmtp\b|\battn\.bias")


class Network:
    """`report` is called with the number of tokens sampled, and with 0 as a sign of life."""

    def __init__(
        self, options: OriginalOptions, vocabulary: int, report: Callable[[int], None]
    ) -> None:
        torch.set_num_threads(options.threads)
        torch.set_grad_enabled(False)
        self._model, self._report, self._vocabulary = _load(options), report, vocabulary
        self._reducer = Reducer(options.threads)
        self._keeps_some_rows = (
            "logits_to_keep" in inspect.signature(self._model.forward).parameters
        )
        self._last: tuple[bytes, Any] | None = None  # an input, and its hidden states
        for module in self._model.modules():
            module.register_forward_hook(self._show_life)
        self._require_causal(options)
        self.info = ScorerInfo(*_size(self._model, options), True, None, (), ())

    def score(self, span: Span) -> Scored:
        scores, values = Scores.blank(span.tokens[span.first :], 0), list[object]()
        for start in range(0, len(scores), _ROWS_AT_ONCE):
            part = range(start, min(start + _ROWS_AT_ONCE, len(scores)))
            logits = self._logits(span.tokens[:-1], np.array(part) + span.first - 1)
            queries = []
            for row, n in enumerate(part):
                own, readers = (int(scores.tokens[n]),), [span.reader] if span.reader else []
                queries.append(Query(row, 0, own, own, (), tuple(partial(r, n) for r in readers)))
            for n, reduced in zip(part, self._reducer.take(Rows(logits), queries)(), strict=True):
                scores.logprobs[n], scores.ranks[n] = reduced.summary.scores[int(scores.tokens[n])]
                values += reduced.row_values
        return Scored(scores, Scores.blank(span.tokens[:0], 0), 0, np.empty(0, np.float32), values)

    def sample(self, command: Sampling) -> list[list[int]]:
        torch.manual_seed(0)
        self._model.generation_config = GenerationConfig()  # the model's own has penalties
        config = GenerationConfig(
            do_sample=True,
            top_k=0,
            max_new_tokens=command.length,
            suppress_tokens=list(command.banned) or None,
        )

        def count(ids: Any, logits: Any) -> Any:
            self._report(len(ids))
            return logits

        found: list[list[int]] = []
        while left := command.sequences - len(found):
            height = min(left, max(_TOKENS_SAMPLED_AT_ONCE // command.length, 1))
            starts = self._on_device(torch.full((height, 1), command.start))
            mask = torch.ones_like(starts)
            drawn = self._model.generate(starts, config, [count], attention_mask=mask)
            found += drawn[:, 1:].tolist()
        return found

    @contextmanager
    def rounding_to_16_bits(self) -> Iterator[None]:
        """Rounds the result of each matrix product as float16 would, but without its overflow."""

        def rounded(module: Any, given: Any, result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            fraction, exponent = torch.frexp(result)
            return torch.ldexp(fraction.half().float(), exponent)

        with ExitStack() as stack:
            stack.callback(setattr, self, "_last", None)
            self._last = None
            for module in self._model.base_model.modules():
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                    stack.enter_context(module.register_forward_hook(rounded))
            yield

    def _logits(self, tokens: Any, rows: Any) -> Floats:
        """Whole windows of logits would take gigabytes, so the head gets a few rows at a time."""
        ids, kept = self._on_device(torch.tensor(tokens[None]).long()), torch.tensor(rows)
        if not self._keeps_some_rows:
            logits = self._model(ids, use_cache=False).logits[0, kept]
        else:
            with self._reusing_hidden_states(tokens.tobytes()):
                logits = self._model(ids, use_cache=False, logits_to_keep=kept).logits[0]
        return np.ascontiguousarray(logits[:, : self._vocabulary].float().cpu().numpy())

    @contextmanager
    def _reusing_hidden_states(self, key: bytes) -> Iterator[None]:
        """Only the model's own `forward` knows how it scales and caps logits, so that is called
        for each group of rows. The layers below the head run just once for the same tokens."""
        body = self._model.base_model
        forward = body.forward

        def remembered(*args: Any, **kwargs: Any) -> Any:
            if self._last is None or self._last[0] != key:
                self._last = key, forward(*args, **kwargs)
            return self._last[1]

        body.forward = forward if body is self._model else remembered
        try:
            yield
        finally:
            body.forward = forward

    def _show_life(self, *_: Any) -> None:
        self._report(0)

    def _on_device(self, ids: Any) -> Any:
        device = self._model.device
        return ids if device.type == "meta" else ids.to(device)

    def _require_causal(self, options: OriginalOptions) -> None:
        """Transformers loads BERT as a causal model too, although it sees the tokens to come."""
        with _RequiringWeights():
            first, second = (self._logits(np.array([7, 8, last]), [1]) for last in (9, 10))
        if np.abs(first - second).max() > 1e-2:
            raise Unscorable(f"{options.folder} is not a model that predicts the next token")


class _RequiringWeights(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A layer may use weights of another that are still on disk. PyTorch then computes garbage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        if len({value.is_meta for value in given if isinstance(value, torch.Tensor)}) > 1:
            raise LoadError(
                "this architecture cannot leave weights on disk; set max_memory to 4 bytes for "
                "each parameter and some to spare, as in FOLDER:max_memory=40GB"
            )
        return func(*args, **kwargs or {})


def _load(options: OriginalOptions) -> Any:
    trust = {"trust_remote_code": options.trust_remote_code}
    config = AutoConfig.from_pretrained(options.folder, **trust)
    # Mistral 3 and Qwen3-VL have no class for text alone, and run as one when given no image.
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not hasattr(config, "vision_config")
    is_causal |= "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    kind = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    # The default attention kernel ignores Gemma 2's cap on attention scores.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model, report = kind.from_pretrained(
        options.folder,
        dtype=torch.float32,
        device_map="sequential",
        max_memory=_budgets(options),
        offload_folder=options.scratch,
        attn_implementation="eager" if is_capped else None,
        output_loading_info=True,
        **trust,
    )
    # Transformers fills these with random numbers.
    if missing := sorted(filterfalse(_NOT_THE_LANGUAGE_MODEL.search, report["missing_keys"])):
        raise LoadError(f"{options.folder} lacks {len(missing)} tensors, such as {missing[0]}")
    return model


def _size(model: Any, options: OriginalOptions) -> tuple[int, int]:
    """The language model's parameters and their bytes on disk, which is what a GGUF holds."""
    # An offloaded head no longer shares its tensor with the embeddings that it is tied to.
    tied = tuple(model.all_tied_weights_keys)

    def own(tensors: Iterable[tuple[str, Any]]) -> list[Any]:
        kept = (pair for pair in tensors if not _NOT_THE_LANGUAGE_MODEL.search(pair[0]))
        return [tensor for name, tensor in kept if not name.endswith(tied)]

    stored = (load_state_dict(file.path, map_location="meta") for file in options.files[:-1])
    size = sum(tensor.nbytes for shard in stored for tensor in own(shard.items()))
    return sum(tensor.numel() for tensor in own(model.named_parameters())), size


def _budgets(options: OriginalOptions) -> dict[int | str, int]:
    """Bytes of weights for each GPU, by its number, and for the host."""
    free: dict[Any, Any] = get_max_memory()
    available = free["cpu" if "cpu" in free else "mps"]  # a Mac's GPU shares the host's memory
    host = min(available // 2, max(options.weight_bytes, _LEAST_BUDGET))
    host = options.max_memory or host
    if options.settings.is_cpu_only:
        return {"cpu": host}
    margin = options.settings.device_margin
    return {n: max(room - margin, 0) if isinstance(n, int) else host for n, room in free.items()}
