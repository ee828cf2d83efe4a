"""The requests that lm-eval makes for a task, so that every scorer gets the same ones."""

import logging
from dataclasses import dataclass
from pathlib import Path

from lm_eval.tasks import TaskManager

from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.text import pairs, windows
from scorer.text.prompts import Framing
from scorer.work import Span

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
    tokenizer = LlamaTokenizer(ScorerOptions.of(str(model), ScorerSettings()))
    vocabulary = tokenizer.vocabulary
    framing = Framing(2**31, vocabulary.bos if vocabulary.asks_for_bos else None)
    for name, limit in limits.items():
        (task,) = manager.load([f"local_{name}"])["tasks"].values()
        task.set_fewshot_seed(1234)
        task.build_all_requests(limit=limit)
        workload = Workload(name, task.instances, [])
        asked = [request.args for request in task.instances]
        if workload.rolling:
            start, texts = windows.start_token(vocabulary), (tokenizer.encode(t) for (t,) in asked)
            asked = [pair for ids in texts for pair in windows.rolling(ids, start, WINDOW, WINDOW)]
        items = [pairs.Item(context, [continuation]) for context, continuation in asked]
        workload.spans = pairs.spans(tokenizer, framing, items)
        yield workload
