"""A vision projector, through libmtmd, which also has each model's rule for an image's place."""

import ctypes
import os
from dataclasses import dataclass
from typing import Any

import llama_cpp as llama
import numpy as np

from scorer.errors import InputError, LoadError, ScorerError, Unsupported
from scorer.identity import FileVersion
from scorer.llama import log
from scorer.llama.model import LlamaModel
from scorer.options import ScorerOptions
from scorer.scores import Floats

_FLOATS = ctypes.POINTER(ctypes.c_float)
_PLACEHOLDER_SIDE = 64


def _libmtmd() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise Unsupported(
            "this build of llama-cpp-python has no libmtmd, which reads images. Install it again "
            "without -DLLAVA_BUILD=OFF (docs/installing.md), or score on a llama-server",
            "messages",
        ) from None
    mtmd_cpp.mtmd_helper_log_set(log.CALLBACK, None)
    return mtmd_cpp


@dataclass(eq=False)
class Tile:
    """An image or a piece of one, which is decoded as embeddings and not as tokens."""

    mtmd: Any
    chunk: Any  # it holds the pixels until they are encoded
    cells: int
    positions: int  # fewer than its cells, if they have positions in two dimensions
    is_causal: bool  # if not, it must be decoded in one batch

    def __del__(self) -> None:
        self.mtmd.mtmd_input_chunk_free(self.chunk)


Part = tuple[int, ...] | Tile


class Projector:
    def __init__(
        self, file: FileVersion, model: LlamaModel, options: ScorerOptions, most_tokens: int | None
    ) -> None:
        self._mtmd = mtmd = _libmtmd()
        self.file, self._width = file, llama.llama_model_n_embd_inp(model.handle)
        params, devices = mtmd.mtmd_context_params_default(), model.layout.devices
        params.use_gpu, params.device = bool(devices), devices[0].handle if devices else None
        params.n_threads = options.threads
        params.print_timings = params.warmup = False
        if least := options.settings.image_min_tokens:
            params.image_min_tokens = min(least, most_tokens or least)
        if most_tokens:
            params.image_max_tokens = most_tokens
        log.take_errors()
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(file.path), model.handle, params)
        try:
            file.require_current()
            if not self._handle:
                raise LoadError(
                    f"could not load the projector {file.path}: {log.last_errors()}. It must be "
                    "this model's own; if memory is short, lower scorer.gpu_layers"
                )
            if not mtmd.mtmd_support_vision(self._handle):
                raise Unsupported(f"the projector {file.path} reads no images", "messages")
        except ScorerError:
            self.close()
            raise

    def close(self) -> None:
        self._mtmd.mtmd_free(self._handle)  # it ignores null
        self._handle = None

    def parts(self, data: bytes, earlier: int) -> list[Part]:
        """An image's tiles, with the tokens that the model expects around them.

        Some models number a prompt's images, so `earlier` says how many come before this one.
        """
        mtmd, buffer = self._mtmd, (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self._handle, buffer, len(data), False)
        if not bitmap:
            raise InputError(f"libmtmd cannot read an image: {log.last_errors()}", "messages")
        blank = mtmd.mtmd_bitmap_init(_PLACEHOLDER_SIDE, _PLACEHOLDER_SIDE, None)
        try:
            skipped = len(self._tokenize([blank] * earlier)) if earlier else 0
            items = self._tokenize([blank] * earlier + [bitmap])[skipped:]
        finally:
            mtmd.mtmd_bitmap_free(bitmap)
            mtmd.mtmd_bitmap_free(blank)
        parts: list[Part] = []
        for item in items:
            if isinstance(item, int) and parts and isinstance(last := parts[-1], tuple):
                parts[-1] = (*last, item)
            else:
                parts.append((item,) if isinstance(item, int) else item)
        return parts

    def _tokenize(self, bitmaps: list[Any]) -> list[int | Tile]:
        mtmd, markers = self._mtmd, self._mtmd.mtmd_default_marker() * len(bitmaps)
        text = mtmd.mtmd_input_text(markers, len(markers), False, True)
        array = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
        chunks, items = mtmd.mtmd_input_chunks_init(), list[int | Tile]()
        try:
            if mtmd.mtmd_tokenize(self._handle, chunks, ctypes.byref(text), array, len(array)):
                raise InputError(
                    f"libmtmd cannot prepare an image: {log.last_errors()}", "messages"
                )
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                items += self._items(mtmd.mtmd_input_chunks_get(chunks, index))
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
        return items

    def _items(self, chunk: Any) -> list[int] | list[Tile]:
        mtmd, count = self._mtmd, ctypes.c_size_t()
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
            return [int(token) for token in tokens[: count.value]]
        sizes = mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk)
        is_causal = not mtmd.mtmd_decode_use_non_causal(self._handle, chunk)
        return [Tile(mtmd, mtmd.mtmd_input_chunk_copy(chunk), *sizes, is_causal)]

    def encode(self, tile: Tile) -> Floats:
        log.take_errors()
        code = self._mtmd.mtmd_encode_chunk(self._handle, tile.chunk)
        if (errors := log.take_errors()) or code:  # Metal reports a failure only in the log
            raise ScorerError(f"could not encode an image: {errors or 'libmtmd gave no reason'}")
        output = self._mtmd.mtmd_get_output_embd(self._handle)
        return np.ctypeslib.as_array(output, (tile.cells, self._width)).copy()

    def drop_pixels(self, tile: Tile) -> None:
        whole, tile.chunk = tile.chunk, self._mtmd.mtmd_input_chunk_get_placeholder(tile.chunk)
        self._mtmd.mtmd_input_chunk_free(whole)

    def decode(self, context: Any, tile: Tile, embeddings: Floats, start: int, batch: int) -> int:
        """Appends a tile to sequence 0, with libmtmd's positions and mask. Returns 0 on success."""
        data, stop = embeddings.ctypes.data_as(_FLOATS), llama.llama_pos()
        no_callback = self._mtmd.mtmd_helper_post_decode_callback()
        given = tile.chunk, data, start, 0, batch, ctypes.byref(stop), no_callback, None
        return int(self._mtmd.mtmd_helper_decode_image_chunk(self._handle, context, *given))
