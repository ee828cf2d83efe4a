"""What a check found, for the terminal and for a bug report."""

import json
import platform
import textwrap
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Literal, NamedTuple

from scorer.commands.outputs import CHECKSUM

FORMAT_VERSION = 1
_INDENT = " " * 6


class Finding(NamedTuple):
    """Only `private` may hold a path, an address or an error's text. It stays out of the JSON."""

    check: str
    result: Literal["pass", "warn", "fail", "skip"]
    summary: str
    cure: str = ""
    figures: Mapping[str, object] = {}
    private: str = ""

    def __str__(self) -> str:
        cure = f"Cure: {self.cure}" if self.cure else ""
        first = f"{self.result.upper():6}{self.check}: {self.summary}"
        lines = (first, *(_INDENT + text for text in (self.private, cure) if text))
        return "\n".join(
            textwrap.fill(line, 100, subsequent_indent=_INDENT, break_long_words=False)
            for line in lines
        )


def has_failed(findings: Sequence[Finding]) -> bool:
    return any(finding.result == "fail" for finding in findings)


def as_json(findings: Sequence[Finding]) -> str:
    report = {
        "version": FORMAT_VERSION,
        "checksum": CHECKSUM,
        "passed": not has_failed(findings),
        "scoreproxy": version("scoreproxy"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "findings": [
            {name: value for name, value in finding._asdict().items() if name != "private"}
            for finding in findings
        ],
    }
    return json.dumps(report, indent=2) + "\n"
