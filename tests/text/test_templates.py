"""Our rendering of real chat templates, against Transformers'."""

import functools
import itertools
import pickle
from contextlib import suppress

import jinja2
import pytest

from scorer import InputError
from scorer.text import thinking
from scorer.text.task_prompts import ChatFormat
from scorer.text.templates import Chat, render
from support import models
from support.models import PARTS_ONLY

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
TOOL = {"type": "function", "function": {"name": "look"}}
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
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(models.smol_folder(), **SPECIAL)


def transformers_text(template, messages, is_question, **variables):
    """If the template refuses a system turn, its text starts the first message."""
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
        system, first, *others = messages
        return apply([first | {"content": f"{system['content']}\n\n{first['content']}"}, *others])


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
    ("name", "ending"),
    [
        ("Qwen3.5-4B", "assistant\n<think>\n\n</think>\n\n"),
        ("Qwen-Qwen3-0.6B", "assistant\n<think>\n\n</think>\n\n"),
        ("GLM-4.6", "/nothink<|assistant|>\n<think></think>"),
        ("Kimi-K2-Thinking", "<|im_middle|><think></think>"),
        ("Kimi-K3", "<|open|>response<|sep|>"),
        ("StepFun3.5-Flash", "assistant\n<think>\n\n</think>\n"),
        ("ByteDance-Seed-OSS", "</seed:think>"),
        ("Cohere2MoE", "<|END_THINKING|>"),
        ("openai-gpt-oss-120b", "<|start|>assistant<|channel|>final<|message|>"),
        ("google-gemma-4-31B-it", "<|channel>thought\n<channel|>"),
        ("meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\n"),
    ],
)
def test_choices_follow_the_thinking_unless_the_user_turns_it_on(name, ending):
    template, on = source(name), {"enable_thinking": True}
    text = thinking.render(template, SPECIAL, Chat(SHOTS))
    assert text.endswith(ending)
    own = thinking.render(template, SPECIAL, Chat(SHOTS, variables=on))
    assert own == transformers_text(template, SHOTS, True, **on)

    chat = ChatFormat(template, SPECIAL, {})
    prompt = pickle.loads(pickle.dumps(chat.render(SHOTS, True)))  # as by lm-eval's cache
    assert prompt == transformers_text(template, SHOTS, True) and chat.for_choices(prompt) == text
    assert chat.for_choices("No chat, though it says <think>") == "No chat, though it says <think>"


@pytest.mark.parametrize(
    "name",
    [
        "MiniMax-M2",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "NVIDIA-Nemotron-Nano-v2",
        "IFM-K2-Horizon",
        "Apriel-1.6-15b-Thinker-fixed",
    ],
)
def test_thinking_that_cannot_be_turned_off_is_refused(name):
    with pytest.raises(InputError, match="Score each choice as a reply"):
        thinking.render(source(name), SPECIAL, Chat(QUESTION))
    chat = ChatFormat(source(name), SPECIAL, {})
    prompt = chat.render(QUESTION, True)
    with pytest.raises(InputError, match="think_end_token"):
        chat.for_choices(prompt)
    assert (
        ChatFormat(source(name), SPECIAL, {"enable_thinking": True}).for_choices(prompt) == prompt
    )


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"])
def test_a_prompt_that_a_task_has_changed_is_refused_where_the_model_would_think(name):
    chat = ChatFormat(source(name), SPECIAL, {})
    prompt = chat.render(QUESTION, True)
    with pytest.raises(InputError, match="enable_thinking=False"):
        chat.for_choices("Note: " + prompt)
    assert chat.for_choices("Note: " + chat.for_choices(prompt)).startswith("Note: ")


def test_a_reply_that_begins_with_reasoning_keeps_thinking_on():
    template = source("HuggingFaceTB-SmolLM3-3B")
    for begun, mode in (("<think>\nLet me", "/think"), ("It is", "/no_think")):
        text = thinking.render(template, SPECIAL, Chat(turns("Why?", begun)))
        assert f"Reasoning Mode: {mode}" in text


def test_no_real_template_loses_a_message_or_prints_a_switch():
    rendered = 0
    for path in models.template("any").parent.glob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        try:
            plain = render(template, SPECIAL, Chat(SHOTS))
        except InputError as error:
            assert "leaves out" not in str(error) or "ASR" in path.name, path.name
            continue
        with suppress(thinking.WouldThink):
            text = thinking.render(template, SPECIAL, Chat(SHOTS))
            assert text.count("False") == plain.count("False"), path.name
            rendered += 1
    assert rendered > 65


def test_a_template_that_reads_only_parts_gets_parts():
    parts = [{"text": "Which"}, {"type": "text", "text": "gas?"}]
    for content, text in (("Which gas?", "Which gas?"), (parts, "Whichgas?")):
        chat = Chat([{"role": "user", "content": content}])
        assert render(PARTS_ONLY, {}, chat) == render(models.CHAT_TEMPLATE, {}, Chat(turns(text)))
    first_only = "{{ messages[0].content[0].text }}"
    assert render(first_only, {}, Chat([{"role": "user", "content": parts}])) == "Which\ngas?"


def test_a_prompt_that_loses_anything_is_refused():
    no_system = models.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match="leaves out message 0, whose role is 'system'"):
        render(no_system, {}, Chat(SYSTEM + QUESTION))
    merged = ChatFormat(no_system, {}, {}).render(SYSTEM + turns("Why?"), True)
    assert "user\nAnswer briefly.\n\nWhy?" in merged

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    with pytest.raises(InputError, match="leaves out the tool calls of message 1"):
        thinking.render(models.CHAT_TEMPLATE, {}, Chat([*QUESTION, call, *QUESTION]))
    with pytest.raises(InputError, match="leaves out tools"):
        thinking.render(models.CHAT_TEMPLATE, {}, Chat(QUESTION, variables={"tools": [TOOL]}))
