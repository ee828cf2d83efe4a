"""lm-eval's `--model scoreproxy`. Importing this module registers it."""

import hashlib
import importlib
import json
import logging
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.registry import model_registry, register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import simple_parse_args_string
from tqdm import tqdm

from proxy.harness import hf_arguments, sampling
from proxy.harness.opening import CONCURRENCY, RETRIES, as_address, open_target, refuse_secrets
from proxy.harness.target import Generation, Likelihood, too_short
from scorer import InputError
from scorer.text import windows
from scorer.text.task_prompts import ChatFormat
from scorer.text.templates import Message

log = logging.getLogger(__name__)

_MAX_GEN_TOKS = 256
_TEXTS_AT_ONCE = 32  # in rolling perplexity, which holds their ids in memory


class ScoreproxyLM(LM):  # type: ignore[misc]
    """docs/clients.md explains the arguments. With `pretrained`, `settings` go to `Scorer`."""

    def __init__(
        self,
        base_url: str | None = None,
        model: str | None = None,
        api_key: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = _MAX_GEN_TOKS,
        num_concurrent: int = CONCURRENCY,
        max_retries: int = RETRIES,
        think_end_token: str | int | None = None,
        batch_size: object = None,  # lm-eval passes these three to every backend
        max_batch_size: object = None,
        device: object = None,
        *,
        pretrained: str | os.PathLike[str] | None = None,
        gguf_file: str | None = None,
        subfolder: str | None = None,
        revision: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        trust_remote_code: object = None,  # meant for data sets; lm-eval passes it on to us
        **settings: Any,
    ) -> None:
        super().__init__()
        variables = _template_variables(chat_template_args, enable_thinking)
        template = chat_template and Path(chat_template).expanduser().read_text("utf-8-sig")
        if pretrained and base_url:
            raise InputError("give either pretrained, to score a file, or base_url, not both")
        self._name: dict[str, object] = {}
        if pretrained and gguf_file:
            # lm-eval would give the results of every file in the folder the same name.
            self._name = {"scored_name": os.path.join(pretrained, subfolder or "", gguf_file)}
            pretrained = hf_arguments.gguf_path(str(pretrained), gguf_file, subfolder, revision)
        elif gguf_file or subfolder or revision:
            raise InputError(
                "gguf_file, subfolder and revision need pretrained=FOLDER,gguf_file=FILE"
            )
        if pretrained:
            settings = hf_arguments.device_settings(device) | settings
            name, model = str(pretrained), None
        else:
            hf_arguments.check_server_device(device)
            name = as_address(str(base_url or 8081))
        settings |= {"api_key": api_key and str(api_key)}
        self._target = target = open_target(
            name, model and str(model), max_retries, num_concurrent, settings
        )
        self._chat = ChatFormat(template or target.chat_template, target.special_tokens, variables)
        self._max_gen_toks = max_gen_toks
        by_id = str(think_end_token).isdecimal()
        think_end = target.decode([int(str(think_end_token))]) if by_id else think_end_token
        self._think_end = str(think_end) if think_end else None
        # As for `hf`, this counts the model's input. A request's last token is scored, not input.
        self.max_length = min(max_length or target.longest_window, target.longest_window)
        self._context = target.longest_window + 1 + (target.added_bos is not None)
        self._may_cut = bool(max_length) or self._context >= target.trained_context

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Any:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: Any = None) -> Any:
        refuse_secrets(arg_dict)
        return super().create_from_arg_obj(arg_dict, additional_config)

    def close(self) -> None:
        """Frees the model now, rather than when this object is collected."""
        self._target.close()

    def get_model_info(self) -> dict[str, object]:
        return self._target.describe() | {
            **self._name,
            "system_fingerprint": self._target.fingerprint,
            "max_length": self.max_length,
            "enable_thinking": self._chat.variables.get("enable_thinking"),
            "chat_template_args": self._chat.variables,
            "think_end_token": self._think_end,
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is None:
            return
        # lm-eval keys its cache on the request alone, and would reuse another model's answers.
        prefix = _digest(
            [self.tokenizer_name, self.max_length, self._think_end, self._max_gen_toks]
        )
        cache_hook.dbdict.encode_key = lambda key: prefix + key

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[Likelihood]:
        asked = [(request.args[0], request.args[1]) for request in requests]
        pairs = list(dict.fromkeys(asked))
        contexts = {text: self._chat.for_choices(text) for text in dict(pairs)}
        answers, ours = {}, [(contexts[context], choice) for context, choice in pairs]
        for context, choice in ours:
            self._require_room(context + choice, self.max_length + 1)
        scored = self._target.score(ours, self.max_length + 1)
        for index, answer in tqdm(scored, "Scoring", len(pairs), disable=disable_tqdm):
            self.cache_hook.add_partial("loglikelihood", pairs[index], answer)
            answers[pairs[index]] = answer
        for request, (context, choice) in zip(requests, asked, strict=True):
            if contexts[context] != context:  # --log_samples must show what was scored
                request.arguments = (contexts[context], choice)
        return [answers[pair] for pair in asked]

    def _require_room(self, text: str, room: int) -> None:
        """`hf` cuts a prompt only where the model's own context ends."""
        if (
            not self._may_cut
            and len(text.encode()) >= room
            and len(self._target.encode(text)) > room
        ):
            raise too_short(self._context, self._target.trained_context)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts, answers = [request.args[0] for request in requests], []
        totals = tqdm(self._rolling(texts), "Scoring", len(texts), disable=disable_tqdm)
        for total, text in zip(totals, texts, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
            answers.append(total)
        return answers

    def _rolling(self, texts: list[str]) -> Iterator[float]:
        length, start = self.max_length, self._target.encode(self._start())[-1]
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            encoded = map(self._target.encode, texts[first : first + _TEXTS_AT_ONCE])
            cuts = [list(windows.rolling(ids, start, length, length)) for ids in encoded]
            scored = self._target.score([window for cut in cuts for window in cut], length + 1)
            in_order = (logprob for _, (logprob, _) in sorted(scored))
            yield from (float(sum(islice(in_order, len(cut)))) for cut in cuts)

    def _start(self) -> str:
        """The token that is put before a text with no context."""
        tokens = self._target.special_tokens
        if start := tokens["bos_token"] or tokens["eos_token"]:
            return start
        raise InputError("a text with no context needs a BOS or an EOS, and this model has neither")

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        think_end, target = self._think_end, self._target
        # llama-server leaves a special token out of the text, unless it is in `preserved_tokens`.
        preserved = [target.decode([token]) for token in target.encode(think_end or "")]
        plans = [self._plan(request.args[0], request.args[1], preserved) for request in requests]
        if stop_ids := {token for generation, _ in plans for token in generation.stop_ids}:
            target.decode(list(stop_ids))  # refuses an id that the model lacks
        texts = target.generate([generation for generation, _ in plans])
        progress = tqdm(texts, "Generating", len(requests), disable=disable_tqdm)
        answers, unfinished = [], 0
        for text, request, (_, until) in zip(progress, requests, plans, strict=True):
            unfinished += think_end is not None and not text
            answers.append(str(postprocess_generated_text(text, until, think_end)))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        if unfinished:
            log.warning(
                "%d of %d replies were still thinking at max_gen_toks, and so have no answer",
                *(unfinished, len(requests)),
            )
        return answers

    def _plan(
        self, prompt: str, arguments: dict[str, Any], preserved: list[str]
    ) -> tuple[Generation, list[str]]:
        """What to ask of llama-server, and the strings at which the answer is cut."""
        options = normalize_gen_kwargs(arguments, self._max_gen_toks)
        until, stop_ids = sampling.take_stop_strings(options), sampling.take_stop_ids(options)
        max_tokens = options.pop("max_gen_toks")
        if max_tokens >= self.max_length:
            raise InputError(f"max_gen_toks leaves no room in a context of {self.max_length}")
        # Stop strings must not end the thinking, so with a think_end_token we apply them later.
        # llama-server needs at least one, or it uses those of its own command line.
        stop = [] if self._think_end else until
        stop = stop or [self._target.special_tokens["eos_token"] or self._start()]
        fields = {"preserved_tokens": preserved} | sampling.fields(options, self.max_length + 1)
        fields |= {"stop": stop, "max_tokens": max_tokens}
        self._require_room(prompt, room := self.max_length - max_tokens)
        return Generation(prompt or self._start(), room, fields, stop_ids, self._think_end), until

    @property
    def tokenizer_name(self) -> str:
        """lm-eval caches rendered prompts under this name, so it covers the chat template."""
        digest = _digest([self._chat.template, self._chat.variables, self._chat.choice_variables])
        return f"{self._target.fingerprint}-{digest[:12]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._chat.require() if chat_template else None

    def apply_chat_template(
        self, chat_history: list[Message], add_generation_prompt: bool = True
    ) -> str:
        return self._chat.render(chat_history, add_generation_prompt)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _template_variables(given: dict[str, Any] | str | None, thinking: object) -> dict[str, Any]:
    try:
        variables = json.loads(given) if isinstance(given, str) else given or {}
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise InputError(
            "chat_template_args must be a JSON object. If it holds a comma, give all of "
            "--model_args as JSON"
        )
    variables = variables | ({} if thinking is None else {"enable_thinking": thinking})
    if not isinstance(variables.get("enable_thinking", False), bool):
        raise InputError("enable_thinking must be True or False")
    return variables


# lm-eval registers its own backends only while the registry is empty, so they must come first.
importlib.import_module("lm_eval.models")
if "scoreproxy" not in model_registry:
    register_model("scoreproxy")(ScoreproxyLM)
