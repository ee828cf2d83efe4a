"""The real `Backend`: a libllama context, through the low-level API."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from scorer.engine.backend import Feed, State
from scorer.errors import LoadError, ScorerError
from scorer.identity import Adapter
from scorer.llama.model import LlamaModel, last_errors
from scorer.options import ScorerOptions
from scorer.scores import Floats

_ROPE_SCALING = {None: -1, "none": 0, "linear": 1, "yarn": 2}
_MAX_SEQUENCES = 128
_RECURRENT_SEQUENCES = 5  # each holds a whole state
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class LlamaBackend:
    def __init__(self, model: LlamaModel, options: ScorerOptions, batch_size: int) -> None:
        handle = model.handle
        self.vocabulary: int = llama.llama_vocab_n_tokens(model.vocab)
        self.batch_size = batch_size
        self.rewinds = not (
            llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        )
        self.window: int = llama.llama_model_n_swa(handle)
        # More sequences than tokens in a batch abort the process.
        self.sequences = min(batch_size, _MAX_SEQUENCES if self.rewinds else _RECURRENT_SEQUENCES)
        self.cells = 0
        self._model = model
        self._settings = settings = options.settings
        self._is_served = options.served_context is not None
        self._threads = options.threads
        self._batch = _Batch(batch_size, self.sequences)
        self._sizes = model.context_sizes(options.served_context or settings.max_context)
        self._adapters: tuple[Adapter, ...] = ()
        self._handle: Any = None
        self._memory: Any = None
        cells = max(settings.initial_context, 2 * batch_size)
        if not self._allocate(cells):
            raise LoadError(
                f"could not allocate a context of {cells} tokens ({last_errors()}); lower "
                "scorer.initial_context, scorer.batch_size or scorer.gpu_layers"
            )

    def _allocate(self, cells: int) -> bool:
        params, settings = llama.llama_context_default_params(), self._settings
        params.n_ctx = min(max(cells, self._sizes.start), self._sizes[-1])
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_seq_max = self.sequences
        params.n_threads = params.n_threads_batch = self._threads
        params.kv_unified = params.swa_full = params.no_perf = True
        params.rope_scaling_type = _ROPE_SCALING[settings.rope_scaling]
        params.rope_freq_base = settings.rope_freq_base or 0
        params.rope_freq_scale = settings.rope_freq_scale or 0
        params.yarn_orig_ctx = settings.yarn_orig_ctx or 0
        self._handle = llama.llama_init_from_model(self._model.handle, params)
        if not self._handle:
            return False
        self._memory = llama.llama_get_memory(self._handle)
        self.cells = llama.llama_n_ctx(self._handle)
        self._adapters = ()
        return True

    def close(self) -> None:
        llama.llama_free(self._handle)

    def grow(self, cells: int) -> None:
        if cells > self._sizes[-1]:
            self.clear()
            limit = "llama-server's -c" if self._is_served else "scorer.max_context"
            raise LoadError(
                f"this prompt and a batch need {cells} tokens of context, but above "
                f"{self._sizes[-1]} this model changes its RoPE factors; shorten the prompt, or "
                f"raise {limit} so that the long factors are used"
            )
        before = self.cells
        self.close()
        if self._allocate(max(cells, before * 3 // 2)) or self._allocate(cells):
            return
        reason = last_errors()
        if not self._allocate(before):
            raise MemoryError(reason)  # ends the process, which the proxy starts again
        raise LoadError(
            f"could not grow the scorer's context to {cells} tokens ({reason}); shorten the "
            "prompt, or free memory with scorer.cache_size or scorer.gpu_layers. "
            "scorer.max_context refuses such prompts at once"
        )

    def clear(self, wipe: bool = False) -> None:
        llama.llama_memory_clear(self._memory, wipe)

    def use_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        if adapters == self._adapters:
            return
        count = len(adapters)
        handles = (llama.llama_adapter_lora_p_ctypes * count)(
            *(self._model.adapter(adapter.file) for adapter in adapters)
        )
        scales = (ctypes.c_float * count)(*(adapter.scale for adapter in adapters))
        if llama.llama_set_adapters_lora(self._handle, handles, count, scales):
            raise LoadError(f"could not apply the LoRA adapters: {last_errors()}")
        self._adapters = adapters

    def decode(self, batch: Sequence[Feed]) -> Floats:
        if code := llama.llama_decode(self._handle, self._batch.fill(batch)):
            raise ScorerError(f"llama_decode failed with code {code}: {last_errors()}")
        shape = (sum(feed.wants_row for feed in batch), self.vocabulary)
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._handle), shape)

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, start, stop)

    def remove(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def save(self, sequence: int) -> State:
        size = llama.llama_state_seq_get_size(self._handle, sequence)
        data = np.empty(size, np.uint8)
        target = data.ctypes.data_as(_BYTES)
        if not size or not llama.llama_state_seq_get_data(self._handle, target, size, sequence):
            raise ScorerError(f"could not save a sequence: {last_errors()}")
        return data

    def restore(self, sequence: int, data: State) -> None:
        source = data.ctypes.data_as(_BYTES)
        if not llama.llama_state_seq_set_data(self._handle, source, len(data), sequence):
            raise ScorerError(f"could not restore a sequence: {last_errors()}")

    def positions(self, sequence: int) -> range:
        first = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return range(max(first, 0), llama.llama_memory_seq_pos_max(self._memory, sequence) + 1)


class _Batch:
    """A `llama_batch` over numpy arrays, whose bounds are checked."""

    def __init__(self, size: int, sequences: int) -> None:
        self._columns: dict[str, NDArray[Any]] = {
            "token": np.zeros(size, np.int32),
            "pos": np.zeros(size, np.int32),
            "n_seq_id": np.zeros(size, np.int32),
            "logits": np.zeros(size, np.int8),
        }
        self._sequences = np.zeros((size, sequences), np.int32)
        self._pointers = np.array([row.ctypes.data for row in self._sequences], np.uintp)
        self._struct = llama.llama_batch()
        for name, array in (*self._columns.items(), ("seq_id", self._pointers)):
            setattr(self._struct, name, array.ctypes.data_as(type(getattr(self._struct, name))))

    def fill(self, batch: Sequence[Feed]) -> Any:
        tokens, positions, sequences, wants_rows = zip(*batch, strict=True)
        values = (tokens, positions, [len(ids) for ids in sequences], wants_rows)
        for array, column in zip(self._columns.values(), values, strict=True):
            array[: len(batch)] = column
        for row, ids in zip(self._sequences, sequences, strict=False):
            row[: len(ids)] = ids
        self._struct.n_tokens = len(batch)
        return self._struct
