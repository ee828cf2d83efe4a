"""`scoreproxy-eval`: lm-eval's own command line, with our backend registered."""

import importlib
import importlib.util
import logging
import sys
from typing import Any

from scorer import ScorerError


def register() -> None:
    importlib.import_module("proxy.harness.backend")


def _evaluate(**options: Any) -> Any:
    """`simple_evaluate`, with the two things that a backend is given no way to do."""
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.utils import sanitize_model_name

    if options["model"] == "scoreproxy" and options["model_args"].get("pretrained"):
        _require_llama_server_for_generation(options["task_manager"])
    results = simple_evaluate(**options)
    # lm-eval names the results after the arguments, whatever was served.
    if name := results and results["config"].get("scored_name"):
        tracker = options["evaluation_tracker"].general_config_tracker
        tracker.model_name, tracker.model_name_sanitized = name, sanitize_model_name(name)
    return results


def _require_llama_server_for_generation(task_manager: Any) -> None:
    """As soon as the tasks are known. The backend would learn of them after all the scoring."""
    from proxy.harness import llama_server

    load = task_manager.load

    def load_and_check(names: Any) -> Any:
        loaded = load(names)
        if any(task.OUTPUT_TYPE == "generate_until" for task in loaded["tasks"].values()):
            llama_server.find()
        return loaded

    task_manager.load = load_and_check


def main() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        sys.exit("scoreproxy-eval needs lm-eval: install scoreproxy with its extra [eval]")
    import lm_eval
    from lm_eval.__main__ import cli_evaluate

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("scoreproxy %(levelname)s %(message)s"))
    logging.getLogger("proxy").addHandler(handler)
    register()
    lm_eval.simple_evaluate = _evaluate
    try:
        cli_evaluate()
    except ScorerError as error:
        sys.exit(f"scoreproxy-eval: {error}")
