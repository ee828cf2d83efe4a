"""Tiny random models with vision projectors, and pictures to show them.

Each family follows another of libmtmd's rules. `gemma` attends both ways within an image, `qwen`
gives an image's tokens positions in two dimensions, and `hybrid` has a recurrent state.
"""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from scripts import smollm2
from support import models, small_models

SIDE = 56  # no projector here resizes such a picture, and builds resize in different ways
_WIDTH, _PATCH = 32, 14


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
    smollm2.write_gguf(path, metadata, tensors, arch)
    return path


def write(folder, family):
    """Returns the paths of a model and of its projector."""
    kind = "qwen2vl_merger" if family == "qwen" else "gemma3"
    if family == "hybrid":
        return models.path("hybrid"), _projector(folder / "mmproj-hybrid.gguf", kind, 128)
    model = _language_model(folder / f"{family}.gguf", "qwen2vl" if family == "qwen" else "llama")
    return model, _projector(folder / f"mmproj-{family}.gguf", kind, 64)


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
