"""The command line."""

import argparse
import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

PROGRAM = "scoreproxy-compare"


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        usage="%(prog)s REFERENCE CANDIDATE... --text FILE... [options]",
        description="Measures how far each candidate model is from a reference.",
        epilog="A model may carry the scorer's settings, as in q8_0.gguf:cache_type=q4_0 or "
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
    add("--chats", metavar="PATH", type=Path, **many, help="JSON or JSON Lines: OpenAI, ShareGPT")
    add(
        "--context",
        metavar="N",
        type=_context,
        help="tokens in a window (default: 512 for text, and the model's limit for chats)",
    )
    add("--chat-template-args", metavar="JSON", type=_object, help="variables for the template")
    add("--tasks", metavar="NAME", **many, help="lm-eval's multiple-choice tasks")
    add("--include_path", "--include-path", metavar="FOLDER", type=Path, help="more tasks")
    add("--limit", metavar="N", type=_limit, help="questions for each task; under 1, a share")

    add = parser.add_argument_group("outputs").add_argument
    add("--json", metavar="FILE", type=Path, help="all results")
    add("--report", metavar="FILE.html", type=Path, help="a page with charts")
    add("--save-reference", metavar="FILE", type=Path, help="stands in for REFERENCE and inputs")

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
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('expected a JSON object: {"enable_thinking": false}')
    return value
