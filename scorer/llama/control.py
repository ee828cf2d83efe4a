"""Control vectors: directions that are added to the layers' outputs."""

import re
from collections.abc import Sequence

import numpy as np

from scorer.errors import LoadError
from scorer.identity import Adapter
from scorer.llama import ggml
from scorer.llama.header import GgufHeader
from scorer.scores import Floats

_DIRECTION = re.compile(r"direction\.([1-9]\d*)")


def directions(vectors: Sequence[Adapter], layers: int, width: int) -> Floats:
    """Sums the scaled vectors. Row 0 is for the second layer, since the first is never steered."""
    total = np.zeros((layers, width), np.float32)
    for file, scale in vectors:
        for name, tensor in GgufHeader([file]).tensors.items():
            match = _DIRECTION.fullmatch(name)
            fits = (tensor.type, tensor.size) == (ggml.TYPES["f32"], total[0].nbytes)
            values = np.fromfile(file.path, np.float32, width, offset=tensor.offset)
            if not (match and int(match[1]) <= layers and fits and len(values) == width):
                raise LoadError(f"{file.path} is no control vector for this model: see {name}")
            total[int(match[1]) - 1] += values * np.float32(scale)
        file.require_current()
    return total
