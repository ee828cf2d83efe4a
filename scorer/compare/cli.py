"""The entry point. It imports the rest late, since the extra `compare` may be missing."""

import importlib.util
import io
import signal
import sys

from scorer.compare import arguments
from scorer.errors import ScorerError

_EXTRA = ("gguf", "matplotlib", "rich", "scipy")


def main() -> None:
    options = arguments.parse()
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        needs = f"{arguments.PROGRAM} needs {', '.join(missing)}"
        sys.exit(f"{needs}: install scoreproxy with its extra [compare]")
    from scorer.compare import command, terminal

    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no scratch file is left
    try:
        sys.exit(command.run(options))
    except (ScorerError, OSError) as error:
        terminal.say(f"{arguments.PROGRAM}: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        advice = "; the same command resumes it" if options.save_reference else ""
        terminal.say(f"{arguments.PROGRAM}: interrupted{advice}")
        sys.exit(130)
