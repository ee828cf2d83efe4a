"""The model file for `lighteval custom`. It follows lighteval's own Transformers model."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

from lighteval.models.abstract_model import LightevalModel, ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.prompt_manager import PromptManager
from lighteval.tasks.requests import Doc, SamplingMethod
from lighteval.utils.cache_management import SampleCache, cached
from tqdm import tqdm

from proxy.harness.opening import CONCURRENCY, RETRIES
from proxy.harness.plugin import PluginModel
from proxy.harness.target import Generation
from scorer import InputError, Unsupported
from scorer.text.task_prompts import ChatFormat
from scorer.text.templates import Message


class ScoreproxyConfig(ModelConfig, extra="allow"):  # type: ignore[misc, call-arg]
    """docs/clients.md explains the arguments. Any others are the scorer's settings."""

    model_name: str
    max_length: int | None = None
    model: str | None = None
    num_concurrent: int = CONCURRENCY
    max_retries: int = RETRIES
    add_bos: bool | None = None
    override_chat_template: bool | None = None
    chat_template: str | None = None
    enable_thinking: bool | None = None


_FOR_THE_MODEL = {"max_length", "model", "num_concurrent", "max_retries", "add_bos"}


class _Tokenizer:
    """The parts of a Transformers tokenizer that lighteval uses."""

    def __init__(self, model: PluginModel, chat: ChatFormat) -> None:
        self.encode, self._chat = model.encode, chat
        eos = model.target.special_tokens["eos_token"]
        self.eos_token_id = model.target.encode(eos)[-1] if eos else None

    def apply_chat_template(
        self, messages: list[Message], tokenize: bool, add_generation_prompt: bool
    ) -> str:
        return self._chat.render(messages, add_generation_prompt)


class ScoreproxyModel(LightevalModel):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        config = _with_arguments(config)
        arguments = config.model_dump(include=_FOR_THE_MODEL, exclude_none=True)
        self._model = PluginModel(config.model_name, **arguments, **config.model_extra)
        target = self._model.target

        template = target.chat_template
        if config.chat_template:
            template = Path(config.chat_template).expanduser().read_text("utf-8-sig")
        thinking = config.model_dump(include={"enable_thinking"}, exclude_none=True)
        self._chat = ChatFormat(template, target.special_tokens, thinking)
        self._tokenizer = _Tokenizer(self._model, self._chat)
        override = config.override_chat_template
        self._is_chat = bool(template) if override is None else override
        self._prompts = PromptManager(self._is_chat, self._tokenizer, config.system_prompt)

        # lighteval saves this config with the results, and keys its cache on it. A path or an
        # address alone would give a new model the answers of the one that was there before.
        scored = target.describe() | {"system_fingerprint": target.fingerprint}
        self.config = config.model_copy(
            update={
                "model_name": os.path.basename(str(scored["model_path"])),
                "max_length": self.max_length,
                "chat_template": template if self._is_chat else None,
                "scored": scored | {"added_bos": target.added_bos},
                "choice_variables": self._chat.choice_variables if self._is_chat else None,
            }
        )
        self._cache = SampleCache(self.config)

    def cleanup(self) -> None:
        self._model.target.close()

    @property
    def tokenizer(self) -> _Tokenizer:
        return self._tokenizer

    @property
    def add_special_tokens(self) -> bool:
        return True

    @property
    def max_length(self) -> int:
        return self._model.max_length

    def _prompt(self, doc: Doc) -> str:
        if doc.images:
            raise Unsupported(f"{doc.task_name} has images, and scoreproxy reads only text")
        prompt: str = self._prompts.prepare_prompt(doc)
        return prompt

    @cached(SamplingMethod.LOGPROBS)  # type: ignore[untyped-decorator]
    def loglikelihood(self, docs: list[Doc]) -> list[ModelResponse]:
        prompts = [self._chat.for_choices(self._prompt(doc)) for doc in docs]
        responses = []
        pairs: list[tuple[list[int], list[int]]] = []
        for prompt, doc in zip(prompts, docs, strict=True):
            # lighteval's Transformers model tokenizes choices apart, whatever its config says.
            contexts, choices = self.tok_encode_pair(prompt, doc.choices, pairwise=True)
            responses.append(ModelResponse(prompt, input_tokens=contexts[0], output_tokens=choices))
            pairs += zip(contexts, choices, strict=True)
        scored = sorted(tqdm(self._model.score(pairs), "Scoring", len(pairs)))
        answers = (answer for _, answer in scored)
        for response in responses:
            for logprob, is_greedy in islice(answers, len(response.output_tokens)):
                response.logprobs.append(logprob)
                response.argmax_logits_eq_gold.append(is_greedy)
        return responses

    def loglikelihood_rolling(self, docs: list[Doc]) -> list[ModelResponse]:
        raise Unsupported(
            f"{docs[0].task_name} measures perplexity, which this plug-in does not. Use lm-eval's "
            "task with scoreproxy-eval, or scoreproxy-compare"
        )

    @cached(SamplingMethod.GENERATIVE)  # type: ignore[untyped-decorator]
    def greedy_until(self, docs: list[Doc]) -> list[ModelResponse]:
        plans = [self._plan(doc) for doc in docs for _ in range(doc.num_samples)]
        texts = iter(list(tqdm(self._model.generate(plans), "Generating", len(plans))))
        return [
            ModelResponse(self._prompt(doc), text=list(islice(texts, doc.num_samples)))
            for doc in docs
        ]

    def _plan(self, doc: Doc) -> Generation:
        options: dict[str, Any] = self.config.generation_parameters.model_dump(exclude_none=True)
        options["do_sample"] = options["temperature"] > 0
        if doc.num_samples > 1 and (not options["do_sample"] or "seed" in options):
            raise InputError(
                f"{doc.task_name} needs several samples, which would all be alike. Give "
                "generation_parameters a temperature above 0, and no seed"
            )
        # A chat model ends its own turn, so lighteval leaves out the task's stop strings.
        options["until"] = [] if self._is_chat else doc.stop_sequences
        options["stop"] = options.pop("stop_tokens", None)
        # As in lighteval, a long prompt shortens the reply, down to one token.
        prompt = self._prompt(doc)
        room = self.max_length - len(self._model.encode(prompt))
        asked = options.pop("max_new_tokens", None) or doc.generation_size or room
        return self._model.plan(prompt, self.max_length, max(min(asked, room), 1), options)


def _with_arguments(config: ModelConfig) -> Any:
    """`lighteval custom` passes only a name, so the name may hold lighteval's usual arguments."""
    if isinstance(config, ScoreproxyConfig):
        return config
    given = config.model_dump(include=set(ModelConfig.model_fields))
    if "model_name=" in config.model_name:
        given |= ModelConfig._parse_args(config.model_name)
    return ScoreproxyConfig(**given)
