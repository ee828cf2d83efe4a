"""Has a device find each row's best token and log-sum-exp, which would cost the host 200 µs a row.

libllama lets a sampler add nodes to its graph. Its own samplers add them for one row at a time.
This one draws nothing, and adds a soft max over all the rows at once.
"""

import ctypes
import math
from typing import Any

import llama_cpp as llama
import numpy as np

from scorer.engine.decoder import Rows
from scorer.engine.rows import SumOfExps
from scorer.llama import ggml
from scorer.scores import Floats

# With any sampler, libllama's buffer on the host holds four numbers for each logit, and not one.
HOST_BYTES_PER_LOGIT = 16
_UNUSED_SEQUENCE = 255  # libllama keeps the rows of a sequence that has a sampler to itself
_TOLERANCE = 1e-3


class Normalisers:
    def __init__(self, context: Any, sum_of_exps: SumOfExps) -> None:
        self._sum_of_exps = sum_of_exps
        self._outputs: tuple[int, ...] = ()  # tensors of the newest graph
        self._rows = 0  # in that graph
        self._interface = llama.llama_sampler_i(
            backend_init=llama.llama_sampler_i_backend_init(lambda *_: True),
            backend_apply=llama.llama_sampler_i_backend_apply(self._add_nodes),
        )
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(self._chain, llama.llama_sampler_init(self._interface, None))
        # It declines with split_mode tensor. There are then no nodes, and the host does the work.
        llama.llama_set_sampler(context, _UNUSED_SEQUENCE, self._chain)

    def close(self) -> None:
        """Call this after the context is freed."""
        llama.llama_sampler_free(self._chain)
        del self._interface  # it refers back to this object

    def _add_nodes(self, sampler: Any, context: int, graph: int, data: Any) -> None:
        slots = ctypes.cast(data, ctypes.POINTER(ctypes.c_void_p))
        logits, slots[0] = slots[0], None  # so that libllama computes nothing for the sampler
        # We get a view of a padded copy of the logits, except in a trial that counts our nodes.
        if padded := ggml.TensorStart.from_address(logits).source:
            logits = ggml.TensorStart.from_address(padded).source
        width, self._rows = ggml.TensorStart.from_address(logits).ne[:2]
        # CUDA's argmax is -1 for a row of NaNs, and `get_rows` would read outside the tensor.
        best = ggml.cast(context, ggml.argmax(context, logits), ggml.TYPES["f32"])
        best = ggml.cast(context, ggml.clamp(context, best, 0, width - 1), ggml.INT32)
        chances = ggml.reshape(context, ggml.row_soft_max(context, logits), 1, width, self._rows)
        chance = ggml.get_rows(context, chances, ggml.reshape(context, best, 1, self._rows, 1))
        self._outputs = best, chance
        for tensor in self._outputs:
            ggml.set_output(tensor)
            ggml.add_to_graph(graph, tensor)

    def add_to(self, logits: Floats) -> Rows:
        """Leaves the work to the host if the device's results are incomplete or wrong."""
        if self._rows != len(logits):  # the batch took several passes, and this was the last one
            return Rows(logits)
        best, chances = np.empty(len(logits), np.int32), np.empty(len(logits), np.float32)
        for tensor, array in zip(self._outputs, (best, chances), strict=True):
            ggml.read_tensor(tensor, array.ctypes.data, 0, array.nbytes)
        with np.errstate(all="ignore"):
            peaks = logits[np.arange(len(logits)), best].astype(np.float64)
            normalisers = peaks - np.log(chances.astype(np.float64))
        # Most backends are untested, so the host checks one row of each batch.
        row, scratch = logits[-1], np.empty(logits.shape[1], np.float32)
        if np.isfinite(normalisers).all() and (peak := float(row.max())) == peaks[-1]:
            expected = peak + math.log(self._sum_of_exps(row, peak, scratch))
            if abs(normalisers[-1] - expected) < _TOLERANCE:
                return Rows(logits, best, normalisers)
        return Rows(logits)
