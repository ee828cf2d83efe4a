"""The benchmarks' models, made on first use. The 1.7B takes 10 GB of disk and some minutes."""

from bench import random_blocks
from scripts import smollm2

SMOLLM2 = {
    "135M": "SmolLM2-135M",
    "135M-Instruct": "SmolLM2-135M-Instruct",
    "360M": "SmolLM2-360M",
    "1.7B": "SmolLM2-1.7B-Instruct",
    "1.7B-base": "SmolLM2-1.7B",
}


def path(name, kind):
    """`name` is one of `SMOLLM2`, or of `random_blocks.SHAPES`, whose `kind` may be BLOCKS."""
    if name in SMOLLM2:
        return smollm2.smollm2(kind, SMOLLM2[name])
    target = smollm2.CACHE / "models" / f"{name}-{kind}.gguf"
    if not target.exists():
        partial = target.with_suffix(".partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        if kind == "BLOCKS":
            random_blocks.write(name, partial)
        elif kind in ("F32", "F16"):
            from bench import random_models  # it imports PyTorch

            random_models.write(name, kind, partial)
        else:
            smollm2.quantise(path(name, "F16"), partial, kind)
        partial.rename(target)
    return target
