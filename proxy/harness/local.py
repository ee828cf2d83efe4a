"""A GGUF or a bare llama-server. The library scores, and a llama-server generates."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

from proxy.generation.sample import without_cut_character
from proxy.harness import llama_server
from proxy.harness.connection import Connection, retrying
from proxy.harness.target import Generation, Likelihood, concurrently, require_free_generation
from scorer import Scorer
from scorer.addresses import Address
from scorer.text import prompts, templates, windows
from scorer.text.batches import Pair
from scorer.text.offsets import locate
from scorer.work import Work


class LocalTarget:
    """Without the `server` that `name` stands for, one is started to generate."""

    def __init__(
        self,
        name: str,
        server: Address | None,
        concurrency: int,
        retries: int,
        settings: dict[str, Any],
    ) -> None:
        # Lazy, since a run that only generates never needs the scorer's copy of the weights.
        self._scorer = scorer = Scorer(name, lazy=True, **settings)
        self._concurrency, self._address, self._retries = concurrency, server, retries
        self._key, self._name = settings.get("api_key"), settings.get("name")
        self.longest_window = windows.longest_window(scorer.framing)
        self.added_bos, self.adds_space = scorer.framing.bos, scorer.vocabulary.adds_space
        # A max_context of the user's own cuts prompts as the model's limit would.
        self.trained_context = (
            scorer.options.settings.max_context or scorer.vocabulary.trained_context
        )
        self.chat_template = scorer.chat_template
        self.special_tokens = templates.special_tokens_of(scorer.vocabulary)
        self.fingerprint = scorer.fingerprint

    def describe(self) -> dict[str, object]:
        return {
            "engine": self._scorer.engine,
            "model_path": self._scorer.path,
            "repeatable": self._scorer.repeatable,
            "scorer_settings": self._scorer.settings,
            "settings_source": "server" if self._address else "given",
        }

    def encode(self, text: str) -> list[int]:
        return self._scorer.tokenize(text)

    def decode(self, ids: list[int]) -> str:
        return self._scorer.detokenize(ids)

    def score(self, pairs: Sequence[Pair], truncate: int) -> Iterator[tuple[int, Likelihood]]:
        left = dict(enumerate(pairs))
        for attempt in retrying(self._retries):
            with attempt:
                indices = list(left)
                for place, score in self._scorer.as_scored([*left.values()], truncate=truncate):
                    del left[indices[place]]
                    yield indices[place], (score.logprob, score.is_greedy)

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]:
        if not generations:
            return
        scorer = self._scorer
        bodies: list[dict[str, Any]] = [
            g.fields | {"prompt": self._ids(g), "return_tokens": True} for g in generations
        ]
        longest = max(len(body["prompt"]) + body["max_tokens"] for body in bodies)
        slots = min(self._concurrency, len(bodies))
        with self._server(slots, longest + 1) as server:

            def ask(index: int) -> str:
                reply = server("/completion", bodies[index])
                if self._address:  # this raises if the server has changed its model
                    scorer.loop.run(scorer.model.score(Work([])))
                text = self._text(generations[index], reply["content"], reply["tokens"])
                return generations[index].answer(text, reply["stop_type"] == "limit")

            require_free_generation(server)
            yield from concurrently(ask, range(len(bodies)), slots)

    def _text(self, generation: Generation, content: str, tokens: list[int]) -> str:
        vocabulary = self._scorer.vocabulary
        text = without_cut_character(vocabulary, content, tokens)
        pieces = (vocabulary.pieces[token] for token in tokens)
        offsets = locate(text, pieces, (token in vocabulary.control for token in tokens))
        return generation.cut(text, tokens, offsets)

    def _server(self, slots: int, slot_length: int) -> AbstractContextManager[Connection]:
        if self._address:
            return closing(Connection(self._address, self._key, self._retries, self._name))
        program = llama_server.find()
        self._scorer.unload()
        return llama_server.running(program, self._scorer, slots, slot_length)

    def _ids(self, generation: Generation) -> list[int]:
        framing = self._scorer.framing._replace(truncate=generation.truncate)
        return prompts.fit(framing, self.encode(generation.prompt), 1, "prompt").ids

    def close(self) -> None:
        self._scorer.close()
