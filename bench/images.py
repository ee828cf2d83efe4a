"""Times four choices for each of three questions about one image, on both engines.

Usage: python -m bench.images [MODEL PROJECTOR]. The default is SmolVLM-256M.
"""

import sys
import time

from scorer import Scorer
from scorer.system import usable_cores
from support import servers, vision

CHOICES = {
    "What colour is the shape?": ["red", "dark blue", "light green", "yellow"],
    "What shape is this?": ["a circle", "a square", "a triangle", "a star"],
    "What is behind the shape?": ["white paper", "the sea", "a wall", "a forest"],
}


def seconds(scorer, lead):
    image = {"type": "image", "image": vision.drawn("red", size=(512, 512))}
    pairs = [
        ([vision.user(image, lead + question)], f" It is {choice}.")
        for question, choices in CHOICES.items()
        for choice in choices
    ]
    started = time.perf_counter()
    scorer.score(pairs)
    return time.perf_counter() - started


def report(engine, scorer):
    print(f"| {engine} | {seconds(scorer, ''):.1f} | {seconds(scorer, 'Look. '):.1f} |", flush=True)


def main():
    model, projector = sys.argv[1:] or vision.smolvlm()[1:]
    print("| Engine | Seconds for a new image | For 12 more pairs |\n|---|--:|--:|")
    with Scorer(model, mmproj=projector) as scorer:
        report("local", scorer)
    with servers.llama_server(model, "--mmproj", projector, threads=usable_cores()) as server:
        with Scorer(server.url) as scorer:
            report("server, by forced tokens", scorer)


if __name__ == "__main__":
    main()
