"""The windows that scoreproxy-compare cuts from texts and chats, with real tokenizers."""

import functools
import json
from contextlib import ExitStack

import numpy as np
import pytest
from transformers import AutoTokenizer

from scorer import InputError, Scorer
from scorer.compare import corpus, files
from tests.support import models, oracle
from tests.support.compare import CHAT, LINE, TEXT


@pytest.fixture(scope="module")
def opened():
    with ExitStack() as stack:

        @functools.cache
        def get(name, template=None):
            return stack.enter_context(Scorer(models.path(name), lazy=True, chat_template=template))

        yield get


@pytest.fixture
def saved(tmp_path):
    def save(content, name="input"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return save


def windows(scorer, text=(), chat=(), context=None):
    return corpus.build(scorer, files.find(text), files.find(chat), context, {}).windows


def scored_runs(scorer, window):
    edges = np.flatnonzero(np.diff(window.scored, prepend=False, append=False))
    return [scorer.detokenize(window.tokens[a:b]) for a, b in edges.reshape(-1, 2)]


def test_without_bos_every_token_but_a_windows_first_is_scored(opened, saved):
    found = windows(opened("tiny"), [saved(TEXT)], context=50)
    assert np.concatenate([w.tokens for w in found]).tolist() == oracle.encode(TEXT)
    assert {len(w.tokens) for w in found[:-1]} == {50}
    assert all(w.scored.tolist() == [False] + [True] * (len(w.tokens) - 1) for w in found)


def test_with_bos_each_window_starts_with_it_and_every_token_is_scored(opened, saved):
    scorer = opened("spm")
    found = windows(scorer, [saved(TEXT)], context=50)
    assert {w.tokens[0] for w in found} == {1} and {len(w.tokens) for w in found[:-1]} == {50}
    assert scorer.detokenize(np.concatenate([w.tokens[w.scored] for w in found])) == TEXT


def test_a_text_of_one_token_is_named(opened, saved):
    with pytest.raises(InputError, match="input holds nothing to score"):
        windows(opened("tiny"), [saved(TEXT, "good"), saved("a")])


def test_a_context_over_the_models_limit_is_refused(opened, saved):
    with pytest.raises(InputError, match="limit of 16384"):
        windows(opened("tiny"), [saved(TEXT)], context=16385)


def test_a_chat_that_the_template_refuses_is_named_by_its_line(opened, saved):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    scorer = opened("spm", refusal + models.CHAT_TEMPLATE)
    with pytest.raises(InputError, match=r"input, line 2: .*no system"):
        windows(scorer, chat=[saved(f"{json.dumps(CHAT[1:])}\n{LINE}")])


def test_the_template_gets_its_variables_whatever_their_names(opened, saved):
    scorer = opened("spm", "{{ greeting }}" + models.CHAT_TEMPLATE.replace("<|im_end|>", "</s>"))
    variables = {"greeting": "Hello", "self": 1, "messages": [], "add_generation_prompt": True}
    built = corpus.build(scorer, [], files.find([saved(LINE)]), None, variables)
    text = scorer.detokenize(built.windows[-1].tokens[1:])
    assert text.startswith("Hello") and text.endswith("In Norway.</s>")


def test_a_chat_is_rendered_as_transformers_does_and_the_assistant_is_scored(opened, saved):
    scorer = opened("tiny")
    (window,) = windows(scorer, chat=[saved(LINE)])
    tokenizer = AutoTokenizer.from_pretrained(models.smol_folder())
    text = tokenizer.apply_chat_template(CHAT, chat_template=models.CHAT_TEMPLATE, tokenize=False)
    assert window.tokens.tolist() == oracle.encode(text.removesuffix("\n"))
    assert scored_runs(scorer, window) == ["In Japan.\u2028🦔<|im_end|>", "In Norway.<|im_end|>"]


def test_a_long_chat_loses_no_token_of_the_assistants_and_keeps_one_bos(opened, saved):
    scorer = opened("spm", "{{ bos_token }}" + models.CHAT_TEMPLATE.replace("<|im_end|>", "</s>"))
    (whole,), parts = (windows(scorer, chat=[saved(LINE)], context=n) for n in (None, 16))
    assert len(parts) > 1 and all(np.flatnonzero(w.tokens == 1).tolist() == [0] for w in parts)
    scored = np.concatenate([window.tokens[window.scored] for window in parts])
    assert scored.tolist() == whole.tokens[whole.scored].tolist()
    assert scored_runs(scorer, whole)[-1] == "In Norway.</s>"


def test_each_turn_keeps_the_reasoning_that_later_turns_drop(opened, saved):
    scorer = opened("thinker")
    thought = [m | {"reasoning_content": f"Hm {n}"} for n, m in enumerate(CHAT)]
    first, second = windows(scorer, chat=[saved(json.dumps(thought))])
    assert scored_runs(scorer, first) == ["Hm 2\n</think>\n\nIn Japan.\u2028🦔<|im_end|>"]
    assert scored_runs(scorer, second) == ["Hm 4\n</think>\n\nIn Norway.<|im_end|>"]
    assert "Hm 2" not in scorer.detokenize(second.tokens)


def test_a_tool_call_is_scored_and_its_result_is_not(opened, saved):
    call = {"type": "function", "function": {"name": "find", "arguments": '{"city": "Oslo"}'}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    messages = [CHAT[3], calling, {"role": "tool", "content": "59 north"}, CHAT[4]]
    scorer = opened("thinker")
    found = windows(scorer, chat=[saved(json.dumps(messages))])
    called, answered = (run for window in found for run in scored_runs(scorer, window))
    assert "<function=find>\n<parameter=city>\nOslo" in called and "59" not in called
    assert answered == "In Norway.<|im_end|>"


def test_chats_need_a_template_and_an_assistant(opened, saved):
    with pytest.raises(InputError, match="no chat template"):
        windows(opened("spm"), chat=[saved(LINE)])
    with pytest.raises(InputError, match="holds nothing to score"):
        windows(opened("tiny"), chat=[saved(json.dumps(CHAT[:2]))])
