"""A model behind a running scoreproxy."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from urllib.parse import quote

from proxy.harness.client import Client, root_url
from proxy.harness.target import Generation, Likelihood, concurrently
from scorer.text.batches import Pair, PairBatch, batches

log = logging.getLogger(__name__)


class RemoteTarget:
    def __init__(
        self, base_url: str, model: str | None, key: str | None, retries: int, concurrency: int
    ) -> None:
        base_url = root_url(base_url)
        if model:
            base_url += f"/scoreproxy/models/{quote(model, safe='')}"
        self._client = client = Client(base_url, key, retries, concurrency)
        self._concurrency = concurrency

        self._served: str = client.ask_model("/scoreproxy/score", {"items": []})["model"]
        self.fingerprint = client.fingerprint
        self._path: str = client.ask("/scoreproxy/status")["model_path"]
        self._name = self._checked_name(model)
        info = client.ask("/tokenizer_info")
        self.chat_template: str | None = info.get("model_chat_template", info["chat_template"])
        self.special_tokens = {name: info[name] for name in ("bos_token", "eos_token", "pad_token")}
        empty = client.ask("/tokenize", {"prompt": ""})
        self.longest_window: int = empty["max_model_len"] - empty["count"] - 1
        self.added_bos: int | None = next(iter(empty["tokens"]), None)

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece does."""
        spelled = self._client.ask("/detokenize", {"tokens": self.encode("a")})
        return bool(spelled["content"] != spelled["prompt"])

    def _checked_name(self, model: str | None) -> str:
        """The name for the results. Only a router reads `model`, so elsewhere it can be wrong."""
        path, file = self._path, os.path.basename(self._path)
        if model and model in (self._served, path, file, file.removesuffix(".gguf")):
            return model
        if model:
            log.warning("model=%s is not served; these will be the scores of %s", model, path)
        return file

    def describe(self) -> dict[str, object]:
        status = self._client.ask("/scoreproxy/status")
        return {
            "engine": status.get("engine"),
            "scored_name": self._name,
            "served_model": self._served,
            "model_path": self._path,
            "repeatable": status["repeatable"],
            "scorer_settings": status.get("settings"),
            "settings_source": status.get("settings_source"),
        }

    def encode(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return list(self._client.ask("/tokenize", body)["tokens"])

    def decode(self, ids: list[int]) -> str:
        return str(self._client.ask("/detokenize", {"tokens": ids})["prompt"])

    def score(self, pairs: Sequence[Pair], truncate: int) -> Iterator[tuple[int, Likelihood]]:
        """Yields each pair's index and answer, in any order."""

        def ask(batch: PairBatch) -> list[tuple[int, Likelihood]]:
            items = [{"context": i.context, "continuations": i.continuations} for i in batch.items]
            body = {"items": items, "truncate_prompt_tokens": truncate}
            results = self._client.ask_model("/scoreproxy/score", body)["results"]
            answers = ((score["logprob"], score["is_greedy"]) for some in results for score in some)
            return list(zip(batch.indices, answers, strict=True))

        for answers in concurrently(ask, list(batches(pairs)), self._concurrency):
            yield from answers

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]:
        def ask(generation: Generation) -> str:
            prompt = {"prompt": generation.prompt, "truncate_prompt_tokens": generation.truncate}
            tokens = {"return_token_ids": True, "logprobs": 0} if generation.stop_ids else {}
            body = generation.fields | prompt | tokens
            choice = self._client.ask_model("/v1/completions", body)["choices"][0]
            text = str(choice["text"])
            if not tokens:
                return text
            return generation.cut(text, choice["token_ids"], choice["logprobs"]["text_offset"])

        return concurrently(ask, generations, self._concurrency)

    def close(self) -> None:
        self._client.close()
