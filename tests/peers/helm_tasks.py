"""Small HELM tasks on questions.jsonl."""

import json
from pathlib import Path

from helm.benchmark.adaptation.common_adapter_specs import get_multiple_choice_adapter_spec
from helm.benchmark.metrics.common_metric_specs import get_exact_match_metric_specs
from helm.benchmark.run_spec import RunSpec, run_spec_function
from helm.benchmark.scenarios import scenario


class Questions(scenario.Scenario):
    name = description = "own_choice"
    tags = ()

    def get_instances(self, output_path):
        lines = Path(__file__).with_name("questions.jsonl").read_text("utf-8").splitlines()
        return [self._instance(json.loads(line)) for line in lines]

    def _instance(self, row):
        references = [
            scenario.Reference(
                scenario.Output(row[letter]), [scenario.CORRECT_TAG] * (letter == row["answer"])
            )
            for letter in "ABC"
        ]
        return scenario.Instance(scenario.Input(row["question"]), references, scenario.TEST_SPLIT)


@run_spec_function("own_choice")
def own_choice(method="separate_original"):
    adapter = get_multiple_choice_adapter_spec(
        f"multiple_choice_{method}", "", "Question", "Answer"
    )
    questions = scenario.ScenarioSpec(f"{__name__}.Questions")
    return RunSpec(
        f"own_choice:method={method}", questions, adapter, get_exact_match_metric_specs()
    )
