"""The benchmarks' models, made on first use. The 1.7B takes 10 GB of disk and some minutes."""

import tempfile

from huggingface_hub import snapshot_download

from bench import random_blocks
from scripts import smollm2
from support import models

SMOLLM2 = {
    "135M": "SmolLM2-135M",
    "135M-Instruct": "SmolLM2-135M-Instruct",
    "360M": "SmolLM2-360M",
    "1.7B": "SmolLM2-1.7B-Instruct",
    "1.7B-base": "SmolLM2-1.7B",
}
NAMES = ["135M", "360M", "1.7B", "GPT-2", "MoE"]


def path(name, kind):
    if name in SMOLLM2:
        return smollm2.smollm2(kind, SMOLLM2[name])
    if (name, kind) == ("MoE", "F32"):
        return models.path("moe")
    target = smollm2.CACHE / "models" / f"{name}-{kind}.gguf"
    if not target.exists():
        partial = target.with_suffix(".partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        if kind == "BLOCKS":
            random_blocks.write(name, partial)
        elif name.startswith("random-"):
            _random(name, kind, partial)
        elif kind == "F32":
            _gpt2(partial)
        else:
            smollm2.quantise(path(name, "F32"), partial, kind)
        partial.rename(target)
    return target


def _random(name, kind, target):
    from bench import random_models

    if kind in ("F32", "F16"):
        random_models.write(name, kind, target)
    else:
        smollm2.quantise(path(name, "F16"), target, kind)


def _gpt2(target):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = snapshot_download(
        "openai-community/gpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    with tempfile.TemporaryDirectory() as folder:
        # Saved again, since the converter takes neither its old tensors nor a config without n_ctx.
        model = AutoModelForCausalLM.from_pretrained(source)
        model.config.n_ctx = model.config.n_positions
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        models._run_converter(folder, target)
