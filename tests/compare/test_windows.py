"""The windows that scoreproxy-compare cuts from texts and chats, with real tokenizers."""

import copy
import functools
import json
from contextlib import ExitStack

import numpy as np
import pytest

from scorer import InputError
from scorer.compare.inputs.building import Builder, Inputs
from scorer.library.scorer import Scorer
from scorer.reader import files
from support import models, oracle
from support.compare import CHAT, LINE, TEXT


@pytest.fixture(scope="module")
def opened():
    with ExitStack() as stack:

        @functools.cache
        def loaded(name):
            return stack.enter_context(Scorer(models.path(name), lazy=True))

        def get(name, template=None):
            scorer = copy.copy(loaded(name))  # so that each template needs no process of its own
            scorer.chat_template = template or scorer.chat_template
            return scorer

        yield get


@pytest.fixture
def saved(tmp_path):
    def save(content, name="input"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return save


def build(scorer, text=(), chat=(), **options):
    builder = Builder(scorer, Inputs(files.find(text), files.find(chat), **options))
    builder.add_files()
    return builder.corpus


def windows(*inputs, **options):
    return build(*inputs, **options).windows


def plain(found):
    return [(w.tokens.tolist(), w.scored.tolist(), w.unit) for w in found]


def rows(*values):
    return "\n".join(map(json.dumps, values))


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
        windows(scorer, chat=[file := saved(f"{json.dumps(CHAT[1:])}\n{LINE}")])
    built = build(scorer, chat=[file], skips_bad_rows=True)
    assert {window.unit for window in built.windows} == {0}
    assert "1 of 2 chats cannot be read or rendered" in built.notes[0]


def test_the_template_gets_its_variables_whatever_their_names(opened, saved):
    scorer = opened("spm", "{{ greeting }}" + models.CHAT_TEMPLATE.replace("<|im_end|>", "</s>"))
    variables = {"greeting": "Hello", "self": 1, "messages": [], "add_generation_prompt": True}
    built = build(scorer, chat=[saved(LINE)], variables=variables)
    text = scorer.detokenize(built.windows[-1].tokens[1:])
    assert text.startswith("Hello") and text.endswith("In Norway.</s>")


def test_a_chat_is_rendered_as_transformers_does_and_the_assistant_is_scored(opened, saved):
    scorer = opened("tiny")
    (window,) = windows(scorer, chat=[saved(LINE)])
    tokenizer = oracle._tokenizer()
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


def test_rows_give_the_windows_that_files_do_and_none_of_their_syntax(opened, saved, tmp_path):
    texts, scorer = [TEXT, TEXT[:300], TEXT[100:]], opened("tiny")
    for number, text in enumerate(texts):
        saved(text, f"folder/{number}.txt")
    file = saved(rows(*({"text": text} for text in [*texts, "a"])), "rows.jsonl")
    for chunks in (6, None):
        built = build(scorer, [file], context=50, chunks=chunks)
        from_files = windows(scorer, [tmp_path / "folder"], context=50, chunks=chunks)
        assert plain(built.windows) == plain(from_files)
    assert "1 of 4 rows hold a single token" in built.notes[0]


@pytest.mark.parametrize("name", ["tiny", "spm"])
def test_chunks_takes_the_first_windows_and_reads_no_further(opened, saved, name):
    scorer, long = opened(name), saved(TEXT * 2000 + "\0", "long")
    built = build(scorer, [long], context=20, chunks=3)
    assert plain(built.windows) == plain(windows(scorer, [saved(TEXT)], context=20))[:3]
    assert built.notes == ["long: --chunks stops after 3 windows."]
    assert TEXT.startswith(built.sources.texts[-1].text)


def test_chunks_takes_the_first_chats(opened, saved):
    assert len(windows(opened("tiny"), chat=[saved(f"{LINE}\n{LINE}\nbad")], chunks=2)) == 2


def test_a_data_sets_card_is_named_and_not_scored(opened, saved, tmp_path):
    saved("# The card", "README.md"), saved(rows({"text": TEXT}), "train.jsonl")
    built = build(opened("tiny"), [tmp_path])
    assert built.files == ["train.jsonl"] and "left out: README.md" in built.notes[0]


CALL = {"type": "function", "function": {"name": "find", "arguments": {"city": "Oslo"}}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]


def test_answers_that_the_template_drops_are_not_scored_by_their_end_token(opened, saved):
    scorer, dropped = opened("tiny"), [CHAT[3], CALLING]
    with pytest.raises(InputError, match="6 of 6 chats have answers that the template does not"):
        windows(scorer, chat=[saved(rows(*[dropped] * 6))])
    built = build(scorer, chat=[saved(rows(CHAT[3:], dropped))])
    assert [scored_runs(scorer, window) for window in built.windows] == [["In Norway.<|im_end|>"]]
    assert "1 of 2 chats have tool calls that the template drops" in built.notes[0]


THOUGHT = CHAT[4] | {"content": "<think>Hm</think>In Norway."}
AFTER_THOUGHT = models.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("template", "row", "note"),
    [
        (None, [CHAT[3], CHAT[4] | {"reasoning_content": "Hm"}], "have reasoning that"),
        (None, [CHAT[3], CHAT[4] | {"thinking": "Hm"}], "have reasoning that"),
        (AFTER_THOUGHT, [CHAT[3], THOUGHT], "have reasoning that"),
        (None, [CHAT[3], CHAT[4] | {"tool_calls": [CALL]}], "have tool calls that"),
        (None, [CHAT[3], CHAT[4] | {"plan": "Hm"}], "have a field 'plan' in an answer that"),
        (None, {"messages": CHAT, "tools": TOOLS}, "have tool definitions that"),
        (None, CHAT[:4], "end with user messages"),
        (None, {"prompt": "Hi.", "completion": ""}, "are empty, and are left out"),
    ],
    ids=range(8),
)
def test_each_part_that_is_left_out_is_counted_and_named(opened, saved, template, row, note):
    (found,) = build(opened("tiny", template), chat=[saved(rows(CHAT[1:], row, row))]).notes
    assert found.startswith(f"input: 2 of 3 chats {note}") and found.endswith("is line 2.")


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_a_template_that_renders_everything_gives_no_note(opened, saved, name):
    result = {"role": "tool", "content": "59 north"}
    messages = [*CHAT[:2], THOUGHT, CHAT[3], CALLING, result, CHAT[4] | {"reasoning": "So"}]
    scorer = opened("thinker", models.template(name).read_text(encoding="utf-8"))
    assert not build(scorer, chat=[saved(rows({"messages": messages, "tools": TOOLS}))]).notes


def test_padded_or_encoded_arguments_give_the_tokens_of_the_object(opened, saved):
    def tokens(arguments):
        call = {"function": {"name": "find", "arguments": arguments}}
        chat = saved(rows([CHAT[3], CALLING | {"tool_calls": [call]}]))
        return plain(windows(opened("thinker"), chat=[chat]))

    given = {"city": "Oslo"}
    assert tokens(given | {"day": None}) == tokens(json.dumps(json.dumps(given))) == tokens(given)
