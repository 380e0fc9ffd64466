"""Text to ids and back, from the vocabulary in a GGUF."""

import json
import os
import re
from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hotset.host.errors import HotsetError
from hotset.text.tokens.pieces import encode_in_pieces
from hotset.weights.pretypes import PRE_TYPES

if TYPE_CHECKING:
    import tokenizers

    from hotset.weights.gguf import ModelFile

MAX_CHARACTERS = 8_000_000  # in one text; about two million tokens

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)  # GGUF's token types

# A GGUF has room for three end tokens and often names one, so a control token with one of these names counts too.
_END_NAMES = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>"),
    *("</s>", "<|end|>", "<|return|>", "<|call|>", "<EOT>", "<|EOT|>", "<end_of_utterance>", "[e~[", "<turn|>"),
    "<|content_model_end_sampling|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)

_SPACE_MARKING = ("llama", "gemma4")  # the tokenizer models that write a space as U+2581
_PRE_TYPES_WITH_BOS = ("llama", "tekken", "falcon3", "falcon-h1", "midm-2.0", "lfm2")  # unless the file says

# Byte-level vocabularies write each byte that Latin-1 cannot print as a character from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class _Encoder(NamedTuple):
    """The library's pipeline, whose one added token holds the place of each of ours. No input can guess its text."""

    pipeline: "tokenizers.Tokenizer"
    placeholder: str
    placeholder_id: int | None


class Tokenizer:
    """Turns text into token ids and back. Thread-safe.

    A *tag* is a control token, or an added token in brackets such as `<think>`. Plain text never yields one.
    The tables for encoding are built on first use, which `encode("")` brings about.
    """

    def __init__(self, file: "ModelFile") -> None:
        self._path = file.path
        self._metadata = file.metadata
        self._model = self._get("model", str, "none")  # "gpt2" is byte-level BPE, and "llama" is SentencePiece
        self._tokens: list[str] = [] if self._model in ("none", "no_vocab") else self._get("tokens", list, [])
        self._types: list[int] = self._per_token("token_type", default=_NORMAL)
        self._tokenizer_json = self._read_tokenizer_json()
        self._check_supported()
        self.size = len(self._tokens)  # 0 if the file has no vocabulary

        self._added = {
            self._tokens[token]: token
            for token, kind in enumerate(self._types)
            if kind in (_UNKNOWN, _CONTROL, _ADDED) and self._tokens[token]
        }
        self.tags = {
            text: token for text, token in self._added.items() if self._types[token] != _ADDED or _in_brackets(text)
        }
        self.bos = self.special_id("bos")
        self.eos = self.special_id("eos")
        self.unknown = self.special_id("unknown")
        self.pad = self.special_id("padding")
        starts_with_bos = self._model == "llama" or self._get("pre", str, "").startswith(_PRE_TYPES_WITH_BOS)
        # Early files of Gemma 4 say that it needs none.
        wants_bos = self._model == "gemma4" or self._get("add_bos_token", bool, starts_with_bos)
        self.add_bos: bool = self.bos is not None and wants_bos
        self.end_tokens = self._find_end_tokens()
        listed = self._get("suppress_tokens", np.ndarray, np.empty(0)).tolist()
        self.suppressed = frozenset(int(token) for token in listed if 0 <= token < self.size)  # never drawn

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Gives a text's ids, and adds none. Tags are read as such only if `special`."""
        text = without_surrogates(text)
        return self.encode_parts(self.split(text, self._tag_pattern) if special else [text])

    def split(self, text: str, pattern: re.Pattern[str]) -> list[str | int]:
        """Cuts a text into text and ids, by turns. The pattern's one group matches added tokens."""
        return [self._added[part] if index % 2 else part for index, part in enumerate(pattern.split(text))]

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Encodes plain text and the ids of tags, given by turns, as one text."""
        encoder = self._encoder
        texts, added_ids = self._separate_added(parts)
        check_length(texts)
        for index, token in enumerate(added_ids):
            strips_left, strips_right = self._strips.get(token, (False, False))
            if strips_left:
                texts[index] = texts[index].rstrip()
            if strips_right:
                texts[index + 1] = texts[index + 1].lstrip()
        try:
            encoded = encode_in_pieces(encoder.pipeline, encoder.placeholder.join(texts))
        except Exception as error:  # the library raises nothing narrower
            raise self._damaged(f"cannot encode this text ({error})") from error
        placeholder_id = encoder.placeholder_id
        remaining = iter(added_ids)
        return [next(remaining) if token == placeholder_id else token for token in encoded]

    def _separate_added(self, parts: Iterable[str | int]) -> tuple[list[str], list[int]]:
        """Gives the texts between added tokens, and the ids of those tokens."""
        texts: list[str] = []
        added_ids: list[int] = []
        for part in parts:
            for item in self.split(part, self._word_pattern) if isinstance(part, str) else [part]:
                if isinstance(item, str):
                    texts.append(item)
                else:
                    added_ids.append(item)
        return texts, added_ids

    def piece(self, token: int) -> bytes:
        """Gives a token's bytes, perhaps part of a character. A control token gives its name; padding, nothing."""
        if not 0 <= token < self.size or self._types[token] == _UNUSED:
            return b""
        text = self._tokens[token]
        kind = self._types[token]
        if kind == _BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if self._model == "gpt2" and kind == _NORMAL:
            try:
                return text.translate(_TO_LATIN1).encode("latin-1")
            except UnicodeEncodeError:  # not written in the byte alphabet, so it stands for itself
                pass
        elif self._tokenizer_json and kind == _NORMAL:
            text = self._decode_by_pipeline(["a", text])[1:]
        elif self._model in _SPACE_MARKING and text not in self.tags:
            text = text.replace("\u2581", " ")
        return text.encode(errors="replace")

    def find(self, names: Set[str]) -> dict[str, int]:
        """Gives the ids of those of the names that are in the vocabulary, as tokens of any type."""
        return {text: token for token, text in enumerate(self._tokens) if text in names}

    def is_control(self, token: int) -> bool:
        """Whether a token steers the model, and so is never shown."""
        return 0 <= token < self.size and self._types[token] in (_CONTROL, _UNKNOWN)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """Gives a whole text, so without the space that SentencePiece puts first.

        Control tokens show only if `special`.
        """
        text = b"".join(self.piece(token) for token in ids if special or not self.is_control(token))
        return (text.removeprefix(b" ") if self.space_prefix else text).decode(errors="replace")

    @cached_property
    def space_prefix(self) -> bool:
        """Whether the first token of a text carries a space that is not part of the text."""
        if self._model != "llama":
            return False
        if self._tokenizer_json:
            return not self._decode_by_pipeline(["\u2581a"]).startswith(" ")
        return bool(self._get("add_space_prefix", bool, True))

    def _decode_by_pipeline(self, texts: list[str]) -> str:
        decoder = self._encoder.pipeline.decoder
        return str(decoder.decode(texts)) if decoder else " ".join(texts)

    @cached_property
    def _tag_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.tags))

    @cached_property
    def _word_pattern(self) -> re.Pattern[str]:
        """Matches the added tokens that are ordinary text, such as runs of spaces."""
        return re.compile(any_of(self._added.keys() - self.tags.keys()))

    @cached_property
    def _strips(self) -> dict[int, tuple[bool, bool]]:
        """Whether an added token swallows the white space to its left, and to its right."""
        added = self._tokenizer_json.get("added_tokens", [])
        return {token["id"]: (token.get("lstrip"), token.get("rstrip")) for token in added}

    @cached_property
    def _encoder(self) -> _Encoder:
        if not self.size:
            raise HotsetError(
                f"{self._path} has no tokenizer, so it takes only token ids. Pass ids, or convert the model again "
                "with a tokenizer.json in its folder."
            )
        import tokenizers

        from hotset.text.tokens import pipeline

        ids = {text: index for index, text in enumerate(self._tokens) if self._types[index] in (_NORMAL, _BYTE)}
        placeholder = f"\0{os.urandom(8).hex()}\1"
        ids[placeholder] = self.size  # left to choose, the library would take an id that is in use
        try:
            if self._tokenizer_json:
                built = pipeline.from_tokenizer_json(self._tokenizer_json, self.tags, placeholder)
            elif self._model == "gpt2":
                pre_type = PRE_TYPES[self._get("pre", str, "default")]
                built = pipeline.byte_level(ids, self._get("merges", list, []), pre_type)
            elif self._model == "gemma4":
                built = pipeline.raw_text(ids, self._get("merges", list, []))
            else:
                scores = self._per_token("scores", default=0)
                built = pipeline.sentencepiece(ids, scores, self.unknown, self.space_prefix)
        except HotsetError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise self._damaged(f"cannot be built ({error})") from error
        built.add_tokens([tokenizers.AddedToken(placeholder, normalized=False)])
        return _Encoder(built, placeholder, built.token_to_id(placeholder))

    def _check_supported(self) -> None:
        remedy = "Convert the original checkpoint with `hotset convert`, which keeps any tokenizer as it is."
        if self._model not in ("gpt2", *_SPACE_MARKING, "none", "no_vocab"):
            raise HotsetError(f"{self._path}: tokenizer model {self._model!r} is not supported. {remedy}")
        if self._model == "gpt2" and not self._tokenizer_json:
            pre = self._get("pre", str, "default")
            if pre not in PRE_TYPES:
                raise HotsetError(f"{self._path}: pre-tokenizer {pre!r} is not supported. {remedy}")
        if self._model in ("gpt2", *_SPACE_MARKING) and not (self._tokens and isinstance(self._tokens[0], str)):
            raise self._damaged("has no tokens")

    def _read_tokenizer_json(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._metadata.get("tokenizer.huggingface.json", "{}")))
        except (TypeError, ValueError, RecursionError) as error:
            raise self._damaged("carries a tokenizer.json that cannot be read") from error

    def _find_end_tokens(self) -> frozenset[int]:
        named = {self.tags[name] for name in _END_NAMES if name in self.tags}
        if "<|return|>" in self.tags:  # in Harmony this one ends a message, and the turn goes on
            named.discard(self.tags.get("<|end|>", -1))
        if {"<|calls|>", "<|flush|>"} <= self.tags.keys():  # in Solar Open it closes the reasoning
            named.discard(self.tags.get("<|end|>", -1))
            named |= {self.tags["<|calls|>"], self.tags["<|flush|>"]}
        if "<|observation|>" in self.tags:  # GLM ends its turn by opening the next
            named |= {self.tags[name] for name in ("<|observation|>", "<|user|>") if name in self.tags}
        if "<turn|>" in self.tags:  # Gemma 4 ends its calls by opening their results
            named |= {self.tags[name] for name in ("<|tool_response>", "<eos>") if name in self.tags}
        listed = self._get("eos_token_ids", np.ndarray, np.empty(0)).tolist()
        declared = [self.special_id(role) for role in ("eos", "eot", "eom")]
        return frozenset(token for token in (*named, *listed, *declared) if token is not None)

    def _get(self, key: str, kind: type, default: Any) -> Any:
        """Reads `tokenizer.ggml.<key>` from the metadata, and checks its type."""
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if kind is np.ndarray and isinstance(value, list) and not any(isinstance(item, str) for item in value):
            return np.array(value)
        if not isinstance(value, kind):
            raise self._damaged(f"has a tokenizer.ggml.{key} of the wrong type")
        return value

    def _per_token(self, key: str, default: int) -> list[Any]:
        """Reads an array of the metadata that has one number for each token."""
        values = self._get(key, np.ndarray, np.full(len(self._tokens), default))
        if self._tokens and len(values) != len(self._tokens):
            raise self._damaged(f"has {len(self._tokens)} tokens but {len(values)} entries in tokenizer.ggml.{key}")
        return list(values.tolist()) if self._tokens else []

    def special_id(self, role: str) -> int | None:
        """Gives the id of the token with a role, such as "bos".

        Some converters write -1, or its unsigned twin, for none.
        """
        token: int = self._get(f"{role}_token_id", int, -1)
        return token if 0 <= token < (self.size or 2**31) else None

    def _damaged(self, cause: str) -> HotsetError:
        return HotsetError(f"{self._path}: its tokenizer {cause}. Download or convert the model again.")


def check_length(texts: Iterable[str]) -> None:
    """Refuses texts that together pass MAX_CHARACTERS."""
    length = sum(map(len, texts))
    if length > MAX_CHARACTERS:
        raise HotsetError(f"The text has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")


def _in_brackets(text: str) -> bool:
    return text[0] in "<[\uff5c" and text[-1] in ">]\uff5c"


def any_of(texts: Iterable[str]) -> str:
    """Builds a pattern of one group that matches the longest of the texts. It is a trie, so thousands cost little."""
    return f"({_trie_pattern(sorted(texts)) or '(?!)'})"


def _trie_pattern(texts: Sequence[str], depth: int = 0) -> str:
    if len(texts) < 8 or depth > 20:
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    branches: dict[str, list[str]] = {}
    for text in texts:
        branches.setdefault(text[:1], []).append(text[1:])
    ordered = sorted(branches.items(), reverse=True)  # the empty branch comes last
    return "|".join(f"{re.escape(first)}(?:{_trie_pattern(rest, depth + 1)})" for first, rest in ordered)


def without_surrogates(text: str) -> str:
    """Joins surrogate pairs, and turns a lone half into U+FFFD. JSON and command lines can hold either."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
