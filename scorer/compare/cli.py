"""The command line. The rest is imported late, since the extra `compare` may not be installed."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scorer.commands import flags, runner

_PROGRAM = "scoreproxy-compare"
_TRUTH = ("true", "false")


def main() -> None:
    runner.run(_PROGRAM, _run)


def _run() -> int:
    options = parse()
    runner.require("compare", "matplotlib", "pyarrow", "python_calamine", "rich", "scipy", "xopen")
    runner.require("eval", *["lm_eval"] * bool(options.tasks))
    from scorer.compare import command

    return command.run(options)


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        usage="%(prog)s MODEL... [--tasks NAME...] [--text PATH...] [options]",
        description="Puts models of any families in one table, and marks the differences that are "
        "real. On texts and chats, it measures how far each is from the first, the reference.",
        epilog="A GGUF is a path, org/repo:QUANT or an Ollama name. Its settings follow it, as in "
        "q8_0.gguf:cache_type=q4_0 or f16.gguf:lora=tuned.gguf,gpu_layers=20. With no inputs, the "
        "reference writes the text.",
    )
    add = parser.add_argument
    kinds = (
        "a GGUF or a folder of them, a Transformers folder, a llama-server's or a router's URL, a "
        "folder of lm-eval's results, or as the first a file from --save-reference"
    )
    add("models", metavar="MODEL", nargs="+", help=kinds)
    flags.share(add, "--settings", "--version")

    add = parser.add_argument_group("inputs").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--text", metavar="PATH", type=Path, **many, help="text, or rows with a field of text")
    add("--chats", metavar="PATH", type=Path, **many, help="chats, or rows of prompts and answers")
    add("--text-field", metavar="NAME", help='the field of each row to score (default: "text")')
    flags.share(add, "--separator", "--no-header", "--tsv-quotes", "--plain")
    add("--skip-bad-rows", action="store_true", help="count bad rows and go on without them")
    first = "only the first N windows of each text, and the first N chats of each set"
    add("--chunks", metavar="N", type=flags.at_least(1), help=first)
    window = "tokens in a window (default: 512 for text, and the model's limit for chats)"
    add("--context", metavar="N", type=flags.at_least(2), help=window)
    flags.share(add, "--chat-template-args")
    add("--tasks", metavar="NAME", **many, help="lm-eval's log-likelihood tasks")
    add("--include_path", "--include-path", metavar="FOLDER", type=Path, help="your own tasks")
    add("--limit", metavar="N", type=_limit, help="questions per task; a fraction if under 1")
    shots = "examples before each question (default: the task's own)"
    add("--num_fewshot", "--num-fewshot", metavar="N", type=flags.at_least(0), help=shots)
    chat = "ask each model in its own chat template, with thinking off"
    add("--apply_chat_template", "--apply-chat-template", action="store_true", help=chat)
    turns: dict[str, Any] = {"nargs": "?", "const": "true", "type": str.lower, "choices": _TRUTH}
    chat = "each example is a turn of that chat (default: true, as in lm-eval)"
    add("--fewshot_as_multiturn", "--fewshot-as-multiturn", **turns, help=chat)

    add = parser.add_argument_group("outputs").add_argument
    flags.share(add, "--json", "--overwrite")
    add("--report", metavar="FILE.html", type=Path, help="write a page with charts")
    add("--markdown", metavar="FILE", type=Path, help="write a table for a model card")
    add("--csv", metavar="FILE", type=Path, help="write the table for a spreadsheet")
    keep = "keep each model's answers, so that a later run scores only what is new"
    add("--results", metavar="FOLDER", type=Path, help=keep)
    add("--save-reference", metavar="FILE", type=Path, help="save the inputs and their scores")

    options = parser.parse_intermixed_args(words)
    options.tasks = [name.strip() for word in options.tasks for name in word.split(",") if name]
    _check(parser, options)
    return options


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for path in (*options.text, *options.chats):
        if re.search(r"\.gguf($|:)|^https?:", str(path)):
            parser.error(f"{path} is among the inputs; name the models before --text and --chats")
    if options.apply_chat_template and (options.save_reference or not options.tasks):
        parser.error(
            "--apply_chat_template needs --tasks, and --results in place of --save-reference"
        )
    if options.fewshot_as_multiturn == "true" and not options.apply_chat_template:
        parser.error("--fewshot_as_multiturn needs --apply_chat_template")
    if not options.tasks and (options.include_path or options.limit or options.num_fewshot):
        parser.error("--include_path, --limit and --num_fewshot apply only to --tasks")
    if (options.text_field or options.plain) and not options.text:
        parser.error("--text-field and --plain apply only to --text")
    if options.text_field and options.plain:
        parser.error("give either --text-field or --plain")
    if options.chat_template_args and not (options.chats or options.apply_chat_template):
        parser.error("--chat-template-args applies only to --chats and --apply_chat_template")
    if (
        options.tasks
        and not (options.text or options.chats)
        and (options.context or options.chunks)
    ):
        parser.error("--context and --chunks do not apply to --tasks")


def _limit(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise argparse.ArgumentTypeError("expected a number above 0")
    return float(text)
