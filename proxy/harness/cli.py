"""`scoreproxy-eval`: lm-eval's own command line, with our backend registered."""

import importlib
import importlib.util
import sys


def register() -> None:
    from lm_eval.api.registry import model_registry, register_model

    from proxy.harness.backend import ScoreproxyLM

    # lm-eval lists its own backends only while the registry is empty.
    importlib.import_module("lm_eval.models")
    if "scoreproxy" not in model_registry:  # later versions find it by its entry point
        register_model("scoreproxy")(ScoreproxyLM)


def main() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        sys.exit("scoreproxy-eval needs lm-eval: install scoreproxy with its extra [eval]")
    from lm_eval.__main__ import cli_evaluate

    register()
    cli_evaluate()
