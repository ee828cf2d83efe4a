"""A model behind a running scoreproxy."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import quote

from proxy.harness.connection import Connection
from proxy.harness.target import Generation, Likelihood, concurrently, require_free_generation
from scorer.addresses import Address
from scorer.errors import ServerChanged
from scorer.server.api import Json
from scorer.server.props import listed_model, require_served
from scorer.text.batches import Pair, PairBatch, batches


class RemoteTarget:
    def __init__(
        self, address: Address, model: str | None, key: str | None, retries: int, concurrency: int
    ) -> None:
        if model:
            pinned = address.url.joinpath("scoreproxy/models", quote(model, safe=""), encoded=True)
            address = replace(address, url=pinned)
        self._ask, self._concurrency = Connection(address, key, retries), concurrency

        first = self._ask("/scoreproxy/score", {"items": []})
        self._served: str = first["model"]
        self.fingerprint: str = first["system_fingerprint"]
        self._path: str = self._ask("/scoreproxy/status")["model_path"]
        listed = listed_model(self._ask("/v1/models"), model)
        if model != self._served:
            require_served(model, self._path, listed)
        self.trained_context: int = (listed.get("meta") or {}).get("n_ctx_train", 0)
        self._name = model or os.path.basename(self._path)
        info = self._ask("/tokenizer_info")
        self.chat_template: str | None = info["model_chat_template"]
        self.special_tokens = {name: info[name] for name in ("bos_token", "eos_token", "pad_token")}
        empty = self._ask("/tokenize", {"prompt": ""})
        self.longest_window: int = empty["max_model_len"] - empty["count"] - 1
        self.added_bos: int | None = next(iter(empty["tokens"]), None)

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece does."""
        spelled = self._ask("/detokenize", {"tokens": self.encode("a")})
        return bool(spelled["content"] != spelled["prompt"])

    def _ask_model(self, path: str, body: Json) -> Any:
        """The reply must come from the same model as the first one did."""
        reply = self._ask(path, body)
        if reply["system_fingerprint"] != self.fingerprint:
            raise ServerChanged(
                f"the served model changed in mid-run, from {self.fingerprint} to "
                f"{reply['system_fingerprint']}; its scores would not be comparable"
            )
        return reply

    def describe(self) -> dict[str, object]:
        status = self._ask("/scoreproxy/status")
        return {
            "engine": status["engine"],
            "scored_name": self._name,
            "served_model": self._served,
            "model_path": self._path,
            "repeatable": status["repeatable"],
            "scorer_settings": status["settings"],
            "settings_source": status["settings_source"],
        }

    def encode(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return list(self._ask("/tokenize", body)["tokens"])

    def decode(self, ids: list[int]) -> str:
        return str(self._ask("/detokenize", {"tokens": ids})["prompt"])

    def score(self, pairs: Sequence[Pair], truncate: int) -> Iterator[tuple[int, Likelihood]]:
        """Yields each pair's index and answer, in any order."""

        def ask(batch: PairBatch) -> list[tuple[int, Likelihood]]:
            items = [{"context": i.context, "continuations": i.continuations} for i in batch.items]
            body = {"items": items, "truncate_prompt_tokens": truncate}
            results = self._ask_model("/scoreproxy/score", body)["results"]
            answers = ((score["logprob"], score["is_greedy"]) for some in results for score in some)
            return list(zip(batch.indices, answers, strict=True))

        for answers in concurrently(ask, list(batches(pairs)), self._concurrency):
            yield from answers

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]:
        def ask(generation: Generation) -> str:
            prompt = {"prompt": generation.prompt, "truncate_prompt_tokens": generation.truncate}
            tokens = {"return_token_ids": True, "logprobs": 0} if generation.stop_ids else {}
            body = generation.fields | prompt | tokens
            choice = self._ask_model("/v1/completions", body)["choices"][0]
            text = str(choice["text"])
            if tokens:
                text = generation.cut(text, choice["token_ids"], choice["logprobs"]["text_offset"])
            return generation.answer(text, choice["finish_reason"] == "length")

        if generations:
            require_free_generation(self._ask)
        return concurrently(ask, generations, self._concurrency)

    def close(self) -> None:
        self._ask.close()
