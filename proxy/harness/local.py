"""A GGUF on this machine: the library scores it, and a llama-server of our own generates."""

from collections.abc import Iterator, Sequence
from typing import Any

from proxy.generation.sample import without_cut_character
from proxy.harness import llama_server
from proxy.harness.target import Generation, Likelihood, concurrently
from scorer import Scorer
from scorer.text import prompts, templates, windows
from scorer.text.batches import Pair


class LocalTarget:
    def __init__(self, path: str, concurrency: int, settings: dict[str, Any]) -> None:
        # Lazy, since a run that only generates never needs the scorer's copy of the weights.
        self._scorer = scorer = Scorer(path, lazy=True, **settings)
        self._concurrency = concurrency
        self.longest_window = windows.longest_window(scorer.framing)
        self.chat_template = scorer.chat_template
        self.special_tokens = templates.special_tokens_of(scorer.vocabulary)
        self.fingerprint = scorer.fingerprint

    def describe(self) -> dict[str, object]:
        return {
            "model_path": self._scorer.path,
            "repeatable": self._scorer.repeatable,
            "scorer_settings": self._scorer.settings,
            "settings_source": "given",
        }

    def encode(self, text: str) -> list[int]:
        return self._scorer.tokenize(text)

    def decode(self, ids: list[int]) -> str:
        return self._scorer.detokenize(ids)

    def score(self, pairs: Sequence[Pair], truncate: int) -> Iterator[tuple[int, Likelihood]]:
        for index, score in self._scorer.as_scored(pairs, truncate=truncate):
            yield index, (score.logprob, score.is_greedy)

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]:
        if not generations:
            return
        scorer, program = self._scorer, llama_server.find()
        bodies: list[dict[str, Any]] = [
            g.fields | {"prompt": self._ids(g), "return_tokens": True} for g in generations
        ]
        longest = max(len(body["prompt"]) + body["max_tokens"] for body in bodies)
        slots = min(self._concurrency, len(bodies))
        scorer.unload()
        with llama_server.running(program, scorer, slots, longest + 1) as client:

            def ask(body: dict[str, Any]) -> str:
                reply = client.ask("/completion", body)
                return without_cut_character(scorer.vocabulary, reply["content"], reply["tokens"])

            yield from concurrently(ask, bodies, slots)

    def _ids(self, generation: Generation) -> list[int]:
        framing = self._scorer.framing._replace(truncate=generation.truncate)
        return prompts.fit(framing, self.encode(generation.prompt), 1, "prompt").ids

    def close(self) -> None:
        self._scorer.close()
