"""Sizes a device's batches and its store of recurrent states by the memory that the weights left.

The sizes are powers of two, so that a small change in the free memory rarely changes any bits.
"""

from collections.abc import Iterator

import llama_cpp as llama

from scorer import system
from scorer.engine.decoder import BatchToken
from scorer.llama import placement
from scorer.llama.decoder import RECURRENT_STATES, LlamaDecoder, Sizes
from scorer.llama.model import LlamaModel
from scorer.llama.normalisers import HOST_BYTES_PER_LOGIT
from scorer.options import LEAST_BATCH, ScorerOptions

# Tokens in a batch, and recurrent states. Larger batches gain little, since every token's attention
# covers the whole batch.
_STEPS = ((2048, 128), (1024, 64), (512, 32), (512, 16), (512, 8))
_ACTIVATION_BYTES = 128  # for each token and each element of its embedding; a generous guess
_SHARE_OF_HOST = 8  # the rows may take an eighth of the host's memory


def larger_sizes(
    least: LlamaDecoder, model: LlamaModel, options: ScorerOptions
) -> list[tuple[int, Sizes]]:
    """Returns each batch size and `Sizes` that should fit in place of `least`, the best first.

    They take at most half of the spare memory. The rest lets the KV cache grow for a long prompt.
    """
    settings, state = options.settings, _state_bytes(least)
    spare = (model.layout.least_free_bytes() - settings.device_margin) // 2
    cell = sum(placement.kv_bytes_per_cell(model.header, settings))
    token: int = _ACTIVATION_BYTES * llama.llama_model_n_embd(model.handle)

    def extra_bytes(batch: int, sizes: Sizes) -> int:
        rows = sizes.rows * (1 + sizes.normalises) - least.most_rows  # the soft max doubles them
        return (
            4 * least.vocabulary * rows
            + token * (batch - least.batch_size)
            + cell * sizes.spare_cells
            + state * (sizes.states - RECURRENT_STATES)
        )

    return [pair for pair in _candidates(least.vocabulary, options) if extra_bytes(*pair) <= spare]


def _candidates(vocabulary: int, options: ScorerOptions) -> Iterator[tuple[int, Sizes]]:
    on_host = system.usable_memory() // _SHARE_OF_HOST // options.settings.data_parallel_size
    most_rows = on_host // (HOST_BYTES_PER_LOGIT * vocabulary)
    for tokens, states in _STEPS:
        batch = options.settings.batch_size or tokens
        least_rows = min(batch, LEAST_BATCH)
        rows = batch // 2 if least_rows < batch // 2 <= most_rows else least_rows
        yield batch, Sizes(rows, states, 2 * batch, normalises=rows <= most_rows)


def _state_bytes(decoder: LlamaDecoder) -> int:
    """Each architecture has states of its own kind, so one is measured."""
    if not decoder.is_recurrent:
        return 0
    decoder.decode([BatchToken(0, 0, (0,), False)])
    decoder.rows()
    size = decoder.state_size(0)
    decoder.clear(wipe=True)
    return size
