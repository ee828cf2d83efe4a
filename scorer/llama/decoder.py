"""The real `Decoder`: a libllama context, through the low-level API."""

import copy
import ctypes
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from scorer.engine.decoder import BatchToken, Rows, State
from scorer.engine.rows import numpy_sum_of_exps
from scorer.errors import LoadError, ScorerError
from scorer.identity import Adapter
from scorer.llama import control, ggml
from scorer.llama.log import last_errors, take_errors
from scorer.llama.model import LlamaModel
from scorer.llama.normalisers import Normalisers
from scorer.options import ScorerOptions
from scorer.scores import Floats

_ROPE_SCALING = {None: -1, "none": 0, "linear": 1, "yarn": 2}
_ROPE_SETTINGS = (  # these have the same names in libllama
    *("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor"),
    *("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"),
)
_MAX_SEQUENCES = 128
RECURRENT_STATES = 5  # libllama allocates a whole recurrent state for each sequence id
_WINDOWED_LAYERS_ONLY = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_BYTES = ctypes.POINTER(ctypes.c_uint8)
_FLOATS = ctypes.POINTER(ctypes.c_float)


class Sizes(NamedTuple):
    """What a decoder takes beyond the least. `sizing.py` chooses them for a device."""

    rows: int = 0  # the most in a batch, if fewer than its tokens
    states: int = RECURRENT_STATES
    spare_cells: int = 0
    normalises: bool = False  # rows are reduced on the device


class LlamaDecoder:
    def __init__(
        self, model: LlamaModel, options: ScorerOptions, batch_size: int, sizes: Sizes | None = None
    ) -> None:
        handle, sizes = model.handle, sizes or Sizes()
        self.vocabulary: int = llama.llama_vocab_n_tokens(model.vocab)
        self.batch_size = batch_size
        self.most_rows = sizes.rows or batch_size
        self.is_recurrent = model.is_recurrent
        self.has_attention = not llama.llama_model_is_recurrent(handle)
        self.window: int = llama.llama_model_n_swa(handle)
        most = sizes.states if self.is_recurrent else _MAX_SEQUENCES
        self.sequences = min(self.most_rows, most)  # libllama aborts if they outnumber the rows
        self.cells = 0
        self._swa_full = True  # windowed layers keep every cell, so any position can be resumed
        self._model = model
        self._settings = settings = options.settings
        self._threads = options.threads
        self._batch = _Batch(batch_size, self.sequences)
        layers, width = llama.llama_model_n_layer(handle), llama.llama_model_n_embd(handle)
        self.is_device = model.is_on_devices
        self._normalises = sizes.normalises
        self._normalisers: Normalisers | None = None
        self._awaited_rows: int | None = None  # how many the running batch has
        self._directions = control.directions(options.control_vectors, layers, width)
        self._adapters: tuple[Adapter, ...] = ()
        self._handle: Any = None
        self._memory: Any = None
        cells = max(settings.initial_context + sizes.spare_cells, 2 * batch_size)
        if reason := self._allocate(cells):
            raise LoadError(
                f"could not allocate a context of {cells} tokens ({reason}); if memory is short, "
                "lower scorer.initial_context, scorer.batch_size or scorer.gpu_layers"
            )

    def _allocate(self, cells: int) -> str:
        """Makes libllama's context. Returns "", or else frees what was made and returns why."""
        self._handle = llama.llama_init_from_model(self._model.handle, self._params(cells))
        if not self._handle or not self._warm_up():
            reason = last_errors()
        elif not self._model.layout.keeps_margin():
            reason = "it would leave too little of scorer.device_margin"
        elif self._settings.control_vector and not self._apply_control_vector():
            reason = f"could not apply the control vector: {last_errors()}"
        else:
            self._memory = llama.llama_get_memory(self._handle)
            self.cells = llama.llama_n_ctx(self._handle)
            self._adapters = ()
            return ""
        self.close()
        return reason

    def _warm_up(self) -> bool:
        """Has libllama allocate now what the largest batch needs, so that the margin counts it.

        It would otherwise allocate its buffer of rows anew for each larger batch, and locking
        those pages for a local GPU takes longer than many batches.
        """
        if not self._normalises:
            return True
        self._normalisers = Normalisers(self._handle, self.sum_of_exps)
        is_remote = all(device.is_remote for device in self._model.layout.devices)
        size = 1 if is_remote else self.batch_size
        batch = [BatchToken(0, n, (0,), n < self.most_rows) for n in range(size)]
        code = llama.llama_decode(self._handle, self._batch.fill(batch))
        llama.llama_synchronize(self._handle)
        llama.llama_memory_clear(llama.llama_get_memory(self._handle), True)
        return not code

    def _params(self, cells: int) -> Any:
        params, settings = llama.llama_context_default_params(), self._settings
        params.n_ctx = cells
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_outputs_max = self.most_rows
        params.n_seq_max = self.sequences
        params.n_threads = params.n_threads_batch = self._threads
        params.kv_unified = params.no_perf = True
        params.swa_full = self._swa_full
        params.type_k, params.type_v = (ggml.TYPES[kind] for kind in settings.cache_types)
        params.rope_scaling_type = _ROPE_SCALING[settings.rope_scaling]
        if longrope := self._model.header.longrope:
            params.yarn_orig_ctx = longrope.switch  # `LlamaModel` overrode the GGUF's value
        for name in _ROPE_SETTINGS:
            if (value := getattr(settings, name)) is not None:
                setattr(params, name, value)
        return params

    def _apply_control_vector(self) -> bool:
        layers, width = self._directions.shape
        first, last = self._settings.control_vector_layer_range or (0, 0)
        data, size = self._directions.ctypes.data_as(_FLOATS), self._directions.size
        first, last = first or 1, last or layers
        return not llama.llama_set_adapter_cvec(self._handle, data, size, width, first, last)

    def close(self) -> None:
        llama.llama_free(self._handle)  # it ignores null, so closing twice is safe
        if self._normalisers:
            self._normalisers.close()
        self._handle = self._memory = self._normalisers = self._awaited_rows = None

    def grow(self, cells: int) -> None:
        before = self.cells
        self.close()
        for size in (max(cells, before * 3 // 2), cells):  # room to spare makes growing rare
            if not (reason := self._allocate(size)):
                return
        if self._allocate(before):
            raise MemoryError(reason)  # with no context left, the process must be restarted
        raise self._no_room(cells, reason)

    def with_small_window_cache(self, cells: int, sequences: int) -> "LlamaDecoder":
        other = copy.copy(self)
        other.sequences, other._swa_full, other._normalises = sequences, False, False
        other._normalisers = other._awaited_rows = None
        if reason := other._allocate(cells):
            raise self._no_room(cells, reason)
        return other

    def _no_room(self, cells: int, reason: str) -> LoadError:
        cure = (
            "raise scorer.initial_context, so that room for it is kept on the device"
            if self._model.layout.margin
            else "free memory with scorer.cache_size or scorer.gpu_layers"
        )
        return LoadError(
            f"could not grow the scorer's context to {cells} tokens ({reason}); shorten the "
            f"prompt, or {cure}. scorer.max_context refuses such prompts at once"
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

    def decode(self, batch: Sequence[BatchToken]) -> None:
        take_errors()
        code = llama.llama_decode(self._handle, self._batch.fill(batch))
        self._require_success(not code, f"llama_decode failed (code {code})")
        self._awaited_rows = self._batch.rows

    def rows(self) -> Rows:
        count, self._awaited_rows = self._awaited_rows, None
        if count is None:  # `save` has failed meanwhile, and replaced the context
            raise ScorerError("llama_decode failed: its results were lost")
        llama.llama_synchronize(self._handle)
        self._require_success(True, "llama_decode failed")
        if not count:
            return Rows(np.empty((0, self.vocabulary), np.float32))
        shape = count, self.vocabulary
        logits = np.ctypeslib.as_array(llama.llama_get_logits(self._handle), shape)
        return self._normalisers.add_to(logits) if self._normalisers else Rows(logits)

    def _require_success(self, has_succeeded: bool, failure: str) -> None:
        """Metal reports a failed command only in the log, and leaves the old data in place.

        It then refuses all work until it gets a new context. The KV cache is lost with the old one.
        """
        if (errors := take_errors()) or not has_succeeded:
            self.close()
            if reason := self._allocate(self.cells):
                raise MemoryError(reason)  # with no context left, the process must be restarted
            raise ScorerError(f"{failure}: {errors or 'libllama gave no reason'}")

    @staticmethod
    def sum_of_exps(row: Floats, peak: float, scratch: Floats) -> float:
        if ggml.soft_max is None:
            return numpy_sum_of_exps(row, peak, scratch)
        return float(ggml.soft_max(len(row), scratch.ctypes.data, row.ctypes.data, peak))

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, start, stop)

    def remove(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def state_size(self, sequence: int, flags: int = 0) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._handle, sequence, flags))

    def save(self, sequence: int, flags: int = 0) -> State:
        size = self.state_size(sequence, flags)
        data = np.empty(size, np.uint8)
        target = data.ctypes.data_as(_BYTES)
        if self._awaited_rows is None:  # otherwise the log may hold the running batch's failure
            take_errors()
        copied = llama.llama_state_seq_get_data_ext(self._handle, target, size, sequence, flags)
        self._require_success(size > 0 and copied > 0, "could not save a sequence")
        return data

    def restore(self, sequence: int, data: State, flags: int = 0) -> None:
        source = data.ctypes.data_as(_BYTES)
        if not llama.llama_state_seq_set_data_ext(self._handle, source, len(data), sequence, flags):
            raise ScorerError(f"could not restore a sequence: {last_errors()}")

    def compact_window(self, sequence: int) -> None:
        self.restore(sequence, self.save(sequence, _WINDOWED_LAYERS_ONLY), _WINDOWED_LAYERS_ONLY)

    def positions(self, sequence: int) -> range:
        first = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return range(max(first, 0), llama.llama_memory_seq_pos_max(self._memory, sequence) + 1)


class _Batch:
    """A `llama_batch` that points into numpy arrays, so that an overflow raises an error."""

    def __init__(self, size: int, sequences: int) -> None:
        self._columns: dict[str, NDArray[Any]] = {
            "token": np.zeros(size, np.int32),
            "pos": np.zeros(size, np.int32),
            "n_seq_id": np.zeros(size, np.int32),
            "logits": np.zeros(size, np.int8),
        }
        self._sequences = np.zeros(size * sequences, np.int32)
        self._pointers = np.zeros(size, np.uintp)  # to each token's ids among `_sequences`
        self.rows = 0
        self._struct = llama.llama_batch()
        for name, array in (*self._columns.items(), ("seq_id", self._pointers)):
            setattr(self._struct, name, array.ctypes.data_as(type(getattr(self._struct, name))))

    def fill(self, batch: Sequence[BatchToken]) -> Any:
        tokens, positions, sequences, wants_rows = zip(*batch, strict=True)
        counts = np.fromiter(map(len, sequences), np.int32, len(batch))
        values = (tokens, positions, counts, wants_rows)
        for array, column in zip(self._columns.values(), values, strict=True):
            array[: len(batch)] = column
        ends = np.cumsum(counts, dtype=np.int64)
        self._sequences[: ends[-1]] = np.fromiter(chain.from_iterable(sequences), np.int32)
        self._pointers[: len(batch)] = self._sequences.ctypes.data + 4 * (ends - counts)
        self.rows = sum(wants_rows)
        self._struct.n_tokens = len(batch)
        return self._struct
