"""Writes a GGUF of a real model's shape straight as random Q4_K and Q6_K blocks, in seconds.

Such a model is for timing, and for comparing one way to score with another. It has no twin.
"""

import math
from typing import NamedTuple

import gguf
import numpy as np

from scripts import smollm2
from support import models

Q4, Q6 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
_EXPERTS, _USED_EXPERTS = 128, 8
_KEY_HEADS, _VALUE_HEADS, _STATE, _KERNEL = 16, 32, 128, 4  # of a recurrent layer


class ModelShape(NamedTuple):
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int = 128
    vocabulary: int = 151_936


# Those of Qwen3-1.7B, Qwen3-8B, Qwen3-30B-A3B and Qwen3.5-9B. The small ones are for trial runs.
SHAPES = {
    "random-1.7B": ModelShape("qwen3", 28, 2048, 6144, 16, 8),
    "random-8B": ModelShape("qwen3", 36, 4096, 12288, 32, 8),
    "random-30B-A3B": ModelShape("qwen3moe", 48, 2048, 768, 32, 4),
    "random-9B-hybrid": ModelShape("qwen35", 32, 4096, 12288, 16, 4, 256, 248_320),
    "random-small": ModelShape("qwen3", 2, 256, 512, 2, 1),
    "random-small-moe": ModelShape("qwen3moe", 2, 256, 256, 2, 1),
    "random-small-hybrid": ModelShape("qwen35", 4, 256, 512, 2, 1, 256),
}


def tokenizer_metadata(size):
    """Qwen's tokenizer, filled up to this size with unused tokens."""
    fields = gguf.GGUFReader(models.vocabulary("qwen2")).fields
    metadata = {key: f.contents() for key, f in fields.items() if key.startswith("tokenizer")}
    unused = range(len(metadata["tokenizer.ggml.tokens"]), size)
    metadata["tokenizer.ggml.tokens"] += [f"[unused{id}]" for id in unused]
    metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * len(unused)
    return metadata


class _Weights:
    """Every matrix is a slice of one pool of blocks, whose weights deviate by about 0.02."""

    def __init__(self, shape):
        self.random = np.random.default_rng(0)
        largest = max(shape.vocabulary, _EXPERTS * shape.feed_forward * ("moe" in shape[0]))
        self._pools = {kind: self._pool(kind, largest * shape.width // 240) for kind in (Q4, Q6)}

    def _pool(self, kind, count):
        blocks = self.random.integers(256, size=(count, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
        if kind == Q4:  # two scales, of which the second centres the weights, and 12 bytes of more
            blocks[:, :4], blocks[:, 4:16] = (np.float16([1, 7.5]) / 2**14).view("u1"), 255
        else:
            blocks[:, -2:] = np.float16([2**-16]).view("u1")
        return blocks

    def matrix(self, *sizes, kind=Q4):
        pool, count = self._pools[kind], math.prod(sizes) // 256
        start = self.random.integers(len(pool) - count)
        return pool[start : start + count].reshape(*sizes[:-1], -1), kind

    def normal(self, deviation, *sizes):
        return self.random.normal(0, deviation, sizes).astype("f4")


def _attention(shape, weights, precise):
    width, queries, keys = (
        shape.width,
        *(n * shape.head_size for n in (shape.heads, shape.kv_heads)),
    )
    return {
        "attn_q": weights.matrix(queries * (1 + (shape.architecture == "qwen35")), width),
        "attn_k": weights.matrix(keys, width),
        "attn_v": weights.matrix(keys, width, kind=precise),
        "attn_output": weights.matrix(width, queries),
    } | dict.fromkeys(("attn_q_norm", "attn_k_norm"), np.ones(shape.head_size, "f4"))


def _recurrent(shape, weights):
    values, mixed = _VALUE_HEADS * _STATE, (2 * _KEY_HEADS + _VALUE_HEADS) * _STATE
    heights = {"attn_qkv": mixed, "attn_gate": values}
    heights |= dict.fromkeys(("ssm_alpha", "ssm_beta"), _VALUE_HEADS)
    return {name: weights.matrix(height, shape.width) for name, height in heights.items()} | {
        "ssm_out": weights.matrix(shape.width, values),
        "ssm_conv1d": weights.normal(0.5, mixed, _KERNEL),
        "ssm_norm": np.ones(_STATE, "f4"),
    }


def _feed_forward(shape, weights, precise):
    experts = (_EXPERTS,) if shape.architecture == "qwen3moe" else ()
    suffix, sizes = "_exps" * len(experts), (shape.feed_forward, shape.width)
    tensors = {f"ffn_{name}{suffix}": weights.matrix(*experts, *sizes) for name in ("gate", "up")}
    tensors[f"ffn_down{suffix}"] = weights.matrix(*experts, *sizes[::-1], kind=precise)
    return tensors | ({"ffn_gate_inp": weights.normal(0.02, *experts, sizes[1])} if experts else {})


def _tensors(shape):
    weights, ones = _Weights(shape), np.ones(shape.width, "f4")
    is_hybrid = shape.architecture == "qwen35"
    yield "token_embd.weight", weights.matrix(shape.vocabulary, shape.width)
    yield "output.weight", weights.matrix(shape.vocabulary, shape.width, kind=Q6)
    yield "output_norm.weight", ones
    for layer in range(shape.layers):
        precise = Q6 if layer % 2 else Q4  # as in Q4_K_M
        own = {"attn_norm": ones, "post_attention_norm" if is_hybrid else "ffn_norm": ones}
        own |= _feed_forward(shape, weights, precise)
        if is_hybrid and layer % 4 != 3:
            own |= _recurrent(shape, weights)
            yield f"blk.{layer}.ssm_dt.bias", np.full(_VALUE_HEADS, -2, "f4")
            yield f"blk.{layer}.ssm_a", np.full(_VALUE_HEADS, -0.3, "f4")
        else:
            own |= _attention(shape, weights, precise)
        yield from ((f"blk.{layer}.{name}.weight", tensor) for name, tensor in own.items())


def _metadata(shape):
    values = {"block_count": shape.layers, "context_length": 40960, "rope.freq_base": 1e6}
    values |= {"embedding_length": shape.width, "feed_forward_length": shape.feed_forward}
    attention = {"head_count": shape.heads, "head_count_kv": shape.kv_heads}
    attention |= dict.fromkeys(("key_length", "value_length"), shape.head_size)
    attention |= {"layer_norm_rms_epsilon": 1e-6}
    values |= {f"attention.{key}": value for key, value in attention.items()}
    if shape.architecture == "qwen3moe":
        values |= {"expert_count": _EXPERTS, "expert_used_count": _USED_EXPERTS}
        values |= {"expert_feed_forward_length": shape.feed_forward}
    if shape.architecture == "qwen35":
        ssm = {"conv_kernel": _KERNEL, "state_size": _STATE, "inner_size": _VALUE_HEADS * _STATE}
        ssm |= {"time_step_rank": _VALUE_HEADS, "group_count": _KEY_HEADS}
        values |= {f"ssm.{key}": value for key, value in ssm.items()}
        values |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
        values |= {"full_attention_interval": 4}
    return {f"{shape.architecture}.{key}": value for key, value in values.items()}


def write(name, target):
    shape = SHAPES[name]
    metadata = _metadata(shape) | tokenizer_metadata(shape.vocabulary)
    smollm2.write_gguf(target, metadata, dict(_tensors(shape)), arch=shape.architecture)
