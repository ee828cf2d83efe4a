"""Parses llama-server's options as it does, and keeps only the few that we need."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple


class _Option(NamedTuple):
    aliases: tuple[str, ...] = ()
    variable: str | None = None
    values: int = 1


def _with_variable(name: str, *aliases: str, values: int = 1) -> tuple[str, _Option]:
    return name, _Option(aliases, "LLAMA_ARG_" + name.upper().replace("-", "_"), values)


_LIBLLAMA_VARIABLES = (
    *("LLAMA_ATTN_ROT_DISABLE", "LLAMA_MOE_RANDOM_ROUTING", "LLAMA_DSV41_SPARSE"),
    "GGML_CUDA_MMQ_PREC",
)
# These choose and number a process's GPUs.
DEVICE_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "GGML_VK_VISIBLE_DEVICES",
)
# In the order in which llama-server applies their variables.
_OPTIONS = dict(
    [
        _with_variable("ctx-size", "c"),
        ("rope-scaling", _Option((), "LLAMA_ARG_ROPE_SCALING_TYPE")),
        *map(_with_variable, ("rope-scale", "rope-freq-base", "rope-freq-scale", "yarn-orig-ctx")),
        *map(_with_variable, ("yarn-ext-factor", "yarn-attn-factor")),
        *map(_with_variable, ("yarn-beta-fast", "yarn-beta-slow")),
        _with_variable("cache-type-k", "ctk"),
        _with_variable("cache-type-v", "ctv"),
        *((name, _Option()) for name in ("override-kv", "control-vector", "control-vector-scaled")),
        ("control-vector-layer-range", _Option(values=2)),
        _with_variable("shard", "ple"),
        _with_variable("grp-attn-n", "gan"),
        ("parallel", _Option(("np",), "LLAMA_ARG_N_PARALLEL")),
        _with_variable("kv-unified", "kvu", values=0),
        _with_variable("no-kv-unified", "no-kvu", values=0),
        _with_variable("kv-unified-per-slot"),
        ("gpu-layers", _Option(("ngl", "n-gpu-layers"), "LLAMA_ARG_N_GPU_LAYERS")),
        _with_variable("device", "dev"),
        _with_variable("split-mode", "sm"),
        _with_variable("tensor-split", "ts"),
        _with_variable("main-gpu", "mg"),
        _with_variable("cpu-moe", "cmoe", values=0),
        _with_variable("n-cpu-moe", "ncmoe"),
        _with_variable("n-cpu-ffn", "ncffn"),
        _with_variable("override-tensor", "ot"),
        _with_variable("rpc"),
        ("batch-size", _Option(("b",), "LLAMA_ARG_BATCH")),
        ("ubatch-size", _Option(("ub",), "LLAMA_ARG_UBATCH")),
        _with_variable("mmproj", "mm"),
        *map(_with_variable, ("image-min-tokens", "image-max-tokens")),
        _with_variable("hf-repo", "hf", "hfr"),
        _with_variable("port"),
        _with_variable("api-prefix"),
        *((name, _Option((), name)) for name in (*_LIBLLAMA_VARIABLES, *DEVICE_VARIABLES)),
    ]
)
_KEYS = {
    "api-key": _Option((), "LLAMA_API_KEY"),
    "api-key-file": _Option((), "LLAMA_ARG_API_KEY_FILE"),
}
_TRUE = ("on", "enabled", "true", "1")
_INI_SECTION = re.compile(r"\[\s*([^]]*?)\s*\]")
_INI_VALUE = re.compile(r"([\w.-]+)\s*=\s*([^;#]*?)\s*(?:[;#].*)?")


class Flags:
    """Options by their long names, in the order in which they apply."""

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        config_files: Sequence[str] = (),
        with_keys: bool = False,
    ) -> None:
        self._options = _OPTIONS | (_KEYS if with_keys else {})
        self._names = {
            spelling: name
            for name, option in self._options.items()
            for spelling in (name, *option.aliases, option.variable)
        }
        variables = [option.variable for option in self._options.values()]
        given = [pair for text in config_files for pair in _from_ini(text)]
        given += [(name, environment[name]) for name in variables if name and name in environment]
        self._values = [*self._named(given), *self._from_arguments(arguments)]

    def all(self, *names: str) -> list[tuple[str, str]]:
        return [(name, value) for name, value in self._values if name in names]

    def last(self, name: str) -> str | None:
        return dict(self.all(name)).get(name)

    def is_on(self, name: str) -> bool:
        value = False
        for found, text in self.all(name, f"no-{name}"):
            value = (text in _TRUE) == (found == name)
        return value

    def _named(self, pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        return ((self._names[key], value) for key, value in pairs if key in self._names)

    def _from_arguments(self, arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
        for index, word in enumerate(arguments, 1):
            spelling = word[2:].replace("_", "-") if word.startswith("--") else word[1:]
            if word.startswith("-") and (name := self._names.get(spelling)):
                count = self._options[name].values
                yield name, " ".join(arguments[index : index + count]) if count else _TRUE[0]


def _from_ini(text: str) -> list[tuple[str, str]]:
    """A config.ini's options: first the section `*`, then `default` or those in no section."""
    sections: dict[str, dict[str, str]] = {"*": {}, "default": {}}
    section = "default"
    for line in text.splitlines():
        if header := _INI_SECTION.match(line):
            section = header[1]
            sections[section] = {}
        elif pair := _INI_VALUE.fullmatch(line):
            sections[section][pair[1]] = pair[2]
    return [*sections["*"].items(), *sections["default"].items()]
