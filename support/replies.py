"""Reads the proxy's replies."""

import json
from concurrent.futures import ThreadPoolExecutor

ARRAYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
E = {"echo": True, "logprobs": 1, "temperature": 0}
# One word, again and again. With --context-shift it ends only when the client leaves.
FOREVER = {"logit_bias": [[278, 100]]}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def as_bytes(key):
    is_raw = key.startswith("bytes:")
    return bytes.fromhex(key[6:].replace("\\x", "")) if is_raw else key.encode()


def events(response):
    """The JSON events of a stream that ended well."""
    assert response.status_code == 200, response.text
    *lines, done = [line for line in response.content.split(b"\n\n") if line]
    assert done == b"data: [DONE]"
    return [strict_json(line.removeprefix(b"data: ")) for line in lines]


def join(stream):
    """The choices that a stream's events add up to."""
    choices = {}
    for part in (choice for event in stream for choice in event["choices"]):
        blank = {"text": "", "finish_reason": None, "token_ids": []} | {name: [] for name in ARRAYS}
        choice = choices.setdefault(part["index"], blank)
        assert choice["finish_reason"] is None, "an event came after the finish reason"
        choice["text"] += part["text"]
        choice["finish_reason"] = part["finish_reason"]
        choice["token_ids"] += part.get("token_ids", [])
        for name in ARRAYS:
            choice[name] += (part["logprobs"] or {}).get(name, [])
    return [choices[index] for index in range(len(choices))]


def chat_entries(stream, index=0):
    """The entries that one choice of a chat stream adds up to."""
    choices = (c for chunk in stream for c in chunk["choices"] if c["index"] == index)
    return [entry for c in choices for entry in (c.get("logprobs") or {}).get("content", [])]


def assert_error(response, status, *phrases):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error["code"] == status and error["type"]
    for phrase in phrases:
        assert phrase in error["message"]


def in_parallel(function, items, clients=16):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(function, items))


def spelled(text):
    """A grammar that makes llama-server generate exactly this text, and then stop."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"
