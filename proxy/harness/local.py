"""A GGUF or a bare llama-server. The library scores, and a llama-server generates."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

import tenacity

from proxy.generation.sample import without_cut_character
from proxy.harness import llama_server
from proxy.harness.client import Client, retrying, root_url
from proxy.harness.target import Generation, Likelihood, concurrently
from scorer.errors import ServerChanged, Unavailable
from scorer.library.bulk import BulkScorer
from scorer.text import prompts, templates, windows
from scorer.text.batches import Pair
from scorer.text.offsets import locate


class LocalTarget:
    def __init__(
        self, path: str, concurrency: int, settings: dict[str, Any], retries: int = 0
    ) -> None:
        # Lazy, since a run that only generates never needs the scorer's copy of the weights.
        self._scorer = scorer = BulkScorer(path, lazy=True, **settings)
        self._concurrency, self._source, self._retries = concurrency, path, retries
        self._key, self._name = settings.get("api_key"), settings.get("name")
        self.longest_window = windows.longest_window(scorer.framing)
        self.added_bos, self.adds_space = scorer.framing.bos, scorer.vocabulary.adds_space
        self.chat_template = scorer.chat_template
        self.special_tokens = templates.special_tokens_of(scorer.vocabulary)
        self.fingerprint = scorer.fingerprint

    def describe(self) -> dict[str, object]:
        return {
            "engine": self._scorer.engine,
            "model_path": self._scorer.path,
            "repeatable": self._scorer.repeatable,
            "scorer_settings": self._scorer.settings,
            "settings_source": "given" if self._scorer.options.files else "server",
        }

    def encode(self, text: str) -> list[int]:
        return self._scorer.tokenize(text)

    def decode(self, ids: list[int]) -> str:
        return self._scorer.detokenize(ids)

    def score(self, pairs: Sequence[Pair], truncate: int) -> Iterator[tuple[int, Likelihood]]:
        left = dict(enumerate(pairs))
        is_transient = tenacity.retry_if_exception(
            lambda error: isinstance(error, Unavailable) and not isinstance(error, ServerChanged)
        )
        for attempt in retrying(self._retries, is_transient):
            with attempt:
                indices = list(left)
                for place, score in self._scorer.as_scored([*left.values()], truncate=truncate):
                    del left[indices[place]]
                    yield indices[place], (score.logprob, score.is_greedy)

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]:
        if not generations:
            return
        scorer, named = self._scorer, {"model": self._name} if self._name else {}
        bodies: list[dict[str, Any]] = [
            g.fields | named | {"prompt": self._ids(g), "return_tokens": True} for g in generations
        ]
        longest = max(len(body["prompt"]) + body["max_tokens"] for body in bodies)
        slots = min(self._concurrency, len(bodies))
        with self._server(slots, longest + 1) as client:

            def ask(index: int) -> str:
                reply = client.ask("/completion", bodies[index])
                if not scorer.options.files:
                    scorer.require_same_model()
                return self._text(generations[index], reply["content"], reply["tokens"])

            yield from concurrently(ask, range(len(bodies)), slots)

    def _text(self, generation: Generation, content: str, tokens: list[int]) -> str:
        vocabulary = self._scorer.vocabulary
        text = without_cut_character(vocabulary, content, tokens)
        pieces = (vocabulary.pieces[token] for token in tokens)
        offsets = locate(text, pieces, (token in vocabulary.control for token in tokens))
        return generation.cut(text, tokens, offsets)

    def _server(self, slots: int, slot_length: int) -> AbstractContextManager[Client]:
        if not self._scorer.options.files:
            return closing(Client(root_url(self._source), self._key, self._retries, slots))
        program = llama_server.find()
        self._scorer.unload()
        return llama_server.running(program, self._scorer, slots, slot_length)

    def _ids(self, generation: Generation) -> list[int]:
        framing = self._scorer.framing._replace(truncate=generation.truncate)
        return prompts.fit(framing, self.encode(generation.prompt), 1, "prompt").ids

    def close(self) -> None:
        self._scorer.close()
