"""Models with a real model's shape and vocabulary and random weights, which need no download."""

import gguf
import torch
import transformers

from bench.random_blocks import SHAPES, tokenizer_metadata
from scripts import smollm2

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config(name):
    shape = SHAPES[name]
    sizes = {"hidden_size": shape.width, "num_hidden_layers": shape.layers}
    sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    sizes |= {"head_dim": shape.head_size, "vocab_size": shape.vocabulary}
    if shape.architecture == "qwen3moe":
        return transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=shape.feed_forward)
    is_hybrid = shape.architecture == "qwen35"
    kind = transformers.Qwen3_5TextConfig if is_hybrid else transformers.Qwen3Config
    return kind(**sizes, intermediate_size=shape.feed_forward)


def in_transformers(name, dtype=torch.float32):
    """The same on each call. In float32 its weights fit float16, so an F16 GGUF holds them."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config(name), dtype=dtype).eval()
    return model.half().float() if dtype == torch.float32 else model


def tokenizer(name):
    metadata = tokenizer_metadata(SHAPES[name].vocabulary)
    ids = {token: id for id, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    return transformers.Qwen2Tokenizer(vocab=ids, merges=merges)


def write(name, kind, target):
    """The twin of `in_transformers`, for a dense shape. `kind` is F32 or F16."""
    assert SHAPES[name].architecture == "qwen3", f"{name} can only be made as BLOCKS"
    model = in_transformers(name)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    tensors = {}
    for key, weights in model.named_parameters():
        stored = weights.half() if kind == "F16" and weights.ndim == 2 else weights
        tensors[names.get_name(key, try_suffixes=(".weight",))] = stored.detach().cpu().numpy()
    shape = smollm2.model_metadata(model.config.to_dict())
    metadata = {key.replace("llama.", "qwen3."): value for key, value in shape.items()}
    for part in ("key", "value"):
        metadata[f"qwen3.attention.{part}_length"] = model.config.head_dim
    metadata |= tokenizer_metadata(model.config.vocab_size)
    smollm2.write_gguf(target, metadata, tensors, arch="qwen3")
