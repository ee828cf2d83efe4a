"""Transformers in float32, which shares no code with llama.cpp."""

import copy
import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from support import models

TOLERANCE = 2e-2

torch.set_num_threads(1)  # the servers under test need the other cores


@functools.cache
def _model(name, lora=()):
    if not lora:
        return AutoModelForCausalLM.from_pretrained(models.hf_folder(name), dtype=torch.float32)
    merged = copy.deepcopy(_model(name))
    for seed, scale in lora:
        for layer, (a, b) in zip(merged.model.layers, models.lora_factors(seed), strict=True):
            layer.mlp.down_proj.weight.data += scale * torch.from_numpy(b @ a)
    return merged


@functools.cache
def _tokenizer():
    # AutoTokenizer would ignore tokenizer.json's rule for digits, with which the model was trained.
    return PreTrainedTokenizerFast.from_pretrained(models.smol_folder())


def encode(text, **options):
    """SmolLM2's ids, which all test models but `spm` use."""
    return _tokenizer().encode(text, add_special_tokens=False, **options)


def rows(name, ids, lora=()):
    """The log-probabilities that follow each id. `lora` holds (seed, scale) pairs."""
    with torch.no_grad():
        return _model(name, lora)(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def changed_scores(ids, steering=0.0, layers=(1, 2, 3), **config):
    """Of `tiny` with other values in its config, and its control vector at this scale."""
    folder = models.hf_folder("tiny")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **config)
    for layer in layers:
        added = steering * torch.from_numpy(models.directions()[layer - 1])
        model.model.layers[layer].register_forward_hook(lambda _, __, out, added=added: out + added)
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
    return logprobs[np.arange(len(ids) - 1), ids[1:]]


def scores(name, ids, lora=()):
    """Of every token but the first."""
    return rows(name, ids, lora)[np.arange(len(ids) - 1), ids[1:]]


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert len(actual) == len(expected)
    np.testing.assert_allclose(np.array(actual, float), expected, rtol=0, atol=tolerance)


def last_scores(name, ids, count):
    """As `scores(...)[-count:]`, without the cost of the logits before."""
    with torch.no_grad():
        logits = _model(name)(torch.tensor([ids[:-1]]), logits_to_keep=count).logits[0]
    return logits.log_softmax(-1).numpy()[np.arange(count), ids[-count:]]
