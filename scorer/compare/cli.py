"""The command line. The rest is imported late, since the extra `compare` may not be installed."""

import argparse
import importlib.util
import io
import json
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from scorer.errors import ScorerError

_PROGRAM = "scoreproxy-compare"
_EXTRA = ("gguf", "matplotlib", "rich", "scipy")


def main() -> None:
    options = parse()
    if missing := ", ".join(name for name in _EXTRA if importlib.util.find_spec(name) is None):
        sys.exit(f"{_PROGRAM} needs {missing}: install scoreproxy with its extra [compare]")
    from scorer.compare import command, terminal

    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        sys.exit(command.run(options))
    except (ScorerError, OSError) as error:
        terminal.say(f"{_PROGRAM}: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        advice = "; the same command resumes it" if options.save_reference else ""
        terminal.say(f"{_PROGRAM}: interrupted{advice}")
        sys.exit(130)


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        usage="%(prog)s REFERENCE CANDIDATE... --text FILE... [options]",
        description="Measures how far each candidate model is from a reference.",
        epilog="Settings for one model follow its path, as in q8_0.gguf:cache_type=q4_0 or "
        "f16.gguf:lora=tuned.gguf,gpu_layers=20.",
    )
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="a GGUF, or a file from --save-reference")
    add("candidates", metavar="CANDIDATE", nargs="*", help="GGUFs with the same vocabulary")
    add("--settings", metavar="K=V,…", help="the scorer's settings for every model")
    add("--version", action="version", version=f"%(prog)s {version('scoreproxy')}")

    add = parser.add_argument_group("inputs").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--text", metavar="PATH", type=Path, **many, help="text files, or folders of them")
    add("--chats", metavar="PATH", type=Path, **many, help="OpenAI or ShareGPT chats, as JSON(L)")
    window = "tokens in a window (default: 512 for text, and the model's limit for chats)"
    add("--context", metavar="N", type=_context, help=window)
    add("--chat-template-args", metavar="JSON", type=_object, help="variables for the template")
    add("--tasks", metavar="NAME", **many, help="lm-eval's multiple-choice tasks")
    add("--include_path", "--include-path", metavar="FOLDER", type=Path, help="your own tasks")
    add("--limit", metavar="N", type=_limit, help="questions per task; a fraction if under 1")

    add = parser.add_argument_group("outputs").add_argument
    add("--json", metavar="FILE", type=Path, help="write all results")
    add("--report", metavar="FILE.html", type=Path, help="write a page with charts")
    add("--save-reference", metavar="FILE", type=Path, help="save the inputs and their scores")

    options = parser.parse_intermixed_args(words)
    options.tasks = [name.strip() for word in options.tasks for name in word.split(",") if name]
    for path in (*options.text, *options.chats):
        if re.search(r"\.gguf($|:)", str(path)):
            parser.error(f"{path} is among the inputs; name the models before --text and --chats")
    if not (options.candidates or options.save_reference):
        parser.error("name at least one candidate after the reference, or use --save-reference")
    if not options.tasks and (options.include_path or options.limit):
        parser.error("--include_path and --limit apply only to --tasks")
    if not options.chats and options.chat_template_args:
        parser.error("--chat-template-args applies only to --chats")
    if options.context and options.tasks and not (options.text or options.chats):
        parser.error("--context applies only to --text and --chats")
    return options


def _context(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError("expected a whole number of at least 2")
    return int(text)


def _limit(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise argparse.ArgumentTypeError("expected a number above 0")
    return float(text)


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('expected a JSON object: {"enable_thinking": false}')
