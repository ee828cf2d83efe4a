"""Translates a task's generation arguments for llama-server, overriding all its own samplers."""

import json
import random
from contextlib import suppress
from typing import Any

from scorer import InputError
from scorer.errors import did_you_mean

# Each sampler, set to do nothing. As in Transformers, temperature comes before top-k and top-p.
_NEUTRAL: dict[str, Any] = {
    "samplers": [
        *("penalties", "dry", "temperature", "top_n_sigma"),
        *("top_k", "top_p", "min_p", "typ_p", "xtc"),
    ],
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repeat_penalty"), 1),
    **dict.fromkeys(("top_k", "min_p", "frequency_penalty", "presence_penalty"), 0),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), -1),
    "logit_bias": [],
    "ignore_eos": False,
}
_ALSO_KNOWN = {  # llama-server's other arguments, which are passed on
    *("seed", "grammar", "json_schema", "repeat_last_n", "min_keep", "cache_prompt", "lora"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("xtc_threshold", "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay"),
    "preserved_tokens",
}
_RENAMED = {"repetition_penalty": "repeat_penalty", "min_tokens_to_keep": "min_keep"}
# Transformers' and vLLM's arguments that llama-server lacks, with the value that does nothing.
_MISSING = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "min_tokens"), 0),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias"), None),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"), None),
    "encoder_repetition_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}
# These change nothing in a single beam.
_WITHOUT_EFFECT = {"use_cache", "pad_token_id", "early_stopping", "length_penalty"}


def take_stop_strings(options: dict[str, Any]) -> list[str]:
    """Removes the stop strings from `options`, under lm-eval's, Transformers' and vLLM's names."""
    given = (options.pop(name, None) or [] for name in ("until", "stop_strings", "stop"))
    lists = (value if isinstance(value, list | tuple) else [value] for value in given)
    return [str(text) for texts in lists for text in texts if text]


def take_stop_ids(options: dict[str, Any]) -> frozenset[int]:
    """Removes the stop tokens from `options`, under vLLM's and Transformers' names."""
    return frozenset(_take_ids(options, "stop_token_ids") + _take_ids(options, "eos_token_id"))


def _take_ids(options: dict[str, Any], name: str) -> list[int]:
    value = options.pop(name, None)
    with suppress(TypeError, ValueError):
        value = json.loads(
            value
        )  # `simple_evaluate` leaves a list in a string of arguments as text
    ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if any(type(token) is not int for token in ids):
        raise InputError(f"{name} must be a token id or a list of them, and {value!r} is not")
    return ids


def fields(options: dict[str, Any], length: int) -> dict[str, Any]:
    """`options` must say `do_sample`. A sequence holds at most `length` tokens."""
    given = {_RENAMED.get(key, key): value for key, value in options.items() if value is not None}
    given = {key: value for key, value in given.items() if key not in _WITHOUT_EFFECT}
    samples = given.pop("do_sample")
    if banned := _take_ids(given, "suppress_tokens"):
        given["logit_bias"] = [[token, False] for token in banned]
    for name in sorted(given.keys() - _NEUTRAL.keys() - _ALSO_KNOWN):
        if name not in _MISSING:
            hint = did_you_mean(name, [*_NEUTRAL, *_ALSO_KNOWN, *_RENAMED])
            raise InputError(f"llama-server has no generation argument {name}{hint}")
        if (value := given.pop(name)) not in (_MISSING[name], []):
            raise InputError(f"llama-server cannot generate with {name}={value}")

    # Transformers penalises the whole sequence, and llama-server by default its last 64 tokens.
    result = _NEUTRAL | {"repeat_last_n": length} | given
    if not samples:
        return result | {"temperature": 0}
    # Under the server's --seed, a task's repeats would all be alike. lm-eval has seeded `random`.
    return {"seed": random.getrandbits(31)} | result
