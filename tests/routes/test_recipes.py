"""Runs the Python examples of docs/recipes.md unchanged."""

import ast
import math
import re
from pathlib import Path

import pytest
from scipy.special import softmax

from support import models, oracle, servers
from support.chats import thinking

_PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
CLASSIFIER, FIELDS, JUDGE, NAMED_JUDGE, CONFIDENCE, THINKING = re.findall(
    r"```python\n(.*?)```", _PAGE, re.S
)
CHAT = [{"role": "user", "content": "Is ice cold? Answer Yes or No."}]


@pytest.fixture(scope="module")
def proxy():
    grammar = thinking("🦔", "No")
    with servers.pair(models.path("thinker"), "--grammar", grammar) as server:
        yield server


@pytest.fixture
def printed(proxy, capsys):
    def run(code):
        code = code.replace('"model.gguf"', f"{str(models.path('thinker'))!r}, threads=1")
        exec(code.replace("http://127.0.0.1:8081", proxy.url), {})
        return capsys.readouterr().out.splitlines()

    return run


def share_of_yes(prompt):
    row = oracle.rows("tiny", prompt)[-1]
    yes, no = (math.exp(row[token]) for word in ("Yes", "No") for token in oracle.encode(word))
    return pytest.approx(yes / (yes + no), abs=0.005)


def test_a_classifier_prints_the_likeliest_team(tiny, capsys):
    exec(CLASSIFIER.replace("http://127.0.0.1:8081", tiny.url), names := {})
    prompt = oracle.encode(names["prompts"][0])
    wholes = (prompt + oracle.encode(f" {team}") for team in names["teams"])
    shares = softmax([oracle.scores("tiny", ids)[len(prompt) - 1 :].sum() for ids in wholes])
    share, team, *_ = capsys.readouterr().out.split()
    assert (float(share), team) == (
        pytest.approx(max(shares), abs=0.005),
        names["teams"][shares.argmax()] + ",",
    )


def test_a_json_field_prints_the_share_of_each_option(tiny, capsys):
    exec(FIELDS.replace("http://127.0.0.1:8081", tiny.url), {"__name__": "recipe"})
    lines = dict(line.split(" ", 1) for line in capsys.readouterr().out.splitlines())
    team, urgent = (ast.literal_eval(lines[path]) for path in ("/team", "/urgent"))
    assert ([*team], [*urgent]) == (["billing", "shipping", "refunds"], [True, False])
    assert [sum(team.values()), sum(urgent.values())] == pytest.approx([1, 1])


def test_a_judge_prints_the_share_of_yes(proxy, printed):
    # A label is tokenized with its prompt, which splits this template's closing line breaks.
    answered = [*CHAT, {"role": "assistant", "content": "Yes"}]
    *prompt, _ = proxy.ask("/tokenize", messages=answered)["tokens"]
    assert float(printed(JUDGE)[0].split()[0]) == share_of_yes(prompt)


def test_a_judge_that_names_its_tokens_prints_the_share_of_yes(proxy, printed):
    prompt = proxy.ask("/tokenize", messages=CHAT)["tokens"]
    assert float(printed(NAMED_JUDGE)[0].split()[0]) == share_of_yes(prompt)


def test_a_confidence_display_joins_a_character_and_marks_a_null(printed):
    first, *others = printed(CONFIDENCE)
    assert re.fullmatch(r" *\d+% '🦔'", first) and "   ? ''" in others


def test_a_thinking_models_answer_is_scored_after_its_reasoning(printed):
    (answer,) = printed(THINKING)
    assert "".join(re.findall(r"\('(\w*)', -\d", answer)) == "No"
