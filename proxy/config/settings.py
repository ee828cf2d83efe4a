"""Every setting with its default. `config.yaml` explains them."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from scorer.addresses import Address, parse_address
from scorer.images.decoding import MOST_PIXELS
from scorer.options import ScorerSettings, Section, Size, comma_separated
from scorer.text import templates

Seconds = Annotated[float, Field(gt=0, lt=1e9)]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]


def _address(value: object) -> Address:
    if (address := parse_address(str(value))).url.user:
        raise ValueError("expected an address without a user and password")
    return address


AnyAddress = Annotated[Address, PlainValidator(_address)]


def _labels(value: object) -> object:
    labels = comma_separated(value) if isinstance(value, str) else value
    if isinstance(labels, list) and (len({*labels}) < max(len(labels), 2) or not all(labels)):
        raise ValueError("expected two or more different labels, the relevant one first: yes,no")
    return labels


class PooledScorerSettings(ScorerSettings):
    engine: Literal["auto", "local", "server"] = "auto"
    max_loaded: PositiveInt = 1


class FimTokenSettings(Section):
    """Each is a token's id or its text."""

    pre: str | None = None
    suf: str | None = None
    mid: str | None = None
    pad: str | None = None
    rep: str | None = None
    sep: str | None = None


class FimSettings(Section):
    enabled: bool = True
    fallback: Literal["error", "drop_suffix"] = "error"
    order: Literal["prefix_first", "suffix_first"] | None = None
    tokens: FimTokenSettings = FimTokenSettings()


class RerankSettings(Section):
    template: UserPath | None = None
    labels: Annotated[tuple[str, ...], BeforeValidator(_labels)] = ()
    _source: str | None = None

    @property
    def source(self) -> str | None:
        """The template's text, as it was at start."""
        return self._source

    @model_validator(mode="after")
    def _read_template(self) -> Self:
        if bool(self.template) != bool(self.labels):
            raise ValueError("set both rerank.template and rerank.labels, or neither")
        if self.template:
            self._source = _read_text(self.template)
            try:
                missing = {"query", "document"} - templates.variables_of(self._source)
            except ValueError as error:
                raise ValueError(f"{self.template} is not valid Jinja: {error}") from None
            if missing:
                raise ValueError(f"{self.template} never uses {{{{ {max(missing)} }}}}")
        return self


class Limits(Section):
    body_size: Size = Field(ByteSize(100 * 2**20), gt=0)
    body_memory: Size = Field(ByteSize(2**30), gt=0)
    json_depth: int = Field(128, ge=4, le=250)
    json_values: PositiveInt = 1_000_000
    text_length: PositiveInt = 16_000_000
    prompts: PositiveInt = 16384
    images: NonNegativeInt = 256
    image_pixels: int = Field(2**25, gt=0, le=MOST_PIXELS)
    samples: PositiveInt = 128
    logprobs: NonNegativeInt = 256
    reply_entries: PositiveInt = 20_000_000
    queued_tokens: PositiveInt = 16_000_000
    client_timeout: Seconds = 120
    health_timeout: Seconds = 3
    upstream_timeout: Seconds = 300


class Settings(Section):
    upstream: AnyAddress | None = None
    listen: AnyAddress = parse_address("127.0.0.1:8081")
    model: UserPath | None = None
    upstream_flags: SecretStr | None = None  # they may hold a key
    upstream_api_key: SecretStr | None = None
    upstream_api_key_file: UserPath | None = None
    api_key: SecretStr | None = None
    api_key_file: UserPath | None = None
    allow_unauthenticated_tools: bool = False
    add_bos: bool | None = None
    verify_model: bool = True
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    scorer: PooledScorerSettings = PooledScorerSettings()
    fim: FimSettings = FimSettings()
    rerank: RerankSettings = RerankSettings()
    limits: Limits = Limits()

    @field_validator("listen")
    @classmethod
    def _plain_address(cls, address: Address) -> Address:
        if address.url.scheme != "http" or address.url.path != "/":
            raise ValueError("expected :PORT, HOST:PORT or the path of a unix socket")
        return address

    @field_validator("upstream_flags")
    @classmethod
    def _splits_into_words(cls, flags: SecretStr | None) -> SecretStr | None:
        shlex.split(flags.get_secret_value() if flags else "")
        return flags

    @field_validator("upstream_api_key_file", "api_key_file")
    @classmethod
    def _holds_a_key(cls, path: Path | None) -> Path | None:
        if path:
            _read_key(path)
        return path

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.upstream and (self.api_key or self.api_key_file):
            raise ValueError(
                "api_key is for running without an upstream; with one, clients need "
                "llama-server's own key (--api-key), and scoreproxy takes it as upstream_api_key"
            )
        if self.scorer.engine == "server" and not self.upstream:
            raise ValueError("the server engine scores on llama-server; name it with --upstream")
        if self.scorer.engine == "server" and (changed := self.scorer.overrides()):
            raise ValueError(
                f"scorer.{next(iter(changed))} applies only to the local engine; the server engine "
                "scores with llama-server's own settings"
            )
        if self.upstream == self.listen:
            raise ValueError("upstream and listen are the same address")
        return self

    def key_for_upstream(self) -> str | None:
        return _key(self.upstream_api_key, self.upstream_api_key_file)

    def key_for_clients(self) -> str | None:
        return _key(self.api_key, self.api_key_file)


def _key(value: SecretStr | None, file: Path | None) -> str | None:
    return value.get_secret_value().strip() if value else _read_key(file) if file else None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', 'save it as UTF-8')}"
        ) from None


def _read_key(path: Path) -> str:
    """The first key in a file of the kind that llama-server's --api-key-file reads."""
    for line in map(str.strip, _read_text(path).splitlines()):
        if line and not line.startswith("#"):
            return line
    raise ValueError(f"{path} holds no key")
