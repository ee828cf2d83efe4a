"""What scoreproxy-compare makes of its arguments, texts and chats, before any model runs."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from scorer import InputError
from scorer.compare import arguments, chats, corpus, files
from scorer.compare.models import ModelArgument, parse_all
from scorer.library.bulk import BulkScorer
from tests.support import models, oracle
from tests.support.texts import STORY

TEXT = f"{STORY}\n\nΚαλημέρα, 東京, مرحبا\u2028🦔\nThe end."
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est 東京?"},
    {"role": "assistant", "content": "In Japan.\u2028🦔"},
    {"role": "user", "content": "And Oslo?"},
    {"role": "assistant", "content": "In Norway."},
]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]
LINE = json.dumps({"messages": CHAT}, ensure_ascii=False)


@pytest.fixture(scope="module")
def opened():
    scorers = {}

    def get(name, template=None):
        if name not in scorers:
            scorers[name] = BulkScorer(models.path(name), lazy=True)
        scorer = scorers[name]
        scorer.chat_template = template or scorer.vocabulary.chat_template
        return scorer

    yield get
    for scorer in scorers.values():
        scorer.close()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="input"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def windows(scorer, text=(), chat=(), context=None):
    built = corpus.build(scorer, files.find(text), files.find(chat), context, {})
    return [window for batch in built.batches() for window in batch]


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


@pytest.mark.parametrize(
    "content",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n"), TEXT + "\n", f"\n \n{TEXT}\n\n\n"],
    ids=["mark", "crlf", "last line end", "blank lines"],
)
def test_text_as_people_save_it(saved, content):
    assert files.read_prose(saved(content)) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\ntwo\ncaf\xe9", "line 3: this is not UTF-8"),
        ("text".encode("utf-16"), "line 1: this is not UTF-8"),
        ("text".encode("utf-16-le"), "line 1: a zero byte"),
        ("\ufeff \r\n", "is empty"),
        ("a", "holds nothing to score"),
    ],
)
def test_text_that_cannot_be_scored_is_named(opened, saved, content, message):
    with pytest.raises(InputError, match=f"input.*{message}"):
        windows(opened("tiny"), [saved(STORY, "good"), saved(content)])


def test_a_context_over_the_models_limit_is_refused(opened, saved):
    with pytest.raises(InputError, match="limit of 16384"):
        windows(opened("tiny"), [saved(TEXT)], context=16385)


def test_a_folder_gives_its_visible_files_once_and_in_order(saved, tmp_path):
    paths = [saved("x", name) for name in ("b.txt", "a/z.md", ".git/HEAD", ".DS_Store")]
    assert [file.name for file in files.find([tmp_path, paths[0]])] == ["a/z.md", "b.txt"]


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff\r\n{LINE}\r\n \r\n\r\n{LINE}\r\n\r\n",
        f"{json.dumps(CHAT)}\n{json.dumps(CHAT)}\n",
        json.dumps([CHAT, CHAT]),
        json.dumps([{"id": "x", "conversations": SHAREGPT}] * 2, indent=2),
        json.dumps([{"system": "Be brief.", "conversations": SHAREGPT[1:]}] * 2),
        json.dumps([[m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]] * 2),
    ],
    ids=["lines", "windows", "bare lines", "bare list", "sharegpt", "system apart", "parts"],
)
def test_chats_as_people_save_them(saved, content):
    assert [chat.messages for chat in chats.read(saved(content))] == [CHAT, CHAT]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-2], "this is not JSON"),
        ('{"text": "hello"}', "expected a chat"),
        ('[{"from": "narrator", "value": "x"}]', "unknown role 'narrator'"),
        ('[{"role": "user", "text": "x"}]', 'has no "content"'),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "media"),
        ('[{"role": "user", "content": "\\ud83e"}]', "surrogate"),
    ],
)
def test_a_bad_chat_is_named_by_its_line(saved, line, message):
    with pytest.raises(InputError, match=f"input, line 3: .*{message}"):
        list(chats.read(saved(f"{LINE}\r\n\r\n{line}\r\n{LINE}")))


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


def test_a_model_carries_settings_and_is_named_without_its_folders():
    model = ModelArgument.parse("/x/m.gguf:lora=/y/a.gguf:0.5,tensor-split=3,1:cache_type=q4_0")
    assert model.path == Path("/x/m.gguf")
    assert model.name == "m.gguf:lora=a.gguf:0.5,tensor-split=3,1:cache_type=q4_0"
    settings = {"lora": "/y/a.gguf:0.5", "tensor_split": "3,1", "cache_type": "q4_0"}
    assert dict(model.settings) == settings
    names = [model.name for model in parse_all(["a/m.gguf", "b/m.gguf", "c/n.gguf"])]
    assert names == ["a/m.gguf", "b/m.gguf", "n.gguf"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.gguf --text t.txt b.gguf", "name the models before"),
        ("a.gguf --text t.txt", "at least one candidate"),
        ("a.gguf b.gguf --text t.txt --limit 5", "only to --tasks"),
        ("a.gguf b.gguf --text t.txt --context 1", "at least 2"),
    ],
)
def test_a_wrong_command_line_says_what_to_change(capsys, words, message):
    with pytest.raises(SystemExit):
        arguments.parse(words.split())
    assert message in capsys.readouterr().err
