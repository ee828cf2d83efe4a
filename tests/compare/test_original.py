"""A Transformers model as the reference, against whole rows of logits from Transformers itself."""

import json
import shutil

import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from scorer import InputError, LoadError, Scorer
from scorer.compare.measuring import fit, passes
from scorer.compare.measuring.reference import SavedReference
from scorer.identity import FileVersion
from scorer.opening import folders
from scorer.options import ScorerSettings
from scorer.original import network
from scorer.original.messages import OriginalOptions
from scorer.original.tokenizer import OriginalTokenizer
from scorer.work import Sampling, Span
from support import models, oracle
from support.compare import TEXT, compare
from support.texts import random_ids


def options(path, scratch="", **fields):
    files = tuple(FileVersion.of(str(f)) for f in folders.files(path))
    settings = ScorerSettings(threads=1, gpu_layers=0)
    return OriginalOptions(files, settings, folder=str(path), scratch=str(scratch), **fields)


@pytest.fixture(autouse=True)
def gradients_as_they_were():
    with torch.no_grad():
        yield


def test_models_alone_give_a_comparison_with_the_original(tmp_path, monkeypatch):
    def measure(*given, measure=passes.measure):
        lines = [" ".join(child.cmdline()) for child in psutil.Process().children()]
        assert not any("scorer.original" in line for line in lines)  # its memory is free again
        return measure(*given)

    monkeypatch.setattr(passes, "measure", measure)
    words = [models.hf_folder("tiny"), models.path("tiny"), models.path("other")]
    words += ["--chunks", 5, "--context", 40, "--settings", "threads=1"]
    done = compare(*words, "--json", tmp_path / "out.json", "--save-reference", tmp_path / "ref")
    with (tmp_path / "ref").open("rb") as stream:
        results, saved = json.loads((tmp_path / "out.json").read_text()), SavedReference(stream)
    windows = [window.tokens.tolist() for window in saved.corpus.windows]
    assert done.status == 0 and len({tuple(ids) for ids in windows}) == 5
    assert results["tokens"] > 150 and "the reference wrote its own" in done.table
    p, q = (
        np.concatenate([oracle.rows(n, ids)[1:-1] for ids in windows]) for n in ("tiny", "other")
    )
    converted, other = results["candidates"]
    assert converted["kl"]["mean"] < 1e-4 and not converted["tokenizer"]["differences"]
    assert other["kl"]["mean"] == pytest.approx(np.sum(np.exp(p) * (p - q), 1).mean(), rel=0.02)
    assert 0 < results["noise_floor"]["kl"] < 1e-5
    assert results["reference"]["engine"] == "transformers" and results["closest"] == 0


@pytest.mark.parametrize("name", ["tiny", "sliding", "hybrid", "recurrent", "moe"])
def test_weights_left_on_disk_and_rows_in_parts_change_no_score(tmp_path, monkeypatch, name):
    monkeypatch.setattr(network, "_ROWS_AT_ONCE", 16)
    ids, heights = random_ids(name, 50), []
    loaded = network.Network(options(models.hf_folder(name), tmp_path, max_memory=1), 49152, int)
    assert all(weights.is_meta for weights in loaded._model.parameters())
    loaded._model.lm_head.register_forward_hook(lambda *given: heights.append(given[2].shape[1]))
    scores = loaded.score(Span.of(ids, 3)).scores
    oracle.assert_close(scores.logprobs, oracle.scores(name, ids)[2:], 1e-4)
    assert heights == [16, 16, 15]


TEXT_MODEL = models.ATTENTION | {"vocab_size": 300, "num_hidden_layers": 2, "head_dim": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 512}
CONFIGS = {
    "tied": lambda: transformers.LlamaConfig(**TEXT_MODEL, tie_word_embeddings=True),
    "Mistral 3": lambda: transformers.Mistral3Config(
        text_config=TEXT_MODEL | {"model_type": "mistral"},
        vision_config=TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "Qwen3-VL": lambda: transformers.Qwen3VLConfig(
        text_config=TEXT_MODEL | {"rope_parameters": {"mrope_section": [6, 5, 5]}},
        vision_config=TOWER | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": []},
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_language_model_alone_is_scored_and_weighed(tmp_path, name):
    kind = "AutoModelForCausalLM" if name == "tied" else "AutoModelForImageTextToText"
    model = getattr(transformers, kind).from_config(CONFIGS[name](), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    loaded = network.Network(options(tmp_path, tmp_path / "scratch", max_memory=1), 300, int)
    own = {*model.get_decoder().parameters(), model.lm_head.weight}
    assert loaded.info.parameters == sum(weights.numel() for weights in own)
    assert 8 * loaded.info.tensor_bytes / loaded.info.parameters == 16
    ids, exact = torch.arange(5, 25), type(model).from_pretrained(tmp_path, dtype=torch.float32)
    rows = exact.lm_head(exact.get_decoder()(ids[None]).last_hidden_state)[0].log_softmax(1)
    scores = loaded.score(Span.of(ids.tolist(), 1)).scores
    oracle.assert_close(scores.logprobs, rows[range(19), ids[1:]].numpy(), 1e-4)
    assert len(loaded.sample(Sampling(1, 1, 3, (), ()))[0]) == 3


@pytest.mark.parametrize(
    ("template", "bos", "expected"),
    [
        (models.template("google-gemma-4-31B-it"), "<|im_start|>", True),
        (models.template("google-gemma-4-31B-it"), "<|endoftext|>", False),  # also its EOS
        (models.template("Qwen-Qwen3-0.6B"), "<|im_start|>", False),  # it starts each turn
    ],
)
def test_a_bos_that_only_the_template_writes_starts_a_text_too(tmp_path, template, bos, expected):
    for file in ("config.json", "model.safetensors"):
        (tmp_path / file).symlink_to(models.hf_folder("tiny") / file)
    own = {"bos_token": bos, "chat_template": template.read_text(encoding="utf-8")}
    AutoTokenizer.from_pretrained(models.hf_folder("tiny"), **own).save_pretrained(tmp_path)
    vocabulary = OriginalTokenizer(options(tmp_path)).vocabulary
    assert (vocabulary.asks_for_bos, vocabulary.pieces[vocabulary.bos]) == (expected, bos.encode())


def test_a_gguf_gets_the_rope_factors_that_transformers_picks():
    def side(*lengths):
        return fit.rope_side("m.gguf", scorer, lengths)

    with Scorer(models.path("longrope"), lazy=True) as scorer:
        assert scorer.settings["longrope"] == "long"
        assert (side(9, 513), side(514)) == ("short", "long")
        with pytest.raises(InputError, match="--context 512"):
            side(9, 600)


def test_a_folder_that_lacks_a_tensor_is_refused(tmp_path):
    shutil.copy(models.hf_folder("tiny") / "config.json", tmp_path)
    tensors = load_file(models.hf_folder("tiny") / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match=r"lacks 1 tensors, such as model\.layers\.1\.mlp\.up_proj"):
        network.Network(options(tmp_path, tmp_path), 49152, int)


def test_weights_that_are_still_on_disk_are_never_computed_with():
    with pytest.raises(LoadError, match="set max_memory"), network._RequiringWeights():
        torch.nn.functional.linear(torch.ones(1, 2), torch.ones(2, 2, device="meta"))


@pytest.mark.parametrize("name", ["tiny", "spm"])
def test_the_vocabulary_is_spelt_as_libllama_spells_it(tmp_path, name):
    path = models.hf_folder(name)
    if name == "spm":  # its folder holds another model's tokenizer
        for file in ("config.json", "model.safetensors"):
            (tmp_path / file).symlink_to(path / file)
        gguf = {"gguf_file": "spm.gguf", "add_bos_token": True}
        AutoTokenizer.from_pretrained(models.FOLDER, **gguf).save_pretrained(path := tmp_path)
    ours = OriginalTokenizer(options(path))
    with Scorer(models.path(name), lazy=True) as scorer:
        for text in (
            TEXT,
            "So  1987 or\n\n25,000",
        ):  # AutoTokenizer would split the second otherwise
            assert ours.encode(text) == scorer.tokenize(text)
        for field in ("pieces", "special", "bos", "eos", "asks_for_bos", "adds_space"):
            assert getattr(ours.vocabulary, field) == getattr(scorer.vocabulary, field), field
