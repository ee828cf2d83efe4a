"""A Responses request, and its translation into a chat request, as llama-server does it."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from proxy.http.bodies import Json
from proxy.http.schemas import Count, Fields

_NEEDS = {
    "message": ("role", "content"),
    "reasoning": ("content",),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class Part(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None

    def as_chat(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": {"url": self.image_url}}
        if self.type == "refusal":
            return {"type": "refusal", "refusal": self.refusal}
        return {"type": "text", "text": self.text}


class InputItem(Fields):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in _NEEDS[self.type]:
            if getattr(self, name) is None:
                raise ValueError(f"an item of type {self.type} needs {name}")
        return self

    @property
    def parts(self) -> list[Json]:
        source = self.output if self.content is None else self.content
        if isinstance(source, str):
            return [{"type": "text", "text": source}]
        return [part.as_chat() for part in source or ()]

    def add_to(self, message: Json) -> None:
        if self.type == "message":
            message["content"] += self.parts
        elif self.type == "reasoning":
            message["reasoning_content"] = "".join(part.get("text", "") for part in self.parts)
        else:
            function = {"arguments": self.arguments, "name": self.name}
            call = {"function": function, "id": self.call_id, "type": "function"}
            message.setdefault("tool_calls", []).append(call)


class Tool(Fields, extra="allow"):
    type: str

    def as_chat(self) -> Json:
        function = dict(self.model_extra or {})
        function.setdefault("strict", True)  # the default of a Response, but not of a chat
        return {"type": "function", "function": function}


class ResponsesRequest(Fields):
    input: list[InputItem]
    instructions: str | None = None
    previous_response_id: str = ""
    max_output_tokens: Count | None = None
    top_logprobs: Count = 0
    n_probs: Count = 0
    tools: list[Tool] = Field([])
    reasoning: Json = Field({})
    text: Json = Field({})
    extra_params: Json = Field({})

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _listed(cls, value: object) -> object:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("previous_response_id")
    @classmethod
    def _is_stateless(cls, value: str) -> str:
        if value:
            raise ValueError("llama-server keeps no responses; send the whole conversation")
        return value

    def as_chat(self, fields: Json) -> Json:
        """`fields` is the whole body. Those that this class does not read are passed on."""
        chat = {k: v for k, v in fields.items() if k not in ResponsesRequest.model_fields}
        chat["messages"] = self._messages()
        if functions := [tool.as_chat() for tool in self.tools if tool.type == "function"]:
            chat["tools"] = functions
        if self.max_output_tokens is not None:
            chat["max_tokens"] = self.max_output_tokens
        if self.reasoning.get("effort"):
            chat["reasoning_effort"] = self.reasoning["effort"]
        if isinstance(form := self.text.get("format"), dict):
            schema = {name: value for name, value in form.items() if name != "type"}
            wrapped = {"type": "json_schema", "json_schema": schema}
            chat["response_format"] = wrapped if form.get("type") == "json_schema" else form
        scores = {"logprobs": True, "top_logprobs": self.top_logprobs or self.n_probs}
        return chat | self.extra_params | scores | {"stream_options": {"include_usage": True}}

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions is not None:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if item.type == "function_call_output":
                result = item.output if isinstance(item.output, str) else item.parts
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": item.parts})
            else:  # the assistant's reasoning, text and calls are separate items, but one message
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": []})
                item.add_to(messages[-1])
        return messages
