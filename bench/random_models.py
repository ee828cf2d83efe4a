"""Models with a real model's shape and vocabulary and random weights, which need no download."""

import gguf
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from scripts import smollm2
from support import models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The last two are Qwen3-1.7B and Qwen3-8B. The first is for a trial run on a small machine.
SHAPES = {
    "random-40M": (256, 512, 2, 8),
    "random-1.7B": (2048, 6144, 28, 16),
    "random-8B": (4096, 12288, 36, 32),
}


def in_transformers(name):
    """The same on each call. Its weights fit float16, so an F16 GGUF holds them exactly."""
    config = Qwen3Config(
        **dict(zip(_SIZES, SHAPES[name], strict=True)),
        num_key_value_heads=8,
        tie_word_embeddings=name != "random-8B",
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).half().float().eval()


def write(name, kind, target):
    """`kind` is F32 or F16."""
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
    fields = gguf.GGUFReader(models.vocabulary("qwen2")).fields
    metadata |= {key: f.contents() for key, f in fields.items() if key.startswith("tokenizer")}
    smollm2.write_gguf(target, metadata, tensors, arch="qwen3")
