"""The `scoreproxy` command."""

import argparse
import asyncio
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path

from proxy.config.settings import Settings
from proxy.config.sources import CONFIG_VARIABLE, ConfigError, Value, load_settings
from proxy.server import systemd
from proxy.server.lifecycle import serve
from proxy.upstream.launcher import Launcher

_FLAGS = {"upstream": "upstream", "listen": "listen", "model": "model", "fast": "scorer.fast"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scoreproxy",
        usage="%(prog)s [options] [-- llama-server ARGS]",
        description="A transparent proxy that gives llama-server prompt log-probabilities.",
        epilog="Flags override SCOREPROXY_* variables, which override the config file.",
    )
    add = parser.add_argument
    add("--upstream", metavar="ADDRESS", help="llama-server: :8080, HOST:PORT, a URL or a socket")
    add("--listen", metavar="ADDRESS", help="where clients connect (default: 127.0.0.1:8081)")
    add("--model", metavar="GGUF", help="default: the file that llama-server names")
    add("--config", metavar="YAML", help="a file of settings")
    add("--fast", action="store_const", const="true", help="give up repeatable scores for speed")
    add("--version", action="version", version=f"%(prog)s {version('scoreproxy')}")
    return parser


def configure(arguments: list[str]) -> tuple[Settings, Launcher | None]:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = vars(_parser().parse_args(arguments[:split])), arguments[split + 1 :]
    flags = {name: Value(options[f], f"--{f}") for f, name in _FLAGS.items() if options[f]}
    if command and "upstream" in flags:
        raise ConfigError("give either --upstream or a llama-server command, not both")
    launcher = Launcher(command) if command else None
    file = options["config"] or os.environ.get(CONFIG_VARIABLE)
    flags |= launcher.settings() if launcher else {}
    settings = load_settings(Path(file) if file else None, os.environ, flags)
    if not (settings.upstream or settings.model):
        raise ConfigError(
            "name a llama-server with --upstream :8080, start one with -- llama-server -m FILE, "
            "or score a GGUF alone with --model FILE"
        )
    if settings.model and not settings.model.is_file():
        raise ConfigError(f"the GGUF {settings.model} does not exist; see --model")
    return settings, launcher


def _hide_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes a malformed request in its traceback, and that can be a key."""
    record.exc_info = None
    return True


def main() -> None:
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s scoreproxy %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(systemd.JournalFormatter() if systemd.logs_to_journal() else plain)
    logging.getLogger().addHandler(handler)
    logging.getLogger("aiohttp.server").addFilter(_hide_request_bytes)
    try:
        settings, launcher = configure(sys.argv[1:])
        for package in ("proxy", "scorer"):
            logging.getLogger(package).setLevel(settings.log_level.upper())
        sys.exit(asyncio.run(serve(settings, launcher)))
    except ConfigError as error:
        print(f"scoreproxy: {error}", file=sys.stderr)
        sys.exit(2)
