"""Downloads SmolLM2 and writes it as a GGUF, without PyTorch. Prints the file's path."""

import ctypes
import json
import os
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import safetensors
from huggingface_hub import snapshot_download

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scoreproxy"
BASE = "SmolLM2-135M"

Metadata = dict[str, object]


def download(name: str) -> Path:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=patterns))


def read_json(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def tokenizer_metadata(folder: Path) -> Metadata:
    tokenizer = read_json(folder / "tokenizer.json")
    config = read_json(folder / "tokenizer_config.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {added["id"] for added in tokenizer["added_tokens"] if added["special"]}
    kinds = [gguf.TokenType.CONTROL if ids[t] in control else gguf.TokenType.NORMAL for t in tokens]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    metadata: Metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": ids[config["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
    }
    if "chat_template" in config:
        metadata["tokenizer.chat_template"] = config["chat_template"]
    return metadata


def model_metadata(config: dict) -> Metadata:
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
    }


def read_tensors(folder: Path, config: dict) -> dict[str, np.ndarray]:
    """The weights in float32, under llama.cpp's names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    tensors = {}
    for name, raw in sorted(safetensors.deserialize((folder / "model.safetensors").read_bytes())):
        if raw["dtype"] == "BF16":  # the upper half of a float32
            values = (np.frombuffer(raw["data"], np.uint16).astype(np.uint32) << 16).view("f4")
        else:
            values = np.frombuffer(raw["data"], np.float32)
        values = values.reshape(raw["shape"])
        renamed = names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(renamed.split(".")[-2]):
            # Transformers rotates a head's two halves; llama.cpp rotates neighbouring pairs.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2)
            values = np.ascontiguousarray(values).reshape(raw["shape"])
        tensors[renamed] = values
    return tensors


def write_gguf(
    path: Path, metadata: Metadata, tensors: dict, arch: str = "llama", **options
) -> None:
    writer = gguf.GGUFWriter(path, arch, **options)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
        tuple: lambda key, ids: writer.add_key_value(
            key, ids, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32
        ),
    }
    for key, value in metadata.items():
        adders[type(value)](key, value)
    for name, values in tensors.items():
        data, kind = values if isinstance(values, tuple) else (values, None)  # quantised blocks
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(folder: Path, path: Path, tokenizer: Metadata, **options) -> None:
    config = read_json(folder / "config.json")
    write_gguf(path, model_metadata(config) | tokenizer, read_tensors(folder, config), **options)


@llama_cpp.llama_log_callback
def _quiet(level: int, text: bytes, data: object) -> None:
    """The quantiser prints a line for every tensor."""


def quantise(source: Path, path: Path, kind: str) -> None:
    callback, data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.byref(callback), ctypes.byref(data))
    llama_cpp.llama_log_set(_quiet, None)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    code = llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params))
    llama_cpp.llama_log_set(callback, data)
    if code:
        raise RuntimeError(f"could not quantise {source} to {kind}")


def smollm2(kind: str = "Q8_0", name: str = BASE) -> Path:
    """The GGUF of this model and precision, made on first use."""
    path = CACHE / "models" / f"{name}-{kind}.gguf"
    if not path.exists():
        print(f"==> Making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind == "F32":
            folder = download(name)
            convert(folder, partial, tokenizer_metadata(folder))
        else:
            quantise(smollm2("F32", name), partial, kind)
        partial.rename(path)
    return path


if __name__ == "__main__":
    print(smollm2(*sys.argv[1:]))
