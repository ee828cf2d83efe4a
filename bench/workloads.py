"""The requests that lm-eval makes for a task, so that every scorer gets the same ones."""

import logging
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from proxy.harness.backend import ScoreproxyLM
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.text import pairs, windows
from scorer.text.prompts import Framing
from scorer.work import Span

LIMITS = {"hellaswag": 20, "arc": 10, "mmlu": 30, "truthfulqa": 20, "wikitext": 2}
SMALL_LIMITS = {"hellaswag": 4, "mmlu": 12}
LONG_PROMPT = 2400
WINDOW = 2046  # what local-completions feeds at its default max_length
WARM_UP = [Instance("loglikelihood", {}, ("No task holds", " this sentence."), 0)]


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


def backend(url, workload):
    return ScoreproxyLM(url, max_length=WINDOW if workload.rolling else None)


def drop_in(url, workload, batch_size=16):
    return LocalCompletionsAPI(f"{url}/v1/completions", batch_size=batch_size)


def _tokenizer(model):
    tokenizer = LlamaTokenizer(ScorerOptions.of(str(model), ScorerSettings()))
    vocabulary = tokenizer.vocabulary
    return tokenizer, Framing(2**31, vocabulary.bos if vocabulary.asks_for_bos else None)


def long_prompt(folder, model):
    """Two words to choose from, after a long stretch of WikiText."""
    (articles,), (tokenizer, framing) = load(folder, model, {"wikitext": 10}), _tokenizer(model)
    text, words = "".join(request.args[0] for request in articles.requests), [" the", " purple"]
    end = bisect_left(range(len(text)), LONG_PROMPT, key=lambda n: len(tokenizer.encode(text[:n])))
    context = text[:end].rstrip()
    requests = [Instance("loglikelihood", {}, (context, word), 0) for word in words]
    return Workload(
        "long prompt", requests, pairs.spans(tokenizer, framing, [pairs.Item(context, words)])
    )


def load(folder, model, limits):
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    manager = TaskManager(include_path=str(Path(folder).resolve()), include_defaults=False)
    tokenizer, framing = _tokenizer(model)
    vocabulary = tokenizer.vocabulary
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
