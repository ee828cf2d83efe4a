"""lm-eval's `--model scoreproxy`, on /scoreproxy/score."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from proxy.harness.client import Client

T = TypeVar("T")
R = TypeVar("R")

_QUESTIONS_PER_REQUEST = 32
_CHOICES_PER_QUESTION = 256
_WINDOWS_PER_REQUEST = 8


def _chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class ScoreproxyLM(LM):  # type: ignore[misc]
    def __init__(
        self,
        base_url: str = "http://127.0.0.1:8081",
        model: str | None = None,
        api_key: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        num_concurrent: int = 2,
        max_retries: int = 8,
        think_end_token: str | None = None,
        batch_size: object = None,  # lm-eval passes these three to every backend
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        if model:
            base_url = f"{base_url.rstrip('/')}/scoreproxy/models/{quote(str(model), safe='')}"
        key = api_key or os.environ.get("OPENAI_API_KEY")
        self._client = client = Client(base_url, key, max_retries, num_concurrent)
        self._concurrency = num_concurrent
        self._max_gen_toks = max_gen_toks
        self._think_end_token = think_end_token

        self._model = client.ask_model("/scoreproxy/score", {"items": []})["model"]
        self._tokenizer = client.ask("/tokenizer_info")
        empty = client.ask("/tokenize", {"prompt": ""})
        # As for `hf`, this counts the tokens fed; the last token of a request is only scored.
        longest = empty["max_model_len"] - empty["count"] - 1
        self.max_length = min(max_length or longest, longest)

    def get_model_info(self) -> dict[str, object]:
        return {
            "served_model": self._model,
            "system_fingerprint": self._client.fingerprint,
            "repeatable": self._client.ask("/scoreproxy/status")["repeatable"],
            "max_length": self.max_length,
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        super().set_cache_hook(cache_hook)
        # lm-eval keys its cache on the request alone, so another model would get these answers.
        if cache_hook.dbdict is not None:
            prefix = f"{self._client.fingerprint}:{self.max_length}:"
            cache_hook.dbdict.encode_key = lambda key: prefix + key

    def _map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
        """A few requests at a time, so that the scorer never waits for the next."""
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            yield from zip(items, pool.map(function, items), strict=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _score(self, items: Sequence[tuple[Any, Sequence[Any]]]) -> list[list[dict[str, Any]]]:
        body = {
            "items": [{"context": context, "continuations": ends} for context, ends in items],
            "truncate_prompt_tokens": self.max_length + 1,
        }
        return list(self._client.ask_model("/scoreproxy/score", body)["results"])

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        choices: dict[str, dict[str, None]] = {}
        for request in requests:
            choices.setdefault(request.args[0], {})[request.args[1]] = None
        # Sorted, questions with the same preamble are neighbours, so a small cache is enough.
        questions = [
            (context, some)
            for context in sorted(choices)
            for some in _chunks(list(choices[context]), _CHOICES_PER_QUESTION)
        ]
        answers = {}
        total = sum(map(len, choices.values()))
        with tqdm(total=total, desc="Scoring", disable=disable_tqdm) as progress:
            for chunk, results in self._map(
                self._score, _chunks(questions, _QUESTIONS_PER_REQUEST)
            ):
                for (context, endings), scores in zip(chunk, results, strict=True):
                    for ending, score in zip(endings, scores, strict=True):
                        answer = answers[context, ending] = score["logprob"], score["is_greedy"]
                        self.cache_hook.add_partial("loglikelihood", (context, ending), answer)
                    progress.update(len(endings))
        return [answers[request.args[0], request.args[1]] for request in requests]

    def _encode(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return list(self._client.ask("/tokenize", body)["tokens"])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        start = self._tokenizer["bos_token"] or self._tokenizer["eos_token"]
        if start is None:
            raise ValueError("rolling perplexity needs a BOS or an EOS, and this model has neither")
        first = self._encode(start)[-1]

        def likelihood(text: str) -> float:
            rolling = get_rolling_token_windows(self._encode(text), first, self.max_length, 1)
            windows = [(context, [ids]) for context, ids in map(make_disjoint_window, rolling)]
            results = (
                r for some in _chunks(windows, _WINDOWS_PER_REQUEST) for r in self._score(some)
            )
            return float(sum(score["logprob"] for (score,) in results))

        answers = []
        scored = self._map(likelihood, [request.args[0] for request in requests])
        for text, answer in tqdm(scored, "Scoring", len(requests), disable=disable_tqdm):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), answer)
            answers.append(answer)
        return answers

    def _generate(self, arguments: tuple[str, dict[str, Any]]) -> str:
        options = normalize_gen_kwargs(arguments[1], self._max_gen_toks)
        stop, max_tokens = options.pop("until"), options.pop("max_gen_toks")
        if max_tokens >= self.max_length:
            raise ValueError(f"max_gen_toks leaves no room in a context of {self.max_length}")
        if options.pop("do_sample"):
            # Transformers' neutral values, where llama-server would apply defaults of its own.
            options = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | options
        else:
            options["temperature"] = 0
        body = options | {
            "prompt": arguments[0] or self._tokenizer["bos_token"] or self._tokenizer["eos_token"],
            "stop": [text for text in stop if text],
            "max_tokens": max_tokens,
            "truncate_prompt_tokens": self.max_length - max_tokens,
        }
        text = self._client.ask_model("/v1/completions", body)["choices"][0]["text"]
        return str(postprocess_generated_text(text, stop, self._think_end_token))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        generated = self._map(self._generate, [request.args for request in requests])
        for arguments, text in tqdm(generated, "Generating", len(requests), disable=disable_tqdm):
            self.cache_hook.add_partial("generate_until", arguments, text)
            answers.append(text)
        return answers

    @property
    def tokenizer_name(self) -> str:
        return str(self._client.fingerprint)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer["chat_template"] if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        body: dict[str, Any] = {"messages": chat_history}
        if not add_generation_prompt:  # the last message is an answer's start, and stays open
            body |= {"add_generation_prompt": False, "continue_final_message": True}
        return str(self._client.ask("/apply-template", body)["prompt"])
