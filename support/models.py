"""The test models. Each is made on first use and kept in the cache folder.

A model `name` is `name.gguf` and, where Transformers is its oracle, a folder `name`.
"""

import functools
import shutil
import subprocess
import sys
from importlib.metadata import version

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from scripts import smollm2
from scripts.smollm2 import CACHE

LLAMA_SOURCE = CACHE / f"llama_cpp_python-{version('llama-cpp-python')}" / "vendor" / "llama.cpp"
FOLDER = CACHE / "test-models" / "1"  # raise the number after changing a recipe

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Llama Guard 3's, it finds no text in content that is a string.
PARTS_ONLY = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}",
)
# Larger weights than the default, so that a wrong context moves a score well past the tolerance.
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
ATTENTION = SHAPE | {
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
}
# Ids of special tokens that SmolLM2 has no use for.
FIM_IDS = {"pre": 10, "suf": 11, "mid": 12, "pad": 13, "rep": 14, "sep": 15}


def vocabulary(name):
    """One of llama.cpp's real vocabularies, without weights."""
    return LLAMA_SOURCE / "models" / f"ggml-vocab-{name}.gguf"


def template(name):
    """One of the real chat templates that llama.cpp ships."""
    return LLAMA_SOURCE / "models" / "templates" / f"{name}.jinja"


@functools.cache
def smol_folder():
    return smollm2.download(smollm2.BASE)


def hf_folder(name):
    """The Transformers twin of a model."""
    if name == "smol":
        return smol_folder()
    path(name)
    return FOLDER / name


def path(name):
    """The GGUF of a model: `smol[-KIND]`, or one of the recipes below."""
    family, _, kind = name.partition("-")
    if family == "smol":
        return smollm2.smollm2(kind or "F32")
    target = FOLDER / f"{name}.gguf"
    if not target.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")
        RECIPES[name](name, partial)
        partial.rename(target)
    return target


def _random_model(name, config_class, seed=0, **settings):
    import torch
    import transformers

    torch.manual_seed(seed)
    config = getattr(transformers, config_class)(**settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(FOLDER / name)
    for file in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(smol_folder() / file, FOLDER / name / file)
    return FOLDER / name


def _bpe():
    return smollm2.tokenizer_metadata(smol_folder()) | {"tokenizer.chat_template": CHAT_TEMPLATE}


def _sentencepiece():
    fields = gguf.GGUFReader(vocabulary("llama-spm")).fields
    return {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer")}


def _llama(name, target, seed=0, tokenizer=_bpe, **settings):
    folder = _random_model(name, "LlamaConfig", seed, **ATTENTION | settings)
    smollm2.convert(folder, target, tokenizer())


def run_converter(folder, target, *flags):
    converter = LLAMA_SOURCE / "convert_hf_to_gguf.py"
    command = [sys.executable, converter, folder, "--outtype", "f32", "--outfile", target]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def _converted(config_class, *flags, **settings):
    return lambda name, target: run_converter(
        _random_model(name, config_class, **settings), target, *flags
    )


def _bert(name, target):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    run_converter(snapshot_download(repository, allow_patterns=patterns), target)


def _tiny_with(changes=(), renamed=()):
    """The weights of `tiny` under other metadata."""

    def make(name, target):
        metadata = _bpe() | dict(changes)
        for token, text in dict(renamed).items():
            metadata["tokenizer.ggml.tokens"][token] = text
        smollm2.convert(hf_folder("tiny"), target, metadata)

    return make


def _with_template(template_name, renamed=()):
    def make(name, target):
        text = template(template_name).read_text(encoding="utf-8")
        _tiny_with({"tokenizer.chat_template": text}, renamed)(name, target)

    return make


def _suppressing(name, target):
    """`tiny`, which may draw no token but every hundredth."""
    suppressed = [token for token in range(SHAPE["vocab_size"]) if token % 100]
    _tiny_with({"tokenizer.ggml.suppress_tokens": suppressed})(name, target)


def _fim_keys(*roles):
    return {f"tokenizer.ggml.fim_{role}_token_id": FIM_IDS[role] for role in roles}


# SmolLM2 has a token that libllama takes for REP by its text.
_NO_REP = {4: "<unused>"}


def lora_factors(seed):
    """For each layer of `tiny`, the A and B of an adapter on its down projection."""
    random = np.random.default_rng(seed)
    shapes = ((4, 256), (128, 4))
    return [[random.normal(0, 0.15, shape).astype("f4") for shape in shapes] for _ in range(4)]


def _lora(seed, invocation=()):
    def make(name, target):
        tensors = {
            f"blk.{layer}.ffn_down.weight.lora_{side}": factor
            for layer, factors in enumerate(lora_factors(seed))
            for side, factor in zip("ab", factors, strict=True)
        }
        metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0}
        if invocation:
            metadata["adapter.alora.invocation_tokens"] = invocation
        smollm2.write_gguf(target, metadata, tensors)

    return make


def directions():
    """For `tiny`'s layers from the second on, what a control vector adds to their output."""
    return np.random.default_rng(0).normal(0, 0.5, (3, 128)).astype("f4")


def _control_vector(name, target):
    tensors = {f"direction.{layer}": row for layer, row in enumerate(directions(), 1)}
    metadata = {"controlvector.model_hint": "llama", "controlvector.layer_count": len(tensors)}
    smollm2.write_gguf(target, metadata, tensors, arch="controlvector")


def _broken(name, target):
    """`tiny`, except that feeding token 666 gives NaN."""
    folder = hf_folder("tiny")
    config = smollm2.read_json(folder / "config.json")
    tensors = smollm2.read_tensors(folder, config)
    tensors["token_embd.weight"] = tensors["token_embd.weight"].copy()
    tensors["token_embd.weight"][666] = np.nan
    smollm2.write_gguf(target, smollm2.model_metadata(config) | _bpe(), tensors)


def _tuned(name, target):
    """`smol-Q8_0` with its weights moved a little, as by fine-tuning."""
    config, generator = smollm2.read_json(smol_folder() / "config.json"), np.random.default_rng(0)
    tensors = smollm2.read_tensors(smol_folder(), config)
    for key in [key for key in tensors if "ffn_" in key and tensors[key].ndim == 2]:
        tensors[key] = tensors[key] * (1 + generator.standard_normal(tensors[key].shape, "f4") / 4)
    whole = target.with_suffix(".f32")
    smollm2.write_gguf(whole, smollm2.model_metadata(config) | _bpe(), tensors)
    smollm2.quantise(whole, target, "Q8_0")
    whole.unlink()


def _longrope(name, target):
    """`tiny` with RoPE factors that switch at a context of 512."""
    folder = hf_folder("tiny")
    config = smollm2.read_json(folder / "config.json")
    scaling = {"llama.rope.scaling.type": "longrope"}
    scaling["llama.rope.scaling.original_context_length"] = 512
    tensors = smollm2.read_tensors(folder, config)
    tensors["rope_factors_short.weight"] = np.ones(16, "f4")
    tensors["rope_factors_long.weight"] = np.full(16, 4, "f4")
    smollm2.write_gguf(target, smollm2.model_metadata(config) | scaling | _bpe(), tensors)


def write_split(folder):
    """`tiny` in several files. Returns the first."""
    smollm2.convert(hf_folder("tiny"), folder / "split.gguf", _bpe(), split_max_tensors=15)
    return min(folder.glob("split-*.gguf"))


def _narrow(name, target):
    """The least width that K-quants take, in the kind that ends the name."""
    whole = target.with_suffix(".f32")
    _llama("narrow", whole, hidden_size=256, intermediate_size=512, initializer_range=0.05)
    smollm2.quantise(whole, target, name.removeprefix("narrow-"))
    whole.unlink()


RECIPES = {
    **dict.fromkeys(("narrow-Q8_0", "narrow-Q4_K_M", "narrow-F16"), _narrow),
    "tiny": _llama,
    "other": functools.partial(_llama, seed=1),
    "spm": functools.partial(
        _llama, tokenizer=_sentencepiece, vocab_size=32000, bos_token_id=1, eos_token_id=2
    ),
    "sliding": _converted(
        "Cohere2Config", **ATTENTION, sliding_window=32, rotary_pct=1.0, logit_scale=1.0
    ),
    "hybrid": _converted(
        "Lfm2Config", **ATTENTION, layer_types=["conv", "full_attention"] * 2, block_ff_dim=256
    ),
    "qwen35": _converted(
        "Qwen3_5TextConfig",
        "--no-mtp",
        **ATTENTION,
        head_dim=64,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        rope_parameters={"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    ),
    "recurrent": _converted("MambaConfig", **SHAPE),
    "moe": _converted(
        "MixtralConfig",
        **ATTENTION | {"hidden_size": 256, "initializer_range": 0.05},
        num_local_experts=8,
    ),
    "bert": _bert,
    "gemma_chat": _with_template("google-gemma-4-31B-it"),
    "thinker": _with_template("Qwen3.5-4B", {10: "<think>", 11: "</think>", 12: "<|done|>"}),
    "suppressing": _suppressing,
    "pooled": _tiny_with({"llama.pooling_type": 3}),
    "ending": _tiny_with({"tokenizer.ggml.suppress_tokens": [*range(1, SHAPE["vocab_size"])]}),
    "tuned": _tuned,
    "broken": _broken,
    "longrope": _longrope,
    "undeclared": lambda name, target: smollm2.convert(
        hf_folder("tiny"), target, {k: v for k, v in _bpe().items() if "bos_token_id" not in k}
    ),
    "fim": _tiny_with(_fim_keys("pre", "suf", "mid"), _NO_REP),
    "fim_repo": _tiny_with(_fim_keys(*FIM_IDS) | {"tokenizer.ggml.add_bos_token": True}, _NO_REP),
    "fim_old_keys": _tiny_with(
        {
            "tokenizer.ggml.prefix_token_id": FIM_IDS["pre"],
            "tokenizer.ggml.suffix_token_id": FIM_IDS["suf"],
            "tokenizer.ggml.middle_token_id": FIM_IDS["mid"],
        }
    ),
    "fim_by_text": _tiny_with(
        renamed={10: "<|fim_prefix|>", 11: "<|fim_suffix|>", 12: "<|fim_middle|>"}
    ),
    "lora1": _lora(1),
    "lora2": _lora(2),
    "alora": _lora(1, (5, 6)),
    "control": _control_vector,
}

if __name__ == "__main__":
    for name in ["smol-F16", "smol-Q8_0", "smol-Q4_K_M", *RECIPES]:
        if name in RECIPES and not (FOLDER / f"{name}.gguf").exists():
            print(f"==> Making the test model {name}", file=sys.stderr)
        path(name)
