"""A Response and its items, in OpenAI's shapes."""

import time
from itertools import accumulate
from uuid import uuid4

from proxy.http.bodies import Json
from proxy.upstream.contents import Content, unscored


def started(model: str) -> Json:
    return {
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
    }


def finished(response: Json, items: list[Json], finish_reason: str, usage: Json) -> Json:
    is_cut = finish_reason == "length"
    return response | {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "completed_at": int(time.time()),
        "output": items,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            "input_tokens_details": usage.get("prompt_tokens_details", {"cached_tokens": 0}),
        },
    }


def reasoning(text: str) -> Json:
    content = [{"type": "reasoning_text", "text": text}]
    own = {"summary": [], "content": content, "encrypted_content": ""}
    return {"id": f"rs_{uuid4().hex}", "type": "reasoning", "status": "completed"} | own


def message(text: str, logprobs: list[Content]) -> Json:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    own = {"role": "assistant", "content": [part]}
    return {"id": f"msg_{uuid4().hex}", "type": "message", "status": "completed"} | own


def function_call(id: str, name: str, arguments: str) -> Json:
    own = {"call_id": f"call_{id}", "name": name, "arguments": arguments}
    return {"id": f"fc_{id}", "type": "function_call", "status": "completed"} | own


def of_chat(reply: Json) -> Json:
    (choice,) = reply["choices"]
    said, contents = choice["message"], choice["logprobs"]["content"]
    thought, calls = said.get("reasoning_content"), said.get("tool_calls", [])
    items = [reasoning(thought)] if thought else []
    # A reply with no output at all still gets a message, which holds the end token's entry.
    if said.get("content") or not (thought or calls):
        items.append(message(said.get("content") or "", entries_of_text(said, contents)))
    for call in calls:
        function = call["function"]
        items.append(function_call(call["id"], function["name"], function["arguments"]))
    return finished(started(reply["model"]), items, choice["finish_reason"], reply["usage"])


def entries_of_text(said: Json, contents: list[Content]) -> list[Content]:
    """Picks the entries of a message's text: those after its reasoning and before its calls."""
    thought, has_calls = said.get("reasoning_content", "").strip().encode(), "tool_calls" in said
    if not (thought or has_calls):
        return contents
    pieces = [bytes(content["bytes"]) for content in contents]
    data, text = b"".join(pieces), said["content"].encode()
    bounds = list(accumulate(map(len, pieces), initial=0))
    after = data.find(thought) + len(thought)
    # A short text such as "in" also occurs inside `</think>`, so prefer where a token starts.
    starts = (bound for bound in bounds if bound >= after and data.startswith(text, bound))
    start = next(starts, data.find(text, after))
    if start < 0:
        return [unscored(None, text)]
    end = start + len(text) if has_calls else len(data) + 1
    spans = zip(contents, bounds, bounds[1:], strict=False)
    return [content for content, first, last in spans if last > start and first < end]
