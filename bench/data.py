"""What moments cost, what scoreproxy-score costs beside one `score` call, and its memory."""

import json
import random
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import psutil

from bench.common import arguments, print_table, sampling, timed, with_spread
from scorer import Scorer
from support.containers import CONTAINERS
from support.texts import STORY

STREAMED = ("rows.jsonl.gz", "indented.json", "rows.csv", "rows.tsv", "rows.parquet", "data.arrow")
ONE_CALL = """
import json, sys
from scorer import Scorer
rows = [json.loads(line) for line in open(sys.argv[2])]
with Scorer(sys.argv[1]) as scorer:
    scorer.score([(row["context"], row["continuation"]) for row in rows])
"""


def text(seed, words):
    """Shuffled words, so that no cache holds any of them."""
    return " ".join(random.Random(seed).choices(STORY.split(), k=words))


def save_pairs(path, count):
    """Two continuations follow each context, and lie half a file apart."""
    with path.open("w") as file:
        for n in range(count):
            row = {"context": text(n % (count // 2), 24), "continuation": f" {text(-n - 1, 8)}"}
            print(json.dumps(row), file=file)
    return path


def save_padded(path, count):
    """Short pairs beside a long column, so that a row which is held shows, and scoring is quick."""
    pair = {"context": "The sky is", "continuation": " blue"}
    rows = [pair | {"source": f"{n} {STORY[:2000]}"} for n in range(count)]
    path.write_bytes(CONTAINERS[path.name](rows))
    return path


def command(model, source):
    suffix = source.suffix if source.suffix in (".csv", ".parquet") else ".jsonl"
    output = Path(tempfile.mkdtemp(dir=source.parent), f"out{suffix}")
    return [sys.executable, "-m", "scorer.dataset", model, source, "-o", output]


def run(words):
    subprocess.run(words, check=True, stderr=subprocess.DEVNULL)


def in_turns(rounds, first, second):
    """The seconds of each, and their ratios. Who starts alternates, so drift falls on both."""
    seconds = {first: [], second: []}
    for number in range(rounds):
        for contestant in (first, second)[:: -1 if number % 2 else 1]:
            seconds[contestant].append(timed(contestant)[0])
    ratios = [b / a for a, b in zip(*seconds.values(), strict=True)]
    columns = zip(("Plain, s", "With it, s", "Ratio"), (*seconds.values(), ratios), strict=True)
    return {name: with_spread(values) for name, values in columns}


def moments(model, rounds):
    draw = random.Random(0).random
    with Scorer(model) as scorer:

        def score(**options):
            scorer.score([(f"{draw()}:", f" {text(draw(), 100)}") for _ in range(8)], **options)

        score()
        return in_turns(rounds, score, lambda: score(moments=True))


def peak_megabytes(words):
    """Resident memory, since the share of common pages depends on what else runs."""
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        main = psutil.Process(process.pid)

        def measure():
            try:
                own, *children = (p.memory_info().rss // 10**6 for p in [main, *main.children()])
                return own, own + sum(children)
            except psutil.NoSuchProcess:
                return 0, 0

        with sampling(measure, 0.1) as samples:
            assert process.wait() == 0
    return dict(
        zip(
            ("Command, MB", "With the model, MB"), map(max, zip(*samples, strict=True)), strict=True
        )
    )


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument(
        "--memory",
        type=int,
        metavar="ROWS",
        help="only the peak memory, for this many rows and ten times as many, in each container",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "pairs.jsonl")
        if options.memory:
            peaks = {}
            for name, count in product(STREAMED, (options.memory, 10 * options.memory)):
                path = save_padded(Path(folder, name), count)
                peaks[f"{name}, {count:,}"] = peak_megabytes(command(options.model, path))
            return print_table("Rows", peaks)
        save_pairs(source, options.pairs)
        rows = {"`moments=True`": moments(options.model, options.rounds + 2)}
        rows["The command, beside a script with one `score` call"] = in_turns(
            options.rounds,
            lambda: run([sys.executable, "-c", ONE_CALL, options.model, source]),
            lambda: run(command(options.model, source)),
        )
        return print_table("", rows)


if __name__ == "__main__":
    main()
