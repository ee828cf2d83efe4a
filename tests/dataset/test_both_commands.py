"""scoreproxy-score and scoreproxy-compare take the same tokens from the same row."""

import pytest

from scorer import Scorer
from scorer.compare.inputs import building
from scorer.reader import files
from support import models
from support.datasets import load, save, score, scored

Q, Q2 = ({"role": "user", "content": text} for text in ("Pick a number", "And its double?"))
A, B = ({"role": "assistant", "content": text} for text in ("7", "14"))
ROWS = {
    "text": {"text": "\n Owls\r\nhunt \n"},
    "history": {"prompt": "Its double?", "completion": "14", "history": [["A number", "7"]]},
    "alpaca": {"instruction": "Translate.", "input": "Good morning", "output": "Bonjour"},
    "weight": {"system": "Count.", "messages": [Q, A | {"weight": 0}, Q2, B]},
    "turns": {"conversations": [Q, A, Q2, B]},
    "implicit": {"chosen": [Q, A, Q2, B], "rejected": [Q, A, Q2, A]},
    "variables": {"messages": [Q, A], "chat_template_kwargs": {"end": "!"}},
}


@pytest.fixture(scope="module")
def scorer():
    template = models.CHAT_TEMPLATE.replace("m.content }}", "m.content }}{{ end }}")
    with Scorer(models.path("tiny"), threads=1, add_bos=True, chat_template=template) as scorer:
        yield scorer


@pytest.mark.parametrize("name", ROWS)
def test_the_same_tokens_after_the_same_context(scorer, tmp_path, name):
    found = files.find([save(tmp_path / "rows.jsonl", [ROWS[name]])])
    builder = building.Builder(
        scorer, building.Inputs(**{"texts" if name == "text" else "chats": found})
    )
    builder.add_files()
    ((ids, is_scored, *_),) = builder.corpus.windows
    (whole,) = scorer.score([(ids[:1], ids[1:])], top=0)
    theirs = [token for token, counts in zip(whole.tokens, is_scored[1:], strict=True) if counts]
    (row,) = scored(scorer, [ROWS[name]], tokens=True)
    ours = row.get("tokens") or row["chosen_tokens"]
    assert [token["id"] for token in ours] == [token.id for token in theirs]
    assert [t["logprob"] for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-3)


def test_whatever_plays_no_part_in_a_score_is_named(tmp_path):
    rows = [{"messages": [Q, A], "passage": "Owls"}, {"messages": [Q, A | {"reasoning": "Hm"}]}]
    done = score(models.path("tiny"), save(tmp_path / "in.jsonl", rows), "-o", tmp_path / "o.jsonl")
    first, second = load(tmp_path / "o.jsonl")
    assert 'These columns play no part: "passage".' in done.said and "caveat" not in first
    assert second["caveat"] == "reasoning that the template drops, so that is not scored"
