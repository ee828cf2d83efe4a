"""The `scoreproxy-check` command."""

import argparse
import asyncio
import logging
import os
from pathlib import Path

from proxy.check import run
from proxy.check.findings import Finding, as_json, has_failed
from proxy.config.arguments import scorer_settings
from proxy.config.settings import Settings
from proxy.config.sources import CONFIG_VARIABLE, ConfigError, load_settings
from scorer.commands import flags, outputs, runner
from scorer.commands.messages import say
from scorer.errors import ScorerError
from scorer.opening.names import is_address

_DESCRIPTION = """Checks scoring on this machine: the devices in use, a GPU against the CPU,
repeatability, agreement with a llama-server, and speed. Exits with 0 if no check fails, 1 if one
does, and 2 if none could run."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scoreproxy-check", description=_DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="a GGUF, or a llama-server's URL")
    parser.add_argument("--server", metavar="URL", help="a llama-server that runs the same GGUF")
    parser.add_argument("--name", help="the model to check, if llama-server is a router")
    flags.share(parser.add_argument, "--settings", "--config", "--json", "--overwrite", "--version")
    parser.set_defaults(config=os.environ.get(CONFIG_VARIABLE))
    options = parser.parse_args()
    if options.server and (is_address(options.model) or not is_address(options.server)):
        parser.error("--server takes a URL such as http://127.0.0.1:8080, and MODEL is then a GGUF")
    return options


async def _check(target: run.Target, settings: Settings, findings: list[Finding]) -> None:
    async for finding in run.findings(target, settings):
        findings.append(finding)
        print(finding, flush=True)


def main() -> None:
    runner.run("scoreproxy-check", _run)


def _run() -> int:
    options, findings = _arguments(), list[Finding]()
    config = Path(options.config) if options.config else None
    if options.json:
        outputs.check([options.json], [Path(options.model), *filter(None, [config])])
        if not options.overwrite:
            outputs.require_free(options.json)
    logging.getLogger("scorer").setLevel(logging.CRITICAL)  # the findings say the same
    try:
        settings = load_settings(config, os.environ, scorer_settings(options.settings))
        key = settings.key_for_upstream()
        file, url = (
            (None, options.model) if is_address(options.model) else (options.model, options.server)
        )
        asyncio.run(_check(run.Target(file, url, key, options.name), settings, findings))
    except (ConfigError, ScorerError) as error:
        summary = f"the check stopped with {type(error).__name__}"
        findings.append(Finding("error", "fail", summary, "see the message in the terminal."))
        say(f"scoreproxy-check: {error}")
    if options.json:
        outputs.write_report(options.json, as_json(findings), options.overwrite)
    return runner.Status.REFUSED if findings[0].check == "error" else has_failed(findings)


if __name__ == "__main__":
    main()
