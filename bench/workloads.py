"""The requests that lm-eval makes for a task, so that every scorer gets the same ones."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows

from scorer.llama.tokenizer import Tokenizer
from scorer.messages import FileVersion, Span

LIMITS = {"hellaswag": 20, "arc": 10, "mmlu": 30, "truthfulqa": 20, "wikitext": 2}
WINDOW = 2046  # what local-completions feeds at its default max_length


@dataclass
class Workload:
    name: str
    requests: list
    spans: list[Span]

    @property
    def rolling(self):
        return self.requests[0].request_type == "loglikelihood_rolling"

    def run(self, lm, limit=None):
        """The log-likelihood of each request."""
        if self.rolling:
            return lm.loglikelihood_rolling(self.requests[:limit], disable_tqdm=True)
        return [score for score, _ in lm.loglikelihood(self.requests[:limit], disable_tqdm=True)]

    def distinct(self, with_last):
        """Distinct token prefixes. A span's last token is scored without being fed."""
        tree, count = {}, 0
        for span in self.spans:
            node = tree
            for token in span.tokens.tolist()[: None if with_last else -1]:
                count += token not in node
                node = node.setdefault(token, {})
        return count


def load(folder, model, limits):
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    manager = TaskManager(include_path=str(Path(folder).resolve()), include_defaults=False)
    tokenizer = Tokenizer(FileVersion.of(str(model)))
    vocabulary = tokenizer.vocabulary()
    bos = [vocabulary.bos] if vocabulary.asks_for_bos else []
    start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
    for name, limit in limits.items():
        (task,) = manager.load([f"local_{name}"])["tasks"].values()
        task.set_fewshot_seed(1234)
        task.build_all_requests(limit=limit)
        workload = Workload(name, task.instances, [])
        for request in task.instances:
            whole = tokenizer.encode("".join(request.args), True)
            if workload.rolling:
                windows = get_rolling_token_windows(whole, start, WINDOW, 1)
                pairs = [(fed + scored[-1:], len(scored)) for fed, scored in windows]
            else:
                context = tokenizer.encode(request.args[0].rstrip(), True)
                pairs = [(bos + whole, len(whole) - len(context))]
            workload.spans += [Span(np.array(ids, np.int32), len(ids) - n) for ids, n in pairs]
        yield workload
