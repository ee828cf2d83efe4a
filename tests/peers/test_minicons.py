"""Word scores against minicons, on the same weights in Transformers."""

import json

import pytest

from scorer import Scorer
from support import models, oracle, peers

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

TEXTS = [
    "The keys to the cabinet are on the table",
    "Unbelievably, the flamingos weren't hungry.",
    'She paid $12.50, and said "thanks"!',
    "Word",
]
# minicons' other call, `word_score`, fails to group these tokenizers' tokens and returns them.
PROGRAM = """
import json, sys, torch
from minicons import scorer
model = scorer.IncrementalLMScorer(sys.argv[1], "cpu", dtype=torch.float32)
adds_bos, texts = json.load(open("texts.json"))
results = [
    [model.word_score_tokenized(text, str.split, correction, adds_bos)[0] for text in texts]
    for correction in (False, True)
]
json.dump(results, open("results.json", "w"))
"""


@pytest.mark.parametrize(("name", "adds_bos"), [("smol", True), ("spm", False)])
def test_words_equal_minicons_with_and_without_the_correction(twin, tmp_path, name, adds_bos):
    (tmp_path / "texts.json").write_text(json.dumps([adds_bos, TEXTS]))
    (tmp_path / "program.py").write_text(PROGRAM)
    peers.run("minicons", f"python program.py '{twin(name)}'", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results[0] != results[1]
    with Scorer(models.path(name), threads=1) as scorer:
        for correction, found in zip((False, True), results, strict=True):
            for text, theirs in zip(TEXTS, found, strict=True):
                ours = scorer.score_words(text, bow_correction=correction)
                assert [word.text for word in ours] == [word for word, _ in theirs]
                oracle.assert_close([word.logprob for word in ours], [x for _, x in theirs])
