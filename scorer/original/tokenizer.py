"""A Transformers tokenizer, with its vocabulary spelt in bytes as libllama spells a GGUF's."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from scorer.errors import LoadError
from scorer.original.messages import OriginalOptions
from scorer.text.vocabulary import FimTokens, Vocabulary

_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
# Many configs list only the end of a text, and leave out the end of a turn.
_END_OF_TURN = re.compile(rb"<\|(im_end|eot_id|eom_id|end|endoftext)\|>|<end_of_turn>|<turn\|>")


class OriginalTokenizer:
    def __init__(self, options: OriginalOptions) -> None:
        self._folder, trust = options.folder, {"trust_remote_code": options.trust_remote_code}
        self._config: Any = AutoConfig.from_pretrained(self._folder, **trust).get_text_config()
        self._tokenizer: Any = AutoTokenizer.from_pretrained(self._folder, **trust)
        self._follow_its_file()
        if not self.encode("a"):  # without its files, Transformers makes an empty tokenizer
            raise LoadError(f"{self._folder} holds no tokenizer; copy in that of its base model")
        self.vocabulary = self._read_vocabulary()

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": not parse_special}
        return list(self._tokenizer.encode(text, **options))

    def _follow_its_file(self) -> None:
        """The model was trained with the rules in tokenizer.json. Transformers 5 replaces them by
        those of a tokenizer class, and so loses SmolLM2's rule for digits, for example."""
        path = Path(self._folder, "tokenizer.json")
        if path.is_file() and (backend := getattr(self._tokenizer, "backend_tokenizer", None)):
            own = tokenizers.Tokenizer.from_file(str(path))
            backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer

    def _read_vocabulary(self) -> Vocabulary:
        tokenizer, added = self._tokenizer, self._tokenizer.added_tokens_decoder
        names = {token: name for name, token in tokenizer.get_vocab().items()}
        is_byte_level = any(names[token].startswith("Ġ") for token in self.encode("a b"))
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}

        def piece(token: int) -> bytes:
            name: str = names.get(token, "")  # a model often has more rows than tokens
            if token in added and (added[token].special or is_byte_level):
                return name.encode()
            if is_byte_level and all(character in byte_of for character in name):
                return bytes(map(byte_of.__getitem__, name))
            if byte := _FALLBACK_BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
            return name.replace("▁", " ").encode()

        pieces = list(map(piece, range(self._config.vocab_size)))
        special = frozenset(token for token in added if token < len(pieces))
        ends = {token for token in special if _END_OF_TURN.fullmatch(pieces[token])}
        plain, framed = self.encode("a"), tokenizer.encode("a")
        adds_bos = framed[: len(plain)] != plain
        template = tokenizer.chat_template
        return Vocabulary(
            kind="gpt2" if is_byte_level else "llama",
            pieces=pieces,
            control=frozenset(token for token in special if added[token].special),
            special=special,
            fallback_bytes=frozenset(t for t, n in names.items() if _FALLBACK_BYTE.fullmatch(n)),
            end_tokens=frozenset(ends | self._declared_ends()),
            bos=framed[0] if adds_bos else tokenizer.bos_token_id,
            eos=tokenizer.eos_token_id,
            pad=tokenizer.pad_token_id,
            asks_for_bos=adds_bos or self._was_trained_with_bos(),
            adds_space=b"".join(pieces[token] for token in plain) == b" a",
            fim=FimTokens(),
            chat_template=template.get("default") if isinstance(template, dict) else template,
            trained_context=getattr(self._config, "max_position_embeddings", None) or 0,
            longrope=None,
            suppressed=(),
            asks_for_eos=framed[-len(plain) :] != plain,
        )

    def _was_trained_with_bos(self) -> bool:
        """Some tokenizers leave BOS to the chat template, as that of Gemma 4 -it does."""
        tokenizer, chat = self._tokenizer, [{"role": "user", "content": "a"}]
        if tokenizer.bos_token_id in (None, tokenizer.eos_token_id):  # that only parts documents
            return False
        with suppress(Exception):  # there may be no template, and a template can raise anything
            if tokenizer.apply_chat_template(chat, tokenize=False, bos_token="\0")[0] == "\0":
                return True
        return str(self._config.model_type).startswith("gemma")

    def _declared_ends(self) -> set[int]:
        declared = [self._tokenizer.eos_token_id]
        with suppress(OSError):  # the file is optional
            ends = GenerationConfig.from_pretrained(self._folder).eos_token_id
            declared += ends if isinstance(ends, list) else [ends]
        return {token for token in declared if token is not None}
