"""Reducing rows on the device with libllama's backend samplers, beside reducing them on the host.

The scorer does not use samplers, and this measures why. libllama builds a chain of graph nodes for
every row that every sequence may ask for, whether or not a batch has that row.
"""

import ctypes
import statistics
from contextlib import ExitStack, closing
from ctypes import c_int64, c_size_t, c_void_p

import llama_cpp as llama
import numpy as np

from bench.common import arguments, print_table, timed
from scorer.engine.decoder import BatchToken
from scorer.engine.rows import Query, Reducer
from scorer.llama import ggml, placement
from scorer.llama.decoder import LlamaDecoder
from scorer.llama.header import GgufHeader
from scorer.llama.model import LlamaModel
from scorer.options import ScorerOptions, ScorerSettings
from support import servers

_ROWS, _TOKEN = 64, 100  # every row scores one fixed token, which spares the samplers an input
_soft_max = ggml._bind("ggml_soft_max", c_void_p, c_void_p, c_void_p)
_argmax = ggml._bind("ggml_argmax", c_void_p, c_void_p, c_void_p)
_view = ggml._bind("ggml_view_1d", c_void_p, c_void_p, c_void_p, c_int64, c_size_t)
_contiguous = ggml._bind("ggml_cont", c_void_p, c_void_p, c_void_p)


def _add_nodes(sampler, context, graph, data):
    """The least that a log-likelihood needs: one probability, and the likeliest token."""
    tensors = ctypes.cast(data, ctypes.POINTER(c_void_p))  # logits, probs, sampled, candidates
    one = _view(context, _soft_max(context, tensors[0]), 1, 4 * _TOKEN)
    tensors[1], tensors[2] = _contiguous(context, one), _argmax(context, tensors[0])
    tensors[0] = None


_INTERFACE = llama.llama_sampler_i(
    backend_init=llama.llama_sampler_i_backend_init(lambda *_: True),
    backend_apply=llama.llama_sampler_i_backend_apply(_add_nodes),
)


class WithSamplers(LlamaDecoder):
    def __init__(self, model, options, sequences):
        super().__init__(model, options, _ROWS)
        for sequence in range(sequences):
            chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
            llama.llama_sampler_chain_add(chain, llama.llama_sampler_init(_INTERFACE, None))
            assert llama.llama_set_sampler(self._handle, sequence, chain)

    def _params(self, cells):
        params = super()._params(cells)
        params.n_outputs_max_per_seq = 0  # as many as the batch has
        return params

    def scores(self, batch):
        assert not llama.llama_decode(self._handle, self._batch.fill(batch))
        rows = (llama.llama_get_sampled_probs_ith(self._handle, n) for n in range(len(batch)))
        return np.log([row[0] for row in rows])


class OnTheHost(LlamaDecoder):
    def __init__(self, model, options):
        super().__init__(model, options, _ROWS)
        self._reducer = Reducer(options.threads, self.sum_of_exps)

    def scores(self, batch):
        queries = [Query(row, tokens=(_TOKEN,)) for row in range(len(batch))]
        reduced = self._reducer.reduce(self.decode(batch), queries)
        return np.array([row.summary.scores[_TOKEN][0] for row in reduced])


def measure(decoder, sequences, rounds):
    """As in multiple choice, the batches differ in how their rows fall among the sequences."""
    seconds = []
    with closing(decoder):
        for number in range(rounds + 1):
            owners = sorted((row + row // (number + 2)) % sequences for row in range(_ROWS))
            batch = [
                BatchToken(row, row - owners.index(own), [own], True)
                for row, own in enumerate(owners)
            ]
            decoder.clear()
            took, scores = timed(decoder.scores, batch)
            seconds.append(took)
    return statistics.median(seconds[1:]), scores


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rpc", action="store_true", help="start an RPC server as the device")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with ExitStack() as stack:
        rpc = stack.enter_context(servers.rpc_server()).endpoint if given.rpc else None
        options = ScorerOptions.of(given.model, ScorerSettings(rpc=rpc, initial_context=256))
        header = GgufHeader.of_model(options)
        model = LlamaModel(options, header, placement.plan(options, header))
        stack.callback(model.close)
        rows = {}
        for sequences in (1, 8, 32):
            host, expected = measure(OnTheHost(model, options), sequences, given.rounds)
            device, scores = measure(
                WithSamplers(model, options, sequences), sequences, given.rounds
            )
            rows[str(sequences)] = {
                "On the host, ms": round(1000 * host),
                "Samplers over the host": device / host,
                "Worst difference": f"{np.abs(scores - expected).max():.1g}",
            }
        names = ", ".join(device.name for device in model.layout.devices) or "the CPU"
        print_table(f"Sequences in a batch of {_ROWS} rows, on {names}", rows)


if __name__ == "__main__":
    main()
