"""The OpenAI SDK, and ways to make random weights think and call a tool."""

import openai

from support import oracle
from support.replies import spelled

_ARGUMENTS = {
    "type": "object",
    "properties": {"at": {"type": "integer", "enum": [7]}},
    "required": ["at"],
}
TOOL = {"name": "look", "parameters": _ARGUMENTS}


def sdk(server, prefix="/v1"):
    return openai.OpenAI(base_url=server.url + prefix, api_key="none", max_retries=0)


def thinking(thought, answer):
    """A grammar under which `thinker` ends its thought with the special token."""
    rest = spelled("\n\n" + answer).partition("=")[2]
    return spelled(thought + "\n") + " <[11]>" + rest


def calling():
    """Fields under which `thinker` opens a call, which llama-server's grammar then completes.

    Each token of the opening has a higher bias than the next, and loses it once it has been drawn.
    """
    opening = oracle.encode("<tool_call>\n")
    return {
        "chat_template_kwargs": {"enable_thinking": False},
        "parallel_tool_calls": False,
        "logit_bias": [[token, 200 - 20 * place] for place, token in enumerate(opening)],
        "presence_penalty": 200,
        "repeat_last_n": len(opening),
        "max_tokens": 100,
        "cache_prompt": False,
    }
