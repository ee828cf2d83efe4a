import json

import gguf
import pytest

from support import models


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """Makes a test model's Transformers folder, with the tokenizer that its GGUF has."""

    def make(name, template=None):
        folder = tmp_path_factory.mktemp(name)
        for file in ("config.json", "model.safetensors"):
            (folder / file).symlink_to(models.hf_folder(name) / file)
        if name == "spm":
            _write_sentencepiece(folder)
            config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
        else:
            (folder / "tokenizer.json").symlink_to(models.smol_folder() / "tokenizer.json")
            config = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
        # This class obeys tokenizer.json. Transformers 5's GPT-2 class drops its digit rule.
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        config |= {"model_input_names": ["input_ids", "attention_mask"]}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    return make


def _write_sentencepiece(folder):
    """Rebuilds Llama 2's tokenizer.model from llama.cpp's copy, and has Transformers convert it."""
    from sentencepiece import sentencepiece_model_pb2
    from transformers import LlamaTokenizer

    fields = gguf.GGUFReader(models.vocabulary("llama-spm")).fields
    columns = (fields[f"tokenizer.ggml.{k}"].contents() for k in ("tokens", "scores", "token_type"))
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.remove_extra_whitespaces = False
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
