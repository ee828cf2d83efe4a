"""Messages and progress bars, on standard error."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm


def printable(text: str) -> str:
    """Spells out control characters, so that a file's content cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def progress_bar(label: str, unit: str, total: int, resumed: int = 0) -> Any:
    if resumed:
        say(f"Resuming after {resumed:,} of {total:,} {unit}s.")
    # Results come in bursts, so the time left is estimated from the mean rate, not the latest.
    options = {"initial": resumed, "unit": unit, "smoothing": 0, "disable": not total}
    return tqdm(desc=printable(label), total=total, **options)
