"""vLLM's fields that constrain a reply. llama-server would ignore them, so we translate them."""

import re
from typing import Annotated, Any, Self

import orjson
from pydantic import ConfigDict, model_validator

from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.label_schemas import NotEmpty, refused
from proxy.http.schemas import Fields, about
from proxy.routes.exchange import Exchange
from scorer.tasks import in_thread
from scorer.text import thinking
from scorer.text.templates import Chat

FIELDS = ("structured_outputs", "guided_choice", "guided_json", "guided_grammar", "guided_regex")
_NO_REGEX = refused("llama-server takes no regular expression; write it as a grammar")
_SPECIAL = re.compile(r'["\\\x00-\x1f\x7f]')


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")

    choice: Annotated[list[str], NotEmpty] | None = about(None, "The reply is one of these.")
    json_schema: dict[str, Any] | str | None = about(None, "A JSON schema.", alias="json")
    json_object: bool | None = None
    grammar: str | None = about(None, "In GBNF.")
    regex: Annotated[None, _NO_REGEX] = None
    disable_fallback: bool | None = None

    @property
    def given(self) -> list[tuple[str, Any]]:
        kinds = {"choice": self.choice, "json": self.json_schema, "grammar": self.grammar}
        return [*kinds.items(), ("json", {} if self.json_object else None)]


class Constraints(Fields):
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_choice: Annotated[list[str], NotEmpty] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_grammar: str | None = None
    guided_regex: Annotated[None, _NO_REGEX] = None

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if len(self.given) > 1:
            raise ValueError("a reply can have only one constraint")
        return self

    @property
    def given(self) -> list[tuple[str, Any]]:
        own = {
            "choice": self.guided_choice,
            "json": self.guided_json,
            "grammar": self.guided_grammar,
        }
        return [one for one in (*self.structured_outputs.given, *own.items()) if one[1] is not None]


async def translate(exchange: Exchange, fields: Json, is_chat: bool) -> Json:
    """Returns the request's fields, which the exchange then holds too."""
    if not any(fields.get(name) for name in FIELDS):
        return fields
    given, changes = (await exchange.parse(Constraints)).given, dict[str, Any]()
    for kind, value in given:
        for name in ("grammar", "json_schema", "response_format"):
            if fields.get(name) and fields[name] != {"type": "text"}:
                raise ApiError(400, f"a reply can have only one constraint; leave out {name}", name)
        changes = await (await exchange.body()).compute(_translated, kind, value)
        if is_chat and "grammar" in changes:
            changes["chat_template_kwargs"] = await _without_thinking(exchange, fields)
    kept = {name: value for name, value in fields.items() if name not in FIELDS}
    return await exchange.replace_fields(kept | changes)


def _translated(kind: str, value: Any) -> Json:
    if kind == "choice":
        literals = (_SPECIAL.sub(lambda found: f"\\x{ord(found[0]):02X}", text) for text in value)
        return {"grammar": "root ::= " + " | ".join(f'"{text}"' for text in literals)}
    if kind == "grammar":
        return {"grammar": value}
    try:
        return {"json_schema": orjson.loads(value) if isinstance(value, str) else value}
    except ValueError as error:
        raise ApiError(400, f"the JSON schema is not valid JSON: {error}") from None


async def _without_thinking(exchange: Exchange, fields: Json) -> Json:
    """A grammar applies from the first token on, so the answer would be taken for reasoning."""
    given = fields.get("chat_template_kwargs")
    variables = given if isinstance(given, dict) else {}
    headers = await in_thread(thinking.headers, (await exchange.admit()).chat_template, {}, {})
    if (
        thinking.is_on(variables)
        or thinking.missing(headers)
        or thinking.ends_in_thinking(headers[0])
    ):
        raise ApiError(
            400,
            "a choice or a grammar leaves this model no room to think. Ask with response_format "
            "and a JSON schema that has an enum",
            "structured_outputs",
        )
    return dict(thinking.turned_off(Chat([], variables=variables)).variables)
