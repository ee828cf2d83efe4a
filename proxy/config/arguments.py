"""The flags of the `scoreproxy` command."""

import argparse
import difflib
import re
from pathlib import Path

from proxy.config.settings import Settings
from proxy.config.sources import ConfigError, Value, setting_names, variable_of
from scorer.addresses import looks_like_address
from scorer.commands import flags
from scorer.commands.settings import pairs
from scorer.errors import InputError, did_you_mean

# Each flag, with the setting that it sets.
_SETTINGS = {name: name for name in ("upstream", "listen", "model")}
_SETTINGS |= {name: f"scorer.{name}" for name in ("engine", "threads", "fast")}
# llama-server's flags that are settings here, under another name.
_RENAMED = {
    **dict.fromkeys(("ngl", "n-gpu-layers"), "gpu-layers"),
    **dict.fromkeys(("c", "ctx-size"), "max-context"),
    "ctk": "cache-type-k",
    "ctv": "cache-type-v",
}
_EPILOG = """\
examples:
  scoreproxy --upstream :8080                beside a running llama-server
  scoreproxy -- llama-server -m model.gguf   start llama-server too
  scoreproxy model.gguf --port 9000          only score, with no llama-server

the other commands, which need no server:
  scoreproxy-eval --model scoreproxy --model_args pretrained=model.gguf --tasks hellaswag
  scoreproxy-compare f16.gguf q4_k_m.gguf --text book.txt
  scoreproxy-score model.gguf rows.jsonl --output scored.jsonl

Flags override SCOREPROXY_* variables, which override the config file.
Those two hold many more settings: config.yaml lists them all."""
_SERVER_FLAGS = "llama-server's own flags go after its name: scoreproxy -- llama-server -m FILE …"


def parse_arguments(words: list[str]) -> tuple[dict[str, Value], str | None, list[str]]:
    """The settings that the flags give, the config file, and llama-server's command."""
    split = words.index("--") if "--" in words else len(words)
    own, command, parser = words[:split], words[split + 1 :], _parser()
    _refuse_mistakes(own, [*parser._option_string_actions])
    options = vars(parser.parse_args(own))
    settings = {name: Value(options[f], f"--{f}") for f, name in _SETTINGS.items() if options[f]}
    settings = scorer_settings(options["settings"]) | settings
    if options["file"]:
        if looks_like_address(options["file"]):
            raise ConfigError(f"name llama-server's address with --upstream {options['file']}")
        if "model" in settings:
            raise ConfigError(f"two models are named: {options['file']} and {options['model']}")
        settings["model"] = Value(options["file"], "the command line")
    if options["host"] or options["port"]:
        if "listen" in settings:
            raise ConfigError("give either --listen, or --host and --port")
        default = Settings().listen.url
        host, port = str(options["host"] or default.host), options["port"] or default.port
        host = f"[{host.strip('[]')}]" if ":" in host else host
        settings["listen"] = Value(f"{host}:{port}", "--host and --port")
    if command and "upstream" in settings:
        raise ConfigError("give either --upstream or a llama-server command, not both")
    return settings, options["config"], command


def scorer_settings(text: str | None) -> dict[str, Value]:
    """Those of the flag `--settings`, by their names in the config file."""
    known = {n.removeprefix("scorer."): n for n in setting_names() if n.startswith("scorer.")}
    known["add_bos"] = "add_bos"
    try:
        return {known[name]: Value(value, "--settings") for name, value in pairs(text)}
    except InputError as error:
        raise ConfigError(str(error)) from None
    except KeyError as error:
        name = error.args[0]
        raise ConfigError(f"unknown setting {name}{did_you_mean(name, known)}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scoreproxy",
        usage="%(prog)s [GGUF] [options] [-- llama-server ARGS]",
        description="A transparent proxy that gives llama-server prompt log-probabilities.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("file", metavar="GGUF", nargs="?", help="the same as --model")
    add("--upstream", metavar="ADDRESS", help="llama-server: :8080, HOST:PORT, a URL or a socket")
    add("-m", "--model", metavar="GGUF", help="default: the file that llama-server names")
    add("--listen", metavar="ADDRESS", help="where clients connect (default: 127.0.0.1:8081)")
    add("--host", help="with --port, another way to write --listen")
    add("--port")
    add("--engine", help="local, server (score on llama-server itself), or auto (the default)")
    add("-t", "--threads", metavar="N", help="for scoring (default: the physical cores)")
    add("--fast", action="store_const", const="true", help="give up repeatable scores for speed")
    flags.share(add, "--settings", "--config", "--version")
    return parser


def _refuse_mistakes(words: list[str], known: list[str]) -> None:
    """Runs before argparse, which suggests nothing and reads llama-server's `-ts 3,1` as `-t s`."""
    first = words[0] if words else ""
    if first in ("eval", "compare", "score"):
        raise ConfigError(f"that is a command of its own: scoreproxy-{first}")
    if Path(first).name == "llama-server":
        raise ConfigError(f"put -- before llama-server's command: scoreproxy -- {first} …")
    for word in words:
        flag = word.partition("=")[0]
        is_flag = re.match(r"-+[a-zA-Z]", flag) and not re.fullmatch(r"-t\d+", flag)
        if is_flag and not any(name.startswith(flag) for name in known):
            raise ConfigError(f"unknown flag {flag}; {_advice(flag, known)}")


def _advice(flag: str, known: list[str]) -> str:
    name = flag.lstrip("-")
    key = _RENAMED.get(name, name).replace("-", "_")
    for setting in setting_names():
        if setting not in _SETTINGS.values() and setting.split(".")[-1] == key:
            return f"set {variable_of(setting)}, or {setting} in a config file. {_SERVER_FLAGS}"
    long = [other.lstrip("-") for other in known if other.startswith("--")]
    close = difflib.get_close_matches(name, long, n=1, cutoff=0.7)
    return f"did you mean --{close[0]}?" if close else f"see --help. {_SERVER_FLAGS}"
