"""Where the values of a JSON answer lie, and which options its schema gives them."""

import json
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from scorer.errors import InputError
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.text import fields
from scorer.text.fields import JsonAnswer
from scorer.text.json_schemas import Schema
from scorer.text.prompts import Framing, encode_following
from support import models

pytestmark = pytest.mark.quick


class Size(Enum):
    ONE, TEN = 1, 10


class Cat(BaseModel):
    kind: Literal["cat"]
    sound: Literal["purr", "hiss"]


class Dog(BaseModel):
    kind: Literal["dog"]
    sound: Literal["bark", "growl"] | None
    pups: list["Dog"] = []


class Home(BaseModel):
    pets: list[Cat | Dog]
    sizes: tuple[Size, bool]
    notes: dict[str, Literal["a"] | int]


HOME = Home.model_json_schema()
PUP = {"kind": "dog", "sound": None}
ANSWER = {
    "pets": [{"kind": "dog", "sound": "bark", "pups": [PUP]}, {"kind": "cat", "sound": "hiss"}],
    "sizes": [1, False],
    "notes": {"a/b~": "a", "東京": 12},
}


@pytest.fixture(scope="module", params=["gpt-2", "llama-spm"])
def tokenizer(request):
    return LlamaTokenizer(ScorerOptions.of(str(models.vocabulary(request.param)), ScorerSettings()))


def plan(tokenizer, schema, content, before="", ids=None, ends=True):
    ids = ids or encode_following(tokenizer, before + content, False)
    ids += [tokenizer.vocabulary.eos] * ends
    found = fields.plan(tokenizer, Framing(4096, None), schema, JsonAnswer([5], ids, content), 256)
    return ids, {field.value.path: field for field in found}


def spelt(tokenizer, ids):
    return b"".join(tokenizer.vocabulary.pieces[token] for token in ids).decode()


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_each_value_has_the_options_that_its_place_allows(tokenizer, layout):
    text = json.dumps(ANSWER, ensure_ascii=False, **layout)
    ids, found = plan(tokenizer, HOME, text, before=f"Perhaps {text}? Yes.\n```json\n")
    assert {path: field.value.options for path, field in found.items()} == {
        "/pets/0/kind": ["cat", "dog"],
        "/pets/0/sound": ["bark", "growl", None],
        "/pets/0/pups/0/kind": ["dog"],
        "/pets/0/pups/0/sound": ["bark", "growl", None],
        "/pets/1/kind": ["cat", "dog"],
        "/pets/1/sound": ["purr", "hiss"],
        "/sizes/0": [1, 10],
        "/sizes/1": [True, False],
        "/notes/a~1b~0": None,
        "/notes/東京": None,
    }
    for field in found.values():
        own = spelt(tokenizer, ids[field.tokens.start : field.tokens.stop])
        ending = json.dumps(field.value.value).removeprefix('"')
        assert ending in own and "```" in spelt(tokenizer, ids[: field.tokens.start])
        if field.plan:  # the chosen option goes on as the reply did, and through its last token
            label = field.plan.labels[field.value.options.index(field.value.value)]
            context = field.plan.spans[0].tokens[1 : field.plan.prompt_tokens].tolist()
            assert [*context, *label] == ids[: field.tokens.stop]


def test_options_have_their_usual_tokens_even_if_the_reply_does_not(tokenizer):
    schema, text = {"properties": {"a": {"enum": ["bill", "billing"]}}}, '{"a": "billing"}'
    letters = [token for letter in text for token in encode_following(tokenizer, letter, False)]
    made = plan(tokenizer, schema, text, ids=letters)[1]["/a"].plan
    assert [spelt(tokenizer, label) for label in made.labels] == ['bill"}', 'billing"}']
    assert len(made.labels[1]) < 4


def test_a_value_that_is_cut_off_is_left_out_and_a_bare_one_ends_in_the_end_token(tokenizer):
    for cut in ('{"a": "x", "b": 1', '{"a": "x", "b": "y', '```json\n{"a": "x", "b'):
        assert [*plan(tokenizer, {}, cut, ends=False)[1]] == ["/a"]
    made = plan(tokenizer, {"enum": [1, 10]}, "1")[1][""].plan
    assert [label[-1] for label in made.labels] == [tokenizer.vocabulary.eos] * 2
    assert plan(tokenizer, {"enum": [1, 10]}, "1", ends=False)[1][""][1:] == (None, None)
    assert plan(tokenizer, {}, '{"a": 1}', ids=[9])[1]["/a"].tokens is None


def nested(depth):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(depth)}
    return {"$defs": links | {str(depth): {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "phrase"),
    [
        ({"items": {"enum": [*range(257)]}}, "257 options, but limits.logprobs is 256"),
        (nested(16), "deeper than 32"),
        ({"properties": {str(n): {} for n in range(5001)}}, "more than 5000 parts"),
        ({"$ref": "#/$defs/a"}, "nothing at"),
        ({"$ref": "other.json"}, "into the JSON schema itself"),
    ],
)
def test_a_schema_past_a_limit_is_refused(schema, phrase):
    Schema(HOME).check(256)
    Schema(nested(15)).check(256)
    with pytest.raises(InputError, match=phrase):
        Schema(schema).check(256)
