"""`scoreproxy-eval`: lm-eval's own command line, with our backend registered."""

import argparse
import importlib
import logging
import os
import sys
from typing import Any

from proxy.harness.hf_arguments import DEFAULT_DEVICE
from scorer import InputError
from scorer.commands import flags, runner


def _evaluate(**options: Any) -> Any:
    """Wraps `simple_evaluate`, for the things that lm-eval gives a backend no hook for."""
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.utils import sanitize_model_name

    from proxy.harness import llama_server
    from scorer.server.client import KEY_VARIABLES

    def load_and_check(names: Any) -> Any:
        loaded = load(names)
        if any(task.OUTPUT_TYPE == "generate_until" for task in loaded["tasks"].values()):
            llama_server.find()
        return loaded

    # A missing llama-server is reported as the tasks load, and not after hours of scoring.
    if options["model"] == "scoreproxy" and options["model_args"].get("pretrained"):
        load, options["task_manager"].load = options["task_manager"].load, load_and_check
    if options["model"] == "scoreproxy":
        # lm-eval would log the key, and save it with the arguments and in each task's metadata.
        if (key := options["model_args"].pop("api_key", None)) is not None:
            os.environ[KEY_VARIABLES[0]] = str(key)
            options["task_manager"].metadata.pop("api_key")
        options["device"] = _chosen_device(options["device"], options["model_args"])
    results = simple_evaluate(**options)
    # lm-eval names the results after the arguments, even if the proxy served another model.
    if name := results and results["config"].get("scored_name"):
        tracker = options["evaluation_tracker"].general_config_tracker
        tracker.model_name, tracker.model_name_sanitized = name, sanitize_model_name(name)
    return results


def _chosen_device(device: str | None, arguments: dict[str, Any]) -> str | None:
    """Tells `--device cuda:0` from lm-eval's default, which the backend alone cannot do."""
    if device == DEFAULT_DEVICE:
        is_named = any(word.partition("=")[0] == "--device" for word in sys.argv)
        device = "cuda" if is_named else None
    if device and "device" in arguments:
        raise InputError("name the device in --device or in --model_args, not in both")
    return device


def main() -> None:
    runner.run("scoreproxy-eval", _run)


def _run() -> int:
    parser = argparse.ArgumentParser("scoreproxy-eval", add_help=False, allow_abbrev=False)
    flags.share(parser.add_argument, "--version")
    parser.parse_known_args()
    runner.require("eval", "lm_eval")
    import lm_eval
    from lm_eval.__main__ import cli_evaluate

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("scoreproxy %(levelname)s %(message)s"))
    logging.getLogger("proxy").addHandler(handler)
    importlib.import_module("proxy.harness.backend")  # registers it
    lm_eval.simple_evaluate = _evaluate
    cli_evaluate()
    return runner.Status.DONE
