"""Transformers in float32, which shares no code with llama.cpp."""

import copy
import functools
import json
from importlib.metadata import version
from pathlib import Path

import numpy as np

from scorer import memo
from support import models

TOLERANCE = 2e-2


@functools.cache
def _torch():
    """It takes seconds to import, and most scores are on disk."""
    import torch

    torch.set_num_threads(1)  # the servers under test need the other cores
    return torch


def _load(name, **config):
    from transformers import AutoModelForCausalLM

    folder = models.hf_folder(name)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=_torch().float32, **config)


def _log_softmax(model, ids, **options):
    with _torch().no_grad():
        return model(_torch().tensor([ids]), **options).logits[0].log_softmax(-1).numpy()


@functools.cache
def _recipe():
    return (
        Path(__file__).read_bytes(),
        models.FOLDER.name,
        version("torch"),
        version("transformers"),
    )


def _on_disk(function):
    @functools.wraps(function)
    def kept(*args, **kwargs):
        key = _recipe(), function.__name__, json.dumps([args, kwargs], default=lambda x: x.tolist())
        if (known := memo.recall(key)) is None:
            memo.remember(key, known := json.dumps(function(*args, **kwargs).tolist()))
        return np.array(json.loads(known), np.float32)

    return kept


@functools.cache
def _model(name, lora=()):
    if not lora:
        return _load(name)
    merged = copy.deepcopy(_model(name))
    for seed, scale in lora:
        for layer, (a, b) in zip(merged.model.layers, models.lora_factors(seed), strict=True):
            layer.mlp.down_proj.weight.data += scale * _torch().from_numpy(b @ a)
    return merged


@functools.cache
def _tokenizer():
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would ignore tokenizer.json's rule for digits, with which the model was trained.
    return PreTrainedTokenizerFast.from_pretrained(models.smol_folder())


def encode(text, **options):
    """SmolLM2's ids, which all test models but `spm` use."""
    return _tokenizer().encode(text, add_special_tokens=False, **options)


def decode(ids):
    return _tokenizer().decode(ids, clean_up_tokenization_spaces=False)


def rows(name, ids, lora=()):
    """The log-probabilities that follow each id. `lora` holds (seed, scale) pairs."""
    return _log_softmax(_model(name, lora), ids)


@_on_disk
def changed_scores(ids, steering=0.0, layers=(1, 2, 3), **config):
    """Of `tiny` with other values in its config, and its control vector at this scale."""
    model = _load("tiny", **config)
    for layer in layers:
        added = steering * _torch().from_numpy(models.directions()[layer - 1])
        model.model.layers[layer].register_forward_hook(lambda _, __, out, added=added: out + added)
    return _log_softmax(model, ids)[np.arange(len(ids) - 1), ids[1:]]


@_on_disk
def scores(name, ids, lora=()):
    """Of every token but the first."""
    return rows(name, ids, lora)[np.arange(len(ids) - 1), ids[1:]]


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert len(actual) == len(expected)
    np.testing.assert_allclose(np.array(actual, float), expected, rtol=0, atol=tolerance)


@_on_disk
def last_scores(name, ids, count):
    """As `scores(...)[-count:]`, without the cost of the logits before."""
    last = _log_softmax(_model(name), ids[:-1], logits_to_keep=count)
    return last[np.arange(count), ids[-count:]]
