"""Makes a model generate random Unicode text, once plainly and once as a stream."""

import random

from proxy.generation.alignment import ends_inside_character
from support.replies import chat_entries, events, spelled

_RANGES = ["az", "  ", "Àſ", "ΑΡ", "Ая", "अह", "กฮ", "ぁゖ", "一龥", "가힣", "😀🙏", "🦀🦗"]


def _text(generator, length):
    ranges = (map(ord, generator.choice(_RANGES)) for _ in range(length))
    return "".join(chr(generator.randint(*bounds)) for bounds in ranges)


def plain_and_streamed(proxy, seed, is_chat):
    """The entries of both replies. The model chooses how the text is split into tokens."""
    generator = random.Random(seed)
    text, prompt = f"a{_text(generator, 12)}z", _text(generator, 3)
    body = {"grammar": spelled(text), "cache_prompt": False, "seed": seed}
    if is_chat:  # greedy, since a sampled end token is in doubt under a grammar
        path, messages = "/v1/chat/completions", [{"role": "user", "content": prompt}]
        body |= {"messages": messages, "logprobs": True, "top_logprobs": 2, "temperature": 0}
    else:
        path = "/v1/completions"
        body |= {"prompt": prompt, "logprobs": 2, "temperature": 1}
    stream = events(proxy.post(path, body | {"stream": True}))
    return chat_entries([proxy.ask(path, **body)]), chat_entries(stream)


def count_hidden(entries):
    """The tokens that end inside a character."""
    hidden, spelling = 0, b""
    for entry in entries:
        spelling += bytes(entry["bytes"])
        hidden += ends_inside_character(spelling)
    return hidden
