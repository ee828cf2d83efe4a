"""Every setting with its default. `config.yaml` explains them."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from proxy.addresses import Address, parse_address


def _whole_size(value: object) -> object:
    # pydantic stops at the first character that it does not know, and reads "1,5 GB" as 1 byte.
    if not re.fullmatch(r"\s*\d+(\.\d+)?\s*[a-zA-Z]*\s*", str(value)):
        raise ValueError("expected a size such as 512MB, 1.5GB or 4 GiB")
    return value


Size = Annotated[ByteSize, BeforeValidator(_whole_size)]
AnyAddress = Annotated[Address, PlainValidator(lambda value: parse_address(str(value)))]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ScorerSettings(Section):
    threads: Annotated[int, Field(ge=1, le=512)] | None = None
    gpu_layers: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    cache_size: Size = ByteSize(2 * 2**30)
    fast: bool = False
    batch_size: int = Field(512, ge=8, le=16384, multiple_of=8)
    initial_context: Count = 4096
    max_context: Count | None = None
    repack: bool = True
    idle_timeout: Positive | None = None
    stall_timeout: Positive = 600
    max_loaded: PositiveInt = 1
    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    rope_freq_base: Positive | None = None
    rope_freq_scale: Positive | None = None
    yarn_orig_ctx: Count | None = None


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


class Limits(Section):
    body_size: Size = Field(ByteSize(100 * 2**20), gt=0)
    json_depth: int = Field(128, ge=4, le=250)
    prompts: PositiveInt = 16384
    samples: PositiveInt = 128
    logprobs: NonNegativeInt = 256
    reply_entries: PositiveInt = 20_000_000
    queued_tokens: PositiveInt = 16_000_000


class Settings(Section):
    upstream: AnyAddress | None = None
    listen: AnyAddress = parse_address("127.0.0.1:8081")
    model: UserPath | None = None
    upstream_api_key: SecretStr | None = None
    upstream_api_key_file: UserPath | None = None
    api_key: SecretStr | None = None
    api_key_file: UserPath | None = None
    add_bos: bool | None = None
    verify_model: bool = True
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    scorer: ScorerSettings = ScorerSettings()
    fim: FimSettings = FimSettings()
    limits: Limits = Limits()

    @field_validator("listen")
    @classmethod
    def _plain_address(cls, address: Address) -> Address:
        if address.url.scheme != "http" or address.url.path != "/":
            raise ValueError("expected :PORT, HOST:PORT or the path of a unix socket")
        return address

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
        if self.upstream == self.listen:
            raise ValueError("upstream and listen are the same address")
        return self

    def key_for_upstream(self) -> str | None:
        return _key(self.upstream_api_key, self.upstream_api_key_file)

    def key_for_clients(self) -> str | None:
        return _key(self.api_key, self.api_key_file)


def _key(value: SecretStr | None, file: Path | None) -> str | None:
    return value.get_secret_value().strip() if value else _read_key(file) if file else None


def _read_key(path: Path) -> str:
    """The first key in a file of the kind that llama-server's --api-key-file reads."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 'not text')}") from None
    for line in lines:
        if line and not line.startswith("#"):
            return line
    raise ValueError(f"{path} holds no key")
