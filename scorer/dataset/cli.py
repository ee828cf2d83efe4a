"""The command line. The rest is imported late, since the extra `data` may not be installed."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scorer.commands import flags, runner
from scorer.reader.fields import NAMES

_PROGRAM = "scoreproxy-score"


def main() -> None:
    runner.run(_PROGRAM, _run)


def _run() -> int:
    given = parse()
    runner.require("ray", *["ray"] * bool(given.ray))
    runner.require("data", "pyarrow", "python_calamine", "xopen")
    from scorer.dataset import command

    return command.run(given)


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        usage="%(prog)s MODEL INPUT... --output FILE [options]",
        description="Adds logprob, n_tokens and perplexity to each row of a data set. A row holds "
        "text; context and continuation; prompt and completion; messages; or prompt, chosen and "
        "rejected.",
        epilog="The same command resumes a run that was interrupted. The exit status is 1 if a row "
        "has an error, and 2 if the run could not be done.",
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a GGUF, org/repo:QUANT, an Ollama name or a llama-server's URL",
    )
    kinds = "JSON Lines, JSON, CSV, Excel, Parquet, Arrow or plain text files, or folders of them"
    add("inputs", metavar="INPUT", nargs="+", type=Path, help=kinds)
    flags.share(add, "--settings", "--version")

    add = parser.add_argument_group("input").add_argument
    for role in NAMES:
        text = f'the column to use as "{role}"' + "; repeatable" * (
            role in ("text", "continuation")
        )
        add(f"--{role}-field", metavar="NAME", action="append", help=text)
    flags.share(add, "--separator", "--no-header", "--tsv-quotes", "--plain")
    marks = "marks your own words or regions in a text, such as '|', and is not scored"
    add("--word-delimiter", metavar="TEXT", type=flags.with_escapes, help=marks)
    count: dict[str, Any] = {"metavar": "N", "type": flags.at_least(1)}
    add("--window", **count, help="tokens of a text that are fed at once (default: all that fit)")
    add("--stride", **count, help="tokens that each later window scores (default: the window)")
    cut = "cut a context from the left: to what fits, or so that a pair has N tokens"
    add("--truncate", **count, nargs="?", const=True, default=False, help=cut)
    plain = "score a prompt and its answers as plain text that ends in EOS, and not as a chat"
    add("--no-template", action="store_true", help=plain)
    flags.share(add, "--chat-template-args")

    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="FILE", type=Path, required=True, help=".jsonl, .csv or .parquet")
    add("--prefix", default="", metavar="TEXT", help="starts the name of each new column")
    add("--tokens", action="store_true", help="add each token's score, entropy and variance")
    add("--words", action="store_true", help="add the score of each word of a text")
    add("--bow-correction", action="store_true", help="--words, corrected for where words end")
    add("--per", choices=("word", "token"), help="write a row for each, with its surprisal")
    add(
        "--trl", action="store_true", help="add the reference log-probabilities of TRL's DPOTrainer"
    )
    add("--allow-quantised", action="store_true", help="let --trl take a quantised model")
    flags.share(add, "--overwrite")

    group = parser.add_argument_group("classification")
    add, prompt = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--labels", metavar="LABEL", nargs="+", help="classify each row as one of these")
    example = "such as 'Ticket: {{ body }} Team:'"
    prompt("--prompt", metavar="JINJA", type=_prompt, help=f"what the labels follow, {example}")
    prompt("--prompt-file", metavar="FILE", type=Path, help="the same, from a file")
    add("--user-turn", action="store_true", help="send the prompt as a user's message")
    add("--truth-field", metavar="NAME", help="the true labels, for accuracy and confusion matrix")

    add = parser.add_argument_group("Ray").add_argument
    add("--ray", metavar="ADDRESS", help="score on this Ray cluster: auto, or its head's HOST:PORT")
    add("--actors", **count, help="copies of the model (default: one for each GPU, or else node)")
    add("--gpus-per-actor", metavar="N", type=float, help="default: 1 if the cluster has GPUs")

    given = parser.parse_intermixed_args(words)
    if not given.ray and (given.actors or given.gpus_per_actor is not None):
        parser.error("--actors and --gpus-per-actor need --ray")
    return given


def _prompt(text: str) -> str:
    if re.search(r"\\n", re.sub(r"\{\{.*?\}\}", "", text)):
        reason = '\\n would be scored as two characters; write {{ "\\n" }}, or use --prompt-file'
        raise argparse.ArgumentTypeError(reason)
    return text + "\n" * text.endswith("\n")  # Jinja drops one
