"""What ten times the corpus costs scoreproxy-compare, in each container.

The models are tiny, so that the cost of everything but the model shows. Reading is also measured
alone, on files that are far too large to score here.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from bench.common import print_table
from bench.compare import python
from support import small_models
from support.containers import CONTAINERS
from support.texts import STORY

_NAMES = ["text.txt", "rows.jsonl", "rows.jsonl.gz", "rows.jsonl.zst", "indented.json", "rows.csv"]
_NAMES += ["rows.parquet", "data.arrow", "chats.jsonl"]
_READ = """
import sys
from pathlib import Path
from scorer.reader import examples, files, remarks
(file,) = files.find([Path(sys.argv[1])])
read = examples.chats if file.name.startswith("chats") else examples.documents
assert sum(1 for _ in read(remarks.Remarks(file, "rows")))
"""


def write(path, count):
    """Each row holds 150 of the story's words, in an order of its own."""
    choices, words = random.Random(0).choices, STORY.split()
    texts = [" ".join(choices(words, k=150)) for _ in range(count)]
    if path.name == "text.txt":
        path.write_text("\n".join(texts), encoding="utf-8")
    elif path.name == "chats.jsonl":
        rows = [{"prompt": text[:40], "completion": text[40:]} for text in texts]
        path.write_bytes(CONTAINERS["rows.jsonl"](rows))
    else:
        path.write_bytes(CONTAINERS[path.name]([{"text": text} for text in texts]))


def child_seconds():
    times = os.times()
    return times.children_user + times.children_system


def costs(path, count, words):
    """Start-up is taken from a run on a single row."""
    seconds, peaks = [], []
    for rows in (1, count, 10 * count):
        write(path, rows)
        before = child_seconds()
        peaks.append(python(*words)[1])
        seconds.append(child_seconds() - before)
    start, small, large = seconds
    return {
        "CPU s": f"{small:.1f} and {large:.1f}",
        "ratio": large / small,
        "without start-up": (large - start) / (small - start),
        "peak MB": f"{peaks[1]} and {peaks[2]}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_NAMES, help=f"of {', '.join(_NAMES)}")
    parser.add_argument("--scored", type=int, default=20, help="rows in the smaller corpus")
    parser.add_argument("--read", type=int, default=10_000, help="the same, for reading alone")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, whole, reading = small_models.write(Path(name)), {}, {}
        command = ["-m", "scorer.compare", folder / "base.gguf", folder / "near.gguf"]
        command += ["--settings", "threads=1", "--json", folder / "out.json"]
        for path in map(folder.joinpath, options.names):
            flag = "--chats" if path.name.startswith("chats") else "--text"
            whole[path.name] = costs(path, options.scored, [*command, flag, path])
            whole[path.name]["tokens"] = json.loads((folder / "out.json").read_text())["tokens"]
            reading[path.name] = costs(path, options.read, ["-c", _READ, path])
            del reading[path.name]["without start-up"]  # the smaller file takes too little time
    print_table("The whole command", whole)
    print_table("Reading alone", reading)


if __name__ == "__main__":
    main()
