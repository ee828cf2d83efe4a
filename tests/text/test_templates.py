"""Our rendering of real chat templates, against Transformers'."""

import functools
import itertools
import logging

import jinja2
import pytest
from transformers import AutoTokenizer

from proxy.harness.chat import ChatFormat
from scorer import InputError
from scorer.text.templates import Chat, render
from support import models

FAMILIES = [
    "google-gemma-4-31B-it",
    "google-gemma-2-2b-it",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "microsoft-Phi-3.5-mini-instruct",
    "openai-gpt-oss-120b",
    "GLM-4.6",
    "HuggingFaceTB-SmolLM3-3B",
    "ibm-granite-granite-4.0",
    "LFM2.5-8B-A1B",
]
SPECIAL = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
THINKING = [{}, {"enable_thinking": True}, {"enable_thinking": False}]


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


QUESTION = turns("Is {{ 1 }} < 2 & 東京 'big'?\n")
SHOTS = turns("2 + 2?", "4", "3 + 3?", " 6 ", "4 + 4?")
SYSTEM = [{"role": "system", "content": "Answer briefly."}]
PREFIXES = [[{"role": "assistant", "content": text}] for text in ("The answer is", "Answer: ")]


def source(name):
    return models.template(name).read_text(encoding="utf-8")


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(models.smol_folder(), **SPECIAL)


def transformers_text(template, messages, is_question, **variables):
    """With the second try that lm-eval's `hf` makes."""
    apply = functools.partial(
        tokenizer().apply_chat_template,
        chat_template=template,
        tokenize=False,
        add_generation_prompt=is_question,
        continue_final_message=not is_question,
        **variables,
    )
    try:
        return apply(messages)
    except jinja2.TemplateError:
        return apply([message for message in messages if message["role"] != "system"])


@pytest.mark.parametrize("name", FAMILIES)
def test_rendering_equals_transformers(name):
    template = source(name)
    cases = itertools.product(THINKING, ([], SYSTEM), (QUESTION, SHOTS), ([], *PREFIXES))
    for variables, system, body, prefix in cases:
        messages = system + body + prefix
        expected = transformers_text(template, messages, not prefix, **variables)
        assert ChatFormat(template, SPECIAL, variables).render(messages, not prefix) == expected


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", FAMILIES[4]])
def test_tools_and_reasoning_equal_transformers(name):
    parameters = {
        "type": "object",
        "properties": {"z": {"type": "string"}, "a": {"type": "string"}},
    }
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "description": "<é>", "parameters": parameters},
        }
    ]
    call = {"type": "function", "function": {"name": "f", "arguments": {"z": "é"}}}
    answer = {
        "role": "assistant",
        "content": "",
        "reasoning": "Hm.",
        "tool_calls": [call],
        "name": None,
    }
    messages = [*QUESTION, answer, {"role": "tool", "content": "ok"}]
    expected = transformers_text(source(name), messages, True, tools=tools)
    assert render(source(name), SPECIAL, Chat(messages, variables={"tools": tools})) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_content_in_one_part_is_rendered_as_its_text(name):
    for messages in (SHOTS, QUESTION + PREFIXES[0]):
        in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        texts = [render(source(name), SPECIAL, Chat(chat)) for chat in (messages, in_parts)]
        assert texts[0].split() == texts[1].split()


def test_a_last_message_of_the_assistants_stays_open_unless_told_otherwise():
    messages = turns("a", "b")
    texts = [
        render(models.CHAT_TEMPLATE, {}, Chat(messages, flag)).partition("assistant\n")[2]
        for flag in (None, False, True)
    ]
    assert texts == ["b", "b<|im_end|>\n", "b<|im_end|>\n<|im_start|>assistant\n"]


@pytest.mark.parametrize(
    ("template", "messages", "phrase"),
    [
        (None, QUESTION, "no chat template"),
        ("llama3", QUESTION, "not Jinja"),
        ("{{ messages.__class__.__mro__ }}", QUESTION, "unsafe"),
        ("{{ messages.append(1) }}", QUESTION, "unsafe"),
        ("{% if %}", QUESTION, "template failed"),
        ("{{ 1 / 0 }}", QUESTION, "ZeroDivisionError"),
        ("{{ messages[0].content }}", turns("a", "b"), "drops the last message"),
        (models.CHAT_TEMPLATE, [], "at least one message"),
        (models.CHAT_TEMPLATE, [{"content": "a"}], "role"),
        (models.CHAT_TEMPLATE, [{"role": "user", "content": [{"image_url": "a"}]}], "media"),
        (models.CHAT_TEMPLATE, [{"role": "user", "content": object()}], "only JSON"),
    ],
)
def test_what_cannot_be_rendered_names_its_cause(template, messages, phrase):
    with pytest.raises(InputError, match=phrase):
        render(template, {}, Chat(messages))


@pytest.mark.parametrize(
    ("name", "thinking", "phrases"),
    [
        ("Qwen3.5-4B", None, ["open thinking block", "enable_thinking=False"]),
        ("Qwen3.5-4B", False, []),
        ("Qwen-Qwen3-0.6B", None, ["would begin to think", "enable_thinking=False"]),
        ("Qwen-Qwen3-0.6B", False, []),
        ("google-gemma-4-31B-it", True, ["would begin to think"]),
        ("google-gemma-4-31B-it", None, []),
        ("MiniMax-M2", None, ["open thinking block", "think_end_token"]),
        ("mistralai-Ministral-3-14B-Reasoning-2512", None, []),
        ("meta-llama-Llama-3.1-8B-Instruct", None, []),
    ],
)
def test_choices_that_would_be_scored_as_thinking_get_a_warning(caplog, name, thinking, phrases):
    chat = ChatFormat(
        source(name), SPECIAL, {} if thinking is None else {"enable_thinking": thinking}
    )
    with caplog.at_level(logging.WARNING):
        chat.warn_of_thinking(["Not a chat, though it says <think>", chat.render(SHOTS, True)])
    assert len(caplog.records) == bool(phrases)
    assert all(phrase in caplog.text for phrase in phrases)
