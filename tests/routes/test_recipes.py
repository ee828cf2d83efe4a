"""Runs the Python examples of docs/recipes.md unchanged."""

import math
import re
from pathlib import Path

import pytest

from support import models, oracle, servers
from support.chats import thinking

_PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
JUDGE, NAMED_JUDGE, CONFIDENCE, THINKING = re.findall(r"```python\n(.*?)```", _PAGE, re.S)


@pytest.fixture(scope="module")
def proxy():
    grammar = thinking("🦔", "No")
    with servers.pair(models.path("thinker"), "--grammar", grammar) as server:
        yield server


@pytest.fixture
def printed(proxy, capsys):
    def run(code):
        exec(code.replace("http://127.0.0.1:8081", proxy.url), {})
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("code", [JUDGE, NAMED_JUDGE], ids=["scored", "named"])
def test_a_judge_prints_the_share_of_yes(proxy, printed, code):
    chat = [{"role": "user", "content": "Is ice cold? Answer Yes or No."}]
    row = oracle.rows("tiny", proxy.ask("/tokenize", messages=chat)["tokens"])[-1]
    yes, no = (math.exp(row[token]) for word in ("Yes", "No") for token in oracle.encode(word))
    assert float(printed(code)[0].split()[0]) == pytest.approx(yes / (yes + no), abs=0.005)


def test_a_confidence_display_joins_a_character_and_marks_a_null(printed):
    first, *others = printed(CONFIDENCE)
    assert re.fullmatch(r" *\d+% '🦔'", first) and "   ? ''" in others


def test_a_thinking_model_is_scored_with_and_without_thinking(printed):
    scores, answer = printed(THINKING)
    assert scores.count("logprob") == 2
    assert "".join(re.findall(r"\('(\w*)', -\d", answer)) == "No"
