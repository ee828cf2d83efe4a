"""Tiny random models with vision projectors, and pictures to show them.

Each family follows another of libmtmd's rules. `gemma` attends both ways within an image, `qwen`
gives an image's tokens positions in two dimensions, and `hybrid` has a recurrent state.
"""

import base64
import io
import json
import shutil

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from scripts import smollm2
from support import models, small_models

SIDE = 84  # no projector here resizes such a picture, and builds resize in different ways
_WIDTH, _PATCH = 32, 14
_SMOLVLM_FILES = (
    *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
)


def _projector(path, kind, width):
    random = np.random.default_rng(0)

    def weights(*shape):
        return random.normal(0, 1.5 / np.prod(shape[1:]) ** 0.5, shape).astype("f4")

    tensors = {"v.patch_embd.weight": weights(_WIDTH, 3, _PATCH, _PATCH)}
    for norm in ("blk.0.ln1", "blk.0.ln2", "post_ln"):
        tensors[f"v.{norm}.weight"] = np.ones(_WIDTH, "f4")
        tensors[f"v.{norm}.bias"] = np.zeros(_WIDTH, "f4")
    for part in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"):
        tensors[f"v.blk.0.{part}.weight"] = weights(_WIDTH, _WIDTH)
        tensors[f"v.blk.0.{part}.bias"] = np.zeros(_WIDTH, "f4")
    if kind == "gemma3":
        tensors["v.position_embd.weight"] = weights((SIDE // _PATCH) ** 2, _WIDTH)
        tensors["mm.soft_emb_norm.weight"] = np.ones(_WIDTH, "f4")
        tensors["mm.input_projection.weight"] = weights(_WIDTH, width)
    else:
        tensors["v.patch_embd.weight.1"] = weights(_WIDTH, 3, _PATCH, _PATCH)
        for layer, shape in ((0, (width, 4 * _WIDTH)), (2, (width, width))):
            tensors[f"mm.{layer}.weight"] = weights(*shape)
            tensors[f"mm.{layer}.bias"] = np.zeros(width, "f4")
    vision = {
        "image_size": SIDE,
        "patch_size": _PATCH,
        "projection_dim": width,
        "block_count": 1,
        "embedding_length": _WIDTH,
        "feed_forward_length": _WIDTH,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor": 1,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata = {"general.type": "mmproj", "clip.has_vision_encoder": True, "clip.use_gelu": True}
    metadata |= {"clip.projector_type": kind} | {f"clip.vision.{k}": v for k, v in vision.items()}
    smollm2.write_gguf(path, metadata, tensors, arch="clip")
    return path


def _language_model(path, arch):
    metadata = {k.replace("llama.", f"{arch}."): v for k, v in small_models.METADATA.items()}
    tensors = small_models.tensors(path.name, 0)
    if arch == "qwen2vl":
        metadata["qwen2vl.rope.dimension_sections"] = [4, 6, 6, 0]
        metadata["qwen2vl.rope.freq_base"] = 100.0  # so that every section's position matters
        names = [f"blk.{n}.attn_{part}.bias" for n in (0, 1) for part in "qkv"]
        tensors |= dict.fromkeys(names, np.zeros(64, "f4"))
    if arch == "lfm2":  # its first layer is a convolution over three tokens
        metadata |= {"lfm2.attention.head_count_kv": [0, 2], "lfm2.shortconv.l_cache": 3}
        old = {part: tensors.pop(f"blk.0.attn_{part}.weight") for part in (*"qkv", "output")}
        new = {
            "blk.0.shortconv.in_proj": np.concatenate([old[part] for part in "qkv"]),
            "blk.0.shortconv.conv": 4 * old["q"][:, :3],
            "blk.0.shortconv.out_proj": old["output"],
            "token_embd_norm": tensors.pop("output_norm.weight"),
            **{f"blk.1.attn_{part}_norm": np.ones(32, "f4") for part in "qk"},
        }
        tensors |= {f"{name}.weight": values for name, values in new.items()}
    smollm2.write_gguf(path, metadata, tensors, arch)
    return path


def write(folder, family, width=64):
    """Returns the paths of a model and of its projector."""
    kind = "qwen2vl_merger" if family == "qwen" else "gemma3"
    arch = {"gemma": "llama", "qwen": "qwen2vl", "hybrid": "lfm2"}[family]
    model = _language_model(folder / f"{family}.gguf", arch)
    return model, _projector(folder / f"mmproj-{family}.gguf", kind, width)


def drawn(colour, shape="circle", size=(SIDE, SIDE)):
    picture = Image.new("RGB", size, "white")
    (width, height), pen = size, ImageDraw.Draw(picture)
    left, top, right, bottom = box = width // 5, height // 5, width * 4 // 5, height * 4 // 5
    if shape == "triangle":
        pen.polygon([(width // 2, top), (right, bottom), (left, bottom)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, colour)
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part(picture):
    """OpenAI's part of a message, for a picture or a file's bytes."""
    data = picture if isinstance(picture, bytes) else saved(picture)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    content = [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]
    return {"role": "user", "content": content}


def smolvlm():
    """SmolVLM-256M's folder, and in F32 its GGUF and its projector. It splits no picture."""
    folder = models.FOLDER / "smolvlm"
    model, projector = folder / "smolvlm.gguf", folder / "mmproj-smolvlm.gguf"
    if not projector.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name in _SMOLVLM_FILES:
            shutil.copyfile(
                hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", name), folder / name
            )
        settings = smollm2.read_json(path := folder / "preprocessor_config.json")
        path.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
        models.run_converter(folder, model)
        models.run_converter(folder, partial := projector.with_suffix(".partial"), "--mmproj")
        partial.rename(projector)
    return folder, model, projector
