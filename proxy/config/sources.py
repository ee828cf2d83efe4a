"""Merges the YAML file, the environment and the flags, and says where a bad value came from."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from proxy.config.settings import Settings
from scorer.errors import did_you_mean
from scorer.options import VARIABLE_PREFIX, comma_separated

log = logging.getLogger(__name__)

CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"
_PATH_KEYS = ("model", "api_key_file", "upstream_api_key_file")


class ConfigError(Exception):
    pass


class Value(NamedTuple):
    text: str | None  # None restores the default
    origin: str


def setting_names(section: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from setting_names(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


_NAMES = list(setting_names())


def variable_of(setting: str) -> str:
    return VARIABLE_PREFIX + setting.upper().replace(".", "_")


def load_settings(
    file: Path | None, environment: Mapping[str, str], flags: Mapping[str, Value]
) -> Settings:
    values = (_from_file(file) if file else {}) | _from_environment(environment) | dict(flags)
    nested: dict[str, Any] = {}
    for name, value in values.items():
        if value.text is not None:
            *sections, last = name.split(".")
            target = nested
            for section in sections:
                target = target.setdefault(section, {})
            target[last] = value.text
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = ".".join(part for part in problem["loc"] if isinstance(part, str))
            place = f"{values[name].origin}: {name}: " if name in values else ""
            problems.append(place + problem["msg"].removeprefix("Value error, "))
        raise ConfigError("\n".join(problems)) from None


def _from_environment(environment: Mapping[str, str]) -> dict[str, Value]:
    names = {variable_of(name): name for name in _NAMES}
    values = {}
    for variable, text in environment.items():
        if name := names.get(variable.replace("__", "_")):
            values[name] = Value(text or None, variable)
        elif variable.startswith(VARIABLE_PREFIX) and variable != CONFIG_VARIABLE:
            # Not an error: Kubernetes sets such variables for a service named scoreproxy.
            hint = did_you_mean(variable, names)
            log.warning("ignoring %s, which is no setting%s", variable, hint)
    return values


def _from_file(file: Path) -> dict[str, Value]:
    file = Path(os.path.expanduser(file))
    try:
        document = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line: it may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{file}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{file} is not plain text; save it as UTF-8") from None
    values: dict[str, Value] = {}
    for name, value in _walk(document, "", file):
        if name in values:
            raise ConfigError(f"{value.origin}: {name} is set twice")
        if name in _PATH_KEYS and value.text:
            value = value._replace(text=str(file.parent / os.path.expanduser(value.text)))
        if name == "scorer.control_vector" and value.text:
            paths = (file.parent / os.path.expanduser(p) for p in comma_separated(value.text))
            value = value._replace(text=",".join(f'"{path}"' for path in paths))
        values[name] = value
    return values


def _walk(node: yaml.Node | None, prefix: str, file: Path) -> Iterator[tuple[str, Value]]:
    """Values stay text, as in the environment, so YAML turns no key or token into a number."""
    if node is None or _is_null(node):
        return
    if not isinstance(node, yaml.MappingNode):
        place = f"{file}, line {node.start_mark.line + 1}"
        raise ConfigError(f"{place}: {prefix[:-1] or 'the file'} must hold lines of `key: value`")
    for key, child in node.value:
        name, origin = f"{prefix}{key.value}", f"{file}, line {key.start_mark.line + 1}"
        if any(known.startswith(name + ".") for known in _NAMES):
            yield from _walk(child, name + ".", file)
        elif name not in _NAMES:
            raise ConfigError(f"{origin}: unknown key {name}{did_you_mean(name, _NAMES)}")
        elif not isinstance(child, yaml.ScalarNode):
            raise ConfigError(f"{origin}: {name} takes a single value")
        else:
            yield name, Value(None if _is_null(child) else child.value or None, origin)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
