"""Merges the YAML file, the environment and the flags, and says where a bad value came from."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from proxy.config.settings import Settings
from scorer.errors import did_you_mean
from scorer.options import VARIABLE_PREFIX, comma_separated

CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"
# Kubernetes sets such variables for each service whose name starts with scoreproxy.
_NOT_A_SETTING = re.compile(rf"{CONFIG_VARIABLE}|\w+_(SERVICE_HOST|PORT(_\w+)?)")
_NULL = "tag:yaml.org,2002:null"


class ConfigError(Exception):
    pass


class Value(NamedTuple):
    text: str | None  # None restores the default
    origin: str  # for error messages: the flag, the variable, or the file and line


def setting_names(section: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from setting_names(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


def variable_of(setting: str) -> str:
    return VARIABLE_PREFIX + setting.upper().replace(".", "_")


def load_settings(
    file: Path | None, environment: Mapping[str, str], flags: Mapping[str, Value]
) -> Settings:
    values = _from_file(Path(os.path.expanduser(file))) if file else {}
    values |= dict(_from_environment(environment)) | dict(flags)
    nested: dict[str, Any] = {}
    for name, value in values.items():
        if value.text is not None:
            (*sections, last), section = name.split("."), nested
            for key in sections:
                section = section.setdefault(key, {})
            section[last] = value.text
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = ".".join(part for part in problem["loc"] if isinstance(part, str))
            place = f"{values[name].origin}: {name}: " if name in values else ""
            problems.append(place + problem["msg"].removeprefix("Value error, "))
        raise ConfigError("\n".join(problems)) from None


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, Value]]:
    names = {variable_of(name): name for name in setting_names()}
    for variable, text in environment.items():
        if name := names.get(variable):
            yield name, Value(text or None, variable)
        elif variable.startswith(VARIABLE_PREFIX) and not _NOT_A_SETTING.fullmatch(variable):
            raise ConfigError(f"unknown variable {variable}{did_you_mean(variable, names)}")


def _from_file(file: Path) -> dict[str, Value]:
    """Reads YAML's syntax tree, which keeps line numbers and leaves `api_key: 0123` as text."""
    names, values = list(setting_names()), dict[str, Value]()

    def read(section: yaml.Node | None, prefix: str) -> None:
        if section is None or section.tag == _NULL:
            return
        if not isinstance(section, yaml.MappingNode):
            place = f"{file}, line {section.start_mark.line + 1}: {prefix[:-1] or 'the file'}"
            raise ConfigError(f"{place} must hold lines of `key: value`")
        for key, node in section.value:
            name, origin = f"{prefix}{key.value}", f"{file}, line {key.start_mark.line + 1}"
            if any(known.startswith(name + ".") for known in names):
                read(node, name + ".")
            elif name not in names:
                raise ConfigError(f"{origin}: unknown key {name}{did_you_mean(name, names)}")
            elif not isinstance(node, yaml.ScalarNode):
                raise ConfigError(f"{origin}: {name} takes a single value")
            elif name in values:
                raise ConfigError(f"{origin}: {name} is set twice")
            else:
                is_set = node.value and node.tag != _NULL
                values[name] = Value(_resolved(name, node.value, file) if is_set else None, origin)

    try:
        read(yaml.compose(file.read_bytes(), yaml.SafeLoader), "")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # str(error) would quote the line, which may hold an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{file}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{file} is not plain text; save it as UTF-8") from None
    return values


def _resolved(name: str, text: str, file: Path) -> str:
    """Makes the relative paths in a value start at the config file's folder."""
    if name == "scorer.control_vector":
        return ",".join(f'"{file.parent / os.path.expanduser(p)}"' for p in comma_separated(text))
    is_path = name in ("model", "api_key_file", "upstream_api_key_file", "rerank.template")
    return str(file.parent / os.path.expanduser(text)) if is_path else text
