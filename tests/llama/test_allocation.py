"""When libllama cannot make a context, all that was made on the way is freed, and freed once."""

import os
import shutil
from contextlib import closing

import llama_cpp
import pytest

from scorer.errors import LoadError
from scorer.identity import FileVersion
from scorer.llama import placement
from scorer.llama.decoder import LlamaDecoder
from scorer.llama.header import GgufHeader
from scorer.llama.loading import LoadedScorer
from scorer.llama.model import LlamaModel
from scorer.llama.placement import Layout
from scorer.options import ScorerOptions, ScorerSettings
from scorer.work import Span, Work
from support import models
from support.engines import engine_on

WORK = Work([Span.of([1, 2, 3], 1)])


def track(monkeypatch, make_name, free_name):
    """The set of handles that this pair of libllama's functions has made and not yet freed."""
    live, make, free = set(), getattr(llama_cpp, make_name), getattr(llama_cpp, free_name)

    def address(handle):
        return handle if isinstance(handle, int) else bytes(handle)

    def tracked_make(*arguments):
        if handle := make(*arguments):
            live.add(address(handle))
        return handle

    def tracked_free(handle):
        if handle:
            assert address(handle) in live, "freed twice"
            live.remove(address(handle))
        free(handle)

    monkeypatch.setattr(llama_cpp, make_name, tracked_make)
    monkeypatch.setattr(llama_cpp, free_name, tracked_free)
    return live


@pytest.fixture
def contexts(monkeypatch):
    return track(monkeypatch, "llama_init_from_model", "llama_free")


def options_for(path, **settings):
    return ScorerOptions.of(str(path), ScorerSettings(threads=1, initial_context=1, **settings))


def load(options):
    return closing(LlamaModel(options, GgufHeader.of_model(options), Layout()))


@pytest.fixture
def steered():
    options = options_for(models.path("tiny"), control_vector=[str(models.path("control"))])
    with load(options) as model:
        yield model, options


# Each step of making a context, and what it returns when memory is short.
STEPS = {
    "context": (llama_cpp, "llama_init_from_model", None),
    "margin": (Layout, "keeps_margin", False),
    "control vector": (llama_cpp, "llama_set_adapter_cvec", -1),
}


@pytest.fixture(params=STEPS)
def fail(request, contexts, monkeypatch):
    """`fail(n)` makes one of the steps fail the next n times."""
    owner, name, failure = STEPS[request.param]
    real, failures = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: failures.pop() if failures else real(*given))
    return lambda times: failures.extend([failure] * times)


def test_a_decoder_that_cannot_be_made_leaves_no_context(steered, contexts, fail):
    fail(1)
    with pytest.raises(LoadError, match="could not allocate"):
        LlamaDecoder(*steered, 8)
    assert not contexts


def test_a_decoder_that_cannot_grow_keeps_one_context_and_scores_as_before(steered, contexts, fail):
    with closing(LlamaDecoder(*steered, 8)) as decoder:
        (before,) = engine_on(decoder).run(WORK)
        fail(2)
        with pytest.raises(LoadError, match="could not grow"):
            decoder.grow(1000)
        fail(1)
        with pytest.raises(LoadError, match="could not grow"):
            decoder.with_small_window_cache(1000, 3)
        assert len(contexts) == 1
        assert engine_on(decoder).run(WORK)[0].scores.logprob == before.scores.logprob
    assert not contexts


def test_a_decoder_that_has_lost_its_context_can_still_be_closed(steered, contexts, fail):
    with closing(LlamaDecoder(*steered, 8)) as decoder, pytest.raises(MemoryError):
        fail(3)
        decoder.grow(1000)
    assert not contexts


def test_closing_twice_frees_once(contexts, monkeypatch):
    weights = track(monkeypatch, "llama_model_load_from_file", "llama_model_free")
    options = options_for(models.path("tiny"))
    with load(options) as model:
        with closing(LlamaDecoder(model, options, 8)) as decoder:
            decoder.close()
        model.close()
    assert not contexts and not weights


def test_a_load_that_is_tried_again_with_fewer_layers_frees_the_first_context(
    contexts, monkeypatch
):
    def grow(decoder, cells, real=LlamaDecoder.grow):
        if decoder._model.layout.layers == 2:
            raise LoadError("no memory")
        real(decoder, cells)

    # The repeatability check has to grow the smallest context.
    monkeypatch.setattr(LlamaDecoder, "grow", grow)
    monkeypatch.setattr(placement, "plan", lambda options, header: Layout(layers=2))
    scorer = LoadedScorer(options_for(models.path("tiny")))
    with closing(scorer._model), closing(scorer.decoder):
        assert (scorer.info.gpu_layers, len(contexts)) == (1, 1)


def test_a_model_that_changes_while_it_is_loaded_is_freed(tmp_path, monkeypatch):
    weights = track(monkeypatch, "llama_model_load_from_file", "llama_model_free")
    path = shutil.copy(models.path("tiny"), tmp_path)
    options = options_for(path)
    os.utime(path, (1, 1))
    with pytest.raises(LoadError, match="changed"):
        load(options)
    assert not weights


def test_an_adapter_that_changes_while_it_is_loaded_is_freed(steered, tmp_path, monkeypatch):
    adapters = track(monkeypatch, "llama_adapter_lora_init", "llama_adapter_lora_free")
    path = shutil.copy(models.path("lora1"), tmp_path)
    file = FileVersion.of(path)
    os.utime(path, (1, 1))
    with pytest.raises(LoadError, match="changed"):
        steered[0].adapter(file)
    assert not adapters
