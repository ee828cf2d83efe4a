"""Random models with a vocabulary of our own, small enough to make in each test run.

The weights are hashes scaled by powers of two, so the files have the same bytes on any machine.
The recorded results beside this file depend on those bytes.
"""

import hashlib
from string import ascii_lowercase

import gguf
import numpy as np

from scripts import smollm2

_WIDTH = 64
_LETTERS = ["▁", *ascii_lowercase]
_WORDS = _LETTERS + [first + second for first in _LETTERS for second in ascii_lowercase]
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_WORDS]
_TYPES = ["UNKNOWN", "CONTROL", "CONTROL", *["BYTE"] * 256, *["NORMAL"] * len(_WORDS)]
METADATA = {
    "llama.block_count": 2,
    "llama.context_length": 512,
    "llama.embedding_length": _WIDTH,
    "llama.feed_forward_length": _WIDTH,
    "llama.attention.head_count": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _TOKENS,
    "tokenizer.ggml.token_type": [int(gguf.TokenType[name]) for name in _TYPES],
    "tokenizer.ggml.scores": [-float(token) for token in range(len(_TOKENS))],
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
}


def _uniform(seed, *shape):
    """Between -0.25 and 0.25."""
    data = hashlib.shake_128(seed.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(data, np.int8).reshape(shape).astype("f4") / 512


def tensors(seed, noise):
    def weights(name, rows):
        return _uniform(name, rows, _WIDTH) + noise * _uniform(seed + name, rows, _WIDTH)

    made = {name: 2 * weights(name, len(_TOKENS)) for name in ("token_embd", "output")}
    made["output_norm"] = np.ones(_WIDTH, "f4")
    for block in ("blk.0", "blk.1"):
        made |= {f"{block}.{part}_norm": np.ones(_WIDTH, "f4") for part in ("attn", "ffn")}
        for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            made[f"{block}.{part}"] = weights(f"{block}.{part}", _WIDTH)
    return {f"{name}.weight": values for name, values in made.items()}


def write(folder):
    """Writes base.gguf, near.gguf and far.gguf, and lora.gguf and control.gguf for them."""
    for name, noise in (("base", 0), ("near", 1 / 16), ("far", 1 / 4)):
        smollm2.write_gguf(folder / f"{name}.gguf", METADATA, tensors(f"{name}.gguf", noise))
    factors = {"a": _uniform("a", 4, _WIDTH), "b": _uniform("b", _WIDTH, 4)}
    smollm2.write_gguf(
        folder / "lora.gguf",
        {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0},
        {f"blk.0.ffn_down.weight.lora_{side}": factor for side, factor in factors.items()},
    )
    smollm2.write_gguf(
        folder / "control.gguf",
        {"controlvector.model_hint": "llama", "controlvector.layer_count": 1},
        {"direction.1": _uniform("direction", _WIDTH)},
        arch="controlvector",
    )
    return folder
