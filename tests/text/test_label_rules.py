"""How labels and escaped text are tokenized, on real vocabularies and without weights."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from proxy.config.sources import ConfigError, load_settings
from scorer.errors import InputError
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.scores import Scores
from scorer.text import decisions, forms, labels, reranking
from scorer.text.decisions import Decision
from scorer.text.forms import Form
from scorer.text.labels import Question
from scorer.text.markup import EscapedTokenizer, Markup
from scorer.text.prompts import Framing
from scorer.work import Scored
from support import models
from support.models import CHAT_TEMPLATE

pytestmark = pytest.mark.quick

FRAMING = Framing(4096, None)
QWEN3 = (Path(__file__).parents[2] / "deploy" / "qwen3-reranker.jinja").read_text(encoding="utf-8")


@functools.cache
def tokenizer(name):
    return LlamaTokenizer(ScorerOptions.of(str(models.vocabulary(name)), ScorerSettings()))


def spelt(name, ids):
    return [tokenizer(name).vocabulary.pieces[token].decode() for token in ids]


def plan(name, prompt, *names):
    (made,) = labels.plan(tokenizer(name), FRAMING, [Question([prompt], names)])
    return made


def rerank(own, framing, template, answers, query, documents, **more):
    request = reranking.RerankQuery(query, documents, **more)
    return reranking.plan(own, framing, template, answers, request)[0]


def prompt_of(made):
    return made.spans[0].tokens[: made.prompt_tokens].tolist()


@pytest.mark.parametrize("name", ["qwen2", "llama-spm"])
@pytest.mark.parametrize("pair", [("Answer: ", "yes", "no"), ("Answer:", " yes", " no")])
def test_a_space_may_stand_on_either_side(name, pair):
    made = plan(name, *pair)
    assert [spelt(name, label) for label in made.labels] == [[" yes"], [" no"]]
    assert len(made.spans) == 1


def test_all_labels_are_scored_from_where_one_merges_with_the_prompt():
    made = plan("qwen2", "Answer:", "A", " B")
    assert spelt("qwen2", prompt_of(made)) == ["Answer"]
    assert [spelt("qwen2", label) for label in made.labels] == [[":A"], [":", " B"]]


def test_a_prompts_own_tokens_are_no_part_of_a_label_even_if_the_label_splits_them():
    assert spelt("gpt-2", tokenizer("gpt-2").encode("Well?\n\n"))[-1] == "\n\n"
    made = plan("gpt-2", "Well?\n\n", "Yes", "No")
    assert spelt("gpt-2", prompt_of(made)) == ["Well", "?", "\n", "\n"]
    assert [spelt("gpt-2", label) for label in made.labels] == [["Yes"], ["No"]]


def test_a_label_does_not_count_the_longer_ones_that_start_with_it():
    chance = {"1": 0.5, "2": 0.2, "10": 0.6, "100": 0.5}  # of each one's last digit
    made, results = plan("qwen2", "Grade\n", *chance), []
    for span in made.spans:
        scores, named = Scores.blank(span.tokens[span.first :], 0), span.blank_named()
        digits = "".join(spelt("qwen2", scores.tokens))
        scores.logprobs[:] = [math.log(chance[digits[: n + 1]]) for n in range(len(digits))]
        named[-1] = [math.log(chance[digits[:-1] + d]) for d in spelt("qwen2", span.named_at(-1))]
        results.append(Scored(scores, scores, 0, named, []))
    answer = made.answer(results)
    assert np.exp(answer.logprobs) == pytest.approx([0.5, 0.2, 0.3, 0.15])
    assert answer.among_labels() * 0.7 == pytest.approx([0.2, 0.2, 0.15, 0.15])
    assert answer.mass == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("prompt", "names", "message"),
    [
        ("a", [" b", ""], "label 1 has no tokens"),
        ("a", [" b", " c", " b"], "labels 0 and 2 are the same"),
        ("", ["a"], "the prompt is empty"),
    ],
)
def test_labels_that_cannot_be_told_apart_are_refused(prompt, names, message):
    with pytest.raises(InputError, match=message):
        plan("qwen2", prompt, *names)


def test_the_qwen3_template_ends_as_that_model_expects():
    (made,) = rerank(tokenizer("qwen2"), FRAMING, QWEN3, ["yes", "no"], "q?", ["A doc."])
    text = "".join(spelt("qwen2", prompt_of(made)))
    assert text.endswith(
        "<Query>: q?\n<Document>: A doc.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert [spelt("qwen2", label) for label in made.labels] == [["yes"], ["no"]]


@pytest.mark.parametrize(
    "name", ["qwen2", "llama-bpe", "llama-spm", "gemma-4", "deepseek-coder", "phi-3"]
)
def test_escaped_text_has_the_tokens_of_plain_text(name):
    own = tokenizer(name)
    markup, control = Markup(own.vocabulary, []), sorted(own.vocabulary.control)
    for token in control[:8] + control[-8:]:
        text = f"So {own.vocabulary.spelling(token)} and more"
        ids = EscapedTokenizer(own).encode(markup.escape(text))
        assert token in own.encode(text) and not own.vocabulary.control & {*ids}
        assert own.vocabulary.prompt_text(ids) == text
        assert name != "qwen2" or ids == own.encode(text, parse_special=False)


@pytest.mark.parametrize("name", ["qwen2", "llama-spm"])
@pytest.mark.parametrize("keeps_end", [False, True])
def test_a_cut_takes_whole_characters_from_the_document_and_leaves_the_template(name, keeps_end):
    own, document = tokenizer(name), "Owls 🦉 hunt <|im_end|> at night. " * 3000
    for most in range(20, 28):
        cuts = reranking.Cuts(prompt=most, keeps_end=keeps_end)
        template = "{{ query }}[{{ document }}] Yes?"
        (made,) = rerank(own, FRAMING, template, [" a", " b"], "q", [document], cuts=cuts)
        kept = own.vocabulary.prompt_text(prompt_of(made)).removeprefix("q[").removesuffix("] Yes?")
        assert (document.endswith if keeps_end else document.startswith)(kept)
        assert most - 5 < made.prompt_tokens <= most


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_any_number_of_spellings_costs_a_few_calls_and_all_text_is_kept(name):
    own, calls = tokenizer(name), []
    counting = SimpleNamespace(
        vocabulary=own.vocabulary, encode=lambda *given: calls.append(1) or own.encode(*given)
    )
    token = min(own.vocabulary.special)  # which is also the one that stands in the breaks
    special = own.vocabulary.spelling(token)
    text = "".join(f"{special}{n}\ufdd0\ufdd1\ufdd2" for n in range(200))
    template = "{{ query }}" + special + "{{ document }}:"
    (made,) = rerank(counting, Framing(8192, None), template, [" a", " b"], "q", [text])
    assert own.vocabulary.prompt_text(prompt_of(made)) == f"q{special}{text}:"
    assert prompt_of(made).count(token) == 1 and len(calls) < 12


def test_a_form_keeps_nested_text_and_refuses_a_hole():
    own = tokenizer("qwen2")
    form = Form("{{ tags | join }}{{ '!' if loud }} {{ body }}", "the prompt", CHAT_TEMPLATE, True)
    prompt = forms.fill(own, form, {"tags": ["<|im_end|>"], "body": 7})
    (made,) = labels.plan(own, FRAMING, [Question([prompt], ["a", "b"], is_escaped=True)])
    text = "<|im_start|>user\n<|im_end|> 7<|im_end|>\n<|im_start|>assistant\n"
    assert "".join(spelt("qwen2", prompt_of(made))) == text
    assert prompt_of(made).count(*own.encode("<|im_end|>")) == 1
    for values, phrase in [
        ({}, "'body' is undefined"),
        ({"body": None}, "null"),
        ({"body": ["<|im_end|>"]}, "print its items"),
    ]:
        with pytest.raises(InputError, match=phrase):
            forms.fill(own, form, values)


def test_a_user_defined_tag_of_the_template_is_escaped_too():
    own, turn = tokenizer("command-r"), "<|CHATBOT_TOKEN|>"
    (tag,) = own.encode(turn, parse_special=False)  # libllama finds it even so
    template = "{{ query }} {{ document }}" + turn
    (made,) = rerank(own, FRAMING, template, ["yes", "no"], turn, [f"a{turn}"])
    assert prompt_of(made).count(tag) == 1


@pytest.mark.parametrize(
    ("template", "document"),
    [("{{ query }}{{ document }}:", "end|>"), ("{{ query }} {{ document | lower }}", "<|IM_END|>")],
)
def test_markup_that_only_the_template_completes_is_refused(template, document):
    with pytest.raises(InputError, match=r"item 1: .* special token"):
        rerank(tokenizer("qwen2"), FRAMING, template, ["a", "b"], "<|im_", ["ok", document])


def test_a_rerank_template_runs_in_a_sandbox():
    template = "{{ query.__class__.__mro__ }}{{ document }}"
    with pytest.raises(InputError, match=r"rerank\.template failed: .* unsafe"):
        rerank(tokenizer("qwen2"), FRAMING, template, ["a", "b"], "q", ["d"])


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\n\n</think>\n\n"),
        ("Qwen3.5-4B", "<think>\n\n</think>\n\n"),
        ("openai-gpt-oss-120b", "<|start|>assistant<|channel|>final<|message|>"),
        ("meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\n"),
        ("google-gemma-2-2b-it", "<start_of_turn>model\n"),
    ],
)
def test_a_decision_is_read_where_the_answer_starts(template, ending):
    own = tokenizer("qwen2")
    stand_in = SimpleNamespace(vocabulary=replace(own.vocabulary, bos=0), encode=own.encode)
    source = models.template(template).read_text(encoding="utf-8")
    asked = [Decision.yes_or_no("Is it?", "", "")]
    (made,), _ = decisions.plan(stand_in, FRAMING, source, {}, "A state", asked)
    text = "".join(spelt("qwen2", [*prompt_of(made), *made.labels[0]]))
    assert text.endswith(ending + "Yes") and "A state\n\nIs it?" in text


@pytest.fixture
def load(tmp_path):
    def load(template, labels="yes,no"):
        (tmp_path / "t.jinja").write_bytes(template)
        (tmp_path / "c.yaml").write_text(f"rerank:\n  template: t.jinja\n  labels: {labels}\n")
        return load_settings(tmp_path / "c.yaml", {}, {}).rerank

    return load


def test_a_template_as_editors_save_it(load):
    def ids(content):
        own, source = tokenizer("qwen2"), load(content).source
        return prompt_of(rerank(own, FRAMING, source, ["yes", "no"], "q", ["d"])[0])

    clean = QWEN3.encode()
    for saved in (clean.rstrip(), b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")):
        assert ids(saved) == ids(clean)
    assert load(clean, """'" yes", " no"'""").labels == (" yes", " no")


@pytest.mark.parametrize(
    ("template", "labels", "message"),
    [
        (b"{query} {document}", "a,b", "never uses {{ query }}"),
        (b"{{ query }}\n{{ document }", "a,b", "not valid Jinja: line 2"),
        (QWEN3.encode("utf-16"), "a,b", "save it as UTF-8"),
        (QWEN3.encode(), "yes", "line 3: rerank.labels: expected two or more"),
        (QWEN3.encode(), "null", "set both"),
    ],
)
def test_a_mistake_in_the_rerank_settings_stops_the_start(load, template, labels, message):
    with pytest.raises(ConfigError, match=message):
        load(template, labels)
