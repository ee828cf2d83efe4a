"""A libllama context that holds one prompt with images, and can go back within it."""

from dataclasses import replace

import llama_cpp as llama

from scorer.engine.decoder import State
from scorer.llama.decoder import LlamaDecoder, Sizes
from scorer.llama.log import take_errors
from scorer.llama.model import LlamaModel
from scorer.llama.projector import Projector, Tile
from scorer.options import ScorerOptions
from scorer.scores import Floats

TEXT_BATCH = 128  # each of its tokens may want a row
TILE_BATCH = 512
LEAST_CELLS = 2048
_RECURRENT_PART = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class ImageDecoder(LlamaDecoder):
    def __init__(self, model: LlamaModel, options: ScorerOptions, batch_size: int) -> None:
        settings = options.settings.model_copy(update={"initial_context": LEAST_CELLS})
        sizes = Sizes(rows=TEXT_BATCH, states=1)
        super().__init__(model, replace(options, settings=settings), batch_size, sizes)

    def decode_tile(self, projector: Projector, tile: Tile, embeddings: Floats, start: int) -> None:
        take_errors()
        batch = TILE_BATCH if tile.is_causal else tile.cells
        code = projector.decode(self._handle, tile, embeddings, start, batch)
        llama.llama_synchronize(self._handle)
        self._require_success(not code, f"could not decode an image (code {code})")

    def checkpoint(self) -> State:
        return self.save(0, _RECURRENT_PART)

    def cut(self, position: int, checkpoint: State | None) -> bool:
        """Keeps what lies before this position. Returns whether all of that is still there."""
        if checkpoint is not None:
            self.restore(0, checkpoint, _RECURRENT_PART)
        is_cut = llama.llama_memory_seq_rm(self._memory, 0, position, -1)
        return bool(is_cut) and (self.is_recurrent or not self.positions(0).start)
