"""GGUFs that libllama misreads or cannot read, as old converters and Ollama wrote them."""

import numpy as np
import pytest

from scorer import LoadError
from scorer.llama.loading import LoadedScorer
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings, UpstreamServer
from scripts import smollm2
from support import models

PRE = "tokenizer.ggml.pre"
TEXT = "I'VE paid 1234567 (twice)!\n\n"


def tokenizer(path, server=None, **settings):
    return LlamaTokenizer(ScorerOptions.of(str(path), ScorerSettings(**settings), server=server))


def with_pre_renamed(name, folder):
    """One of llama.cpp's real vocabularies, in which libllama finds no pre-tokenizer."""
    data = models.vocabulary(name).read_bytes()
    (path := folder / "old.gguf").write_bytes(data.replace(PRE.encode(), b"tokenizer.ggml.xyz", 1))
    return path


def test_llama_3_without_a_pre_tokenizer_is_repaired_unless_llama_server_serves_it(tmp_path):
    old = with_pre_renamed("llama-bpe", tmp_path)
    repaired, right = tokenizer(old), tokenizer(models.vocabulary("llama-bpe"))
    assert repaired.encode(TEXT) == right.encode(TEXT) and repaired.vocabulary.asks_for_bos
    assert repaired.vocabulary.repairs and not right.vocabulary.repairs
    assert not repaired.vocabulary.lacks_pre_tokenizer
    served = tokenizer(old, UpstreamServer(512, 512))
    assert served.encode(TEXT) != right.encode(TEXT) and served.vocabulary.lacks_pre_tokenizer


def test_another_model_without_a_pre_tokenizer_is_refused_until_one_is_named(tmp_path):
    old = with_pre_renamed("gpt-2", tmp_path)
    with pytest.raises(LoadError, match=rf"override_kv to {PRE}=str:NAME"):
        tokenizer(old)
    named = tokenizer(old, override_kv=[f"{PRE}=str:gpt-2"])
    assert named.encode(TEXT) == tokenizer(models.vocabulary("gpt-2")).encode(TEXT)


@pytest.mark.parametrize(
    ("architecture", "extra"),
    [("gptoss", {}), ("gemma3", {}), ("llama", {"v.blk.0.attn_q.weight": np.zeros((8, 8), "f4")})],
    ids=["another name", "missing keys", "a projector inside"],
)
def test_a_blob_that_only_ollama_can_load_says_so(tmp_path, architecture, extra):
    folder = models.hf_folder("tiny")
    config = smollm2.read_json(folder / "config.json")
    metadata = smollm2.model_metadata(config) | smollm2.tokenizer_metadata(folder)
    tensors = smollm2.read_tensors(folder, config) | extra
    smollm2.write_gguf(blob := tmp_path / f"sha256-{'0' * 64}", metadata, tensors, architecture)
    with pytest.raises(LoadError, match=r"only its own loader reads\. .* Hugging Face$"):
        LoadedScorer(ScorerOptions.of(str(blob), ScorerSettings(threads=1)))
