"""libllama's tokenizer, loaded without the weights."""

import ctypes
from dataclasses import replace

import llama_cpp as llama

from scorer.errors import LoadError
from scorer.llama.header import GgufHeader
from scorer.llama.model import LlamaModel
from scorer.options import ScorerOptions
from scorer.text.vocabulary import FimTokens, Vocabulary

_NO_TOKEN = -1
_CONTROL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
_PRE = "tokenizer.ggml.pre"  # names the rules by which BPE splits a text into words
_LLAMA3_TOKENS = {128000: b"<|begin_of_text|>", 128009: b"<|eot_id|>"}
_LLAMA3_PRE = f"{_PRE}=str:llama-bpe"


class LlamaTokenizer:
    def __init__(self, options: ScorerOptions) -> None:
        self._load(options)
        # Beside llama-server, prompts must be split as it splits them, even if that is wrong.
        repairs = () if options.server else self._repair_pre_tokenizer(options)
        self.vocabulary = self._read_vocabulary(repairs)

    def _load(self, options: ScorerOptions) -> None:
        self._model = LlamaModel(options, GgufHeader.of_model(options), layout=None)
        self._vocab = self._model.vocab
        if llama.llama_vocab_type(self._vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise LoadError(f"{options.files[0].path} holds no vocabulary")

    def _repair_pre_tokenizer(self, options: ScorerOptions) -> tuple[str, ...]:
        """Returns the overrides that it applied. Ollama repairs its Llama 3 files in this way."""
        settings = options.settings
        if _PRE in dict(settings.kv_overrides):
            return ()
        if self._is_llama3() and self._model.header.values.get(_PRE, "") in ("", "default"):
            repaired = {"override_kv": (*(settings.override_kv or ()), _LLAMA3_PRE)}
            self._model.close()
            self._load(replace(options, settings=settings.model_copy(update=repaired)))
            return (_LLAMA3_PRE,)
        if self._lacks_pre_tokenizer():
            raise LoadError(
                f"{options.files[0].path} has no {_PRE}, so its texts would be split into other "
                "tokens than the model was trained on. Convert the model again, or set "
                f"scorer.override_kv to {_PRE}=str:NAME, with the name that a newer GGUF of this "
                "model has, such as qwen2 or gpt-2. The name default accepts llama.cpp's guess"
            )
        return ()

    def _is_llama3(self) -> bool:
        size = llama.llama_vocab_n_tokens(self._vocab)
        return all(
            token < size and llama.llama_vocab_get_text(self._vocab, token) == text
            for token, text in _LLAMA3_TOKENS.items()
        )

    def _lacks_pre_tokenizer(self) -> bool:
        values = self._model.header.values
        return values.get("tokenizer.ggml.model") == "gpt2" and not values.get(_PRE)

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        """Safe to call from several threads."""
        data = text.encode()
        size = len(data) + 2
        while True:
            ids = (llama.llama_token * size)()
            count = llama.llama_tokenize(
                self._vocab, data, len(data), ids, size, False, parse_special
            )
            if count >= 0:
                return list(ids[:count])
            size = -count

    def _pieces(self, count: int) -> list[bytes]:
        pieces: list[bytes] = []
        buffer = ctypes.create_string_buffer(64)
        while len(pieces) < count:
            size = llama.llama_token_to_piece(
                self._vocab, len(pieces), buffer, len(buffer), 0, True
            )
            if size < 0:
                buffer = ctypes.create_string_buffer(-size)
            else:
                pieces.append(buffer.raw[:size])
        return pieces

    def _suppressed(self) -> tuple[int, ...]:
        count = ctypes.c_int32()
        tokens = llama.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        return tuple(tokens[: count.value]) if count.value else ()

    def _read_vocabulary(self, repairs: tuple[str, ...]) -> Vocabulary:
        vocab, header = self._vocab, self._model.header
        tokens = range(llama.llama_vocab_n_tokens(vocab))
        pieces = self._pieces(len(tokens))
        attributes = [llama.llama_vocab_get_attr(vocab, token) for token in tokens]

        def marked(mask: int) -> frozenset[int]:
            return frozenset(token for token in tokens if attributes[token] & mask)

        def find(role: str) -> int | None:
            token: int = getattr(llama, f"llama_vocab_{role}")(vocab)
            return None if token == _NO_TOKEN or token not in tokens else token

        asks_for_bos = bool(llama.llama_vocab_get_add_bos(vocab)) and find("bos") is not None
        # libllama invents a BOS and an EOS for BPE vocabularies that declare none.
        has_bos = asks_for_bos or "tokenizer.ggml.bos_token_id" in header.values
        has_eos = "tokenizer.ggml.eos_token_id" in header.values or find("eos") in marked(_SPECIAL)
        return Vocabulary(
            kind=header.values.get("tokenizer.ggml.model", ""),
            pieces=pieces,
            control=marked(_CONTROL),
            special=marked(_SPECIAL),
            fallback_bytes=marked(llama.LLAMA_TOKEN_ATTR_BYTE),
            end_tokens=frozenset(
                token for token in tokens if llama.llama_vocab_is_eog(vocab, token)
            ),
            bos=find("bos") if has_bos else None,
            eos=find("eos") if has_eos else None,
            pad=find("pad"),
            asks_for_bos=asks_for_bos,
            adds_space=b"".join(pieces[token] for token in self.encode("a", False)) == b" a",
            fim=FimTokens(*(find(f"fim_{role}") for role in FimTokens._fields)),
            chat_template=header.values.get("tokenizer.chat_template"),
            trained_context=header.number("context_length"),
            longrope=header.longrope,
            suppressed=self._suppressed(),
            is_recurrent=self._model.is_recurrent,
            asks_for_eos=bool(llama.llama_vocab_get_add_eos(vocab)),
            lacks_pre_tokenizer=self._lacks_pre_tokenizer(),
            repairs=repairs,
        )
