"""The `scoreproxy` command."""

import asyncio
import logging
import os
import sys
from pathlib import Path

from proxy.application.lifecycle import serve
from proxy.config.arguments import parse_arguments
from proxy.config.settings import Settings
from proxy.config.sources import CONFIG_VARIABLE, ConfigError, load_settings
from proxy.upstream.launcher import Launcher
from scorer.commands import runner


def configure(words: list[str]) -> tuple[Settings, Launcher | None]:
    flags, config, command = parse_arguments(words)
    launcher = Launcher(command) if command else None
    file = config or os.environ.get(CONFIG_VARIABLE)
    flags |= launcher.settings() if launcher else {}
    settings = load_settings(Path(file) if file else None, os.environ, flags)
    if not (settings.upstream or settings.model):
        raise ConfigError(
            "name a llama-server with --upstream :8080, start one with -- llama-server -m FILE, "
            "or score a GGUF alone with --model FILE; --help has examples"
        )
    if settings.model:
        _require_file(settings.model)
    return settings, launcher


def _require_file(model: Path) -> None:
    if model.is_dir():
        if inside := min(model.glob("*.gguf"), default=None):
            raise ConfigError(f"{model} is a folder; name a GGUF in it, such as {inside}")
        raise ConfigError(
            f"{model} is a folder with no GGUF in it; name a GGUF file. llama.cpp's "
            "convert_hf_to_gguf.py makes one of a Transformers model"
        )
    if not model.is_file():
        raise ConfigError(f"the GGUF {model} does not exist; see --help")


def _hide_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes a malformed request in its traceback, and that can be a key."""
    record.exc_info = None
    return True


class _JournalFormatter(logging.Formatter):
    """Omits the time, which journald adds, and starts with the syslog priority that it reads."""

    def format(self, record: logging.LogRecord) -> str:
        priority = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}.get(record.levelno, 3)
        return f"<{priority}>{super().format(record)}"


def main() -> None:
    # Only a mistake in the settings gives status 2, on which systemd does not restart us.
    runner.run("scoreproxy", _run, (ConfigError,))


def _run() -> int:
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s scoreproxy %(levelname)s %(message)s", "%H:%M:%S")
    stderr = os.fstat(2)
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    handler.setFormatter(_JournalFormatter() if is_journal else plain)
    logging.getLogger().addHandler(handler)
    logging.getLogger("aiohttp.server").addFilter(_hide_request_bytes)
    settings, launcher = configure(sys.argv[1:])
    for package in ("proxy", "scorer"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
    return asyncio.run(serve(settings, launcher))
