"""A checkpoint's tokenizer, end tokens and chat templates, as GGUF metadata."""

import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
from gguf import TokenType

from hotset.host.errors import HotsetError
from hotset.weights.convert.config_files import Json, plain, read_optional, suppressed_tokens, token_ids
from hotset.weights.convert.sentencepiece import read_sentencepiece
from hotset.weights.pretypes import DIGIT, GPT2_SPLIT, PRE_TYPES, PreType

log = logging.getLogger(__name__)


@dataclass
class _Token:
    text: str
    type: int
    score: float = 0.0


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int, marked_bpe: str | None = None) -> None:
    """Adds the tokenizer's keys, padded with unused tokens to `size`, the number of embedding rows.

    `marked_bpe` is the family's `Family.marked_bpe`.
    """
    try:
        _write(writer, folder, size, marked_bpe)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise HotsetError(f"{folder}: its tokenizer files are damaged ({error!r}). Download them again.") from error


def _write(writer: gguf.GGUFWriter, folder: Path, size: int, marked_bpe: str | None) -> None:
    config = read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")
    if (folder / "tokenizer.json").exists():
        spec = read_optional(folder / "tokenizer.json")
        tokens = _write_fast_tokenizer(writer, spec, marked_bpe)
        # transformers obeys tokenizer.json here, unless the config speaks.
        add_bos = plain(config.get("add_bos_token")) or _adds_leading_token(spec.get("post_processor"))
    elif (folder / "tokenizer.model").exists():
        pieces, space_prefix = read_sentencepiece(folder / "tokenizer.model")
        tokens = {index: _Token(*piece) for index, piece in enumerate(pieces)}
        for text, index in read_optional(folder / "added_tokens.json").items():
            tokens[index] = _Token(text, TokenType.USER_DEFINED)
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(space_prefix)
        add_bos = plain(config.get("add_bos_token", True))
    elif any((folder / name).exists() for name in ("vocab.json", "vocab.txt", "tekken.json", "tiktoken.model")):
        raise HotsetError(
            f"{folder} has a tokenizer but no tokenizer.json. Make one with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    else:
        log.warning("%s has no tokenizer.json, so the converted model will take only token ids, not text.", folder)
        writer.add_tokenizer_model("no_vocab")
        _write_roles(writer, folder, {}, {}, size)
        return

    for index, added in config.get("added_tokens_decoder", {}).items():
        if int(index) not in tokens or plain(added.get("special")):
            tokens[int(index)] = _added_token(added)
    # An added token with no embedding can never be used, and checkpoints do have such pad tokens.
    if any(index >= size and token.type == TokenType.NORMAL for index, token in tokens.items()):
        raise HotsetError(
            f"{folder}: the tokenizer has {max(tokens) + 1} tokens but the model only {size}. "
            "Put the model's own tokenizer files there."
        )
    padded = [tokens.get(index) or _Token(f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    writer.add_token_list([token.text for token in padded])
    writer.add_token_types([int(token.type) for token in padded])
    if any(token.score for token in padded):
        writer.add_token_scores([token.score for token in padded])
    writer.add_add_bos_token(bool(add_bos))
    _write_roles(writer, folder, config, {token.text: index for index, token in enumerate(padded)}, size)
    _write_templates(writer, folder, config)


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise HotsetError(f"{path} cannot be read ({error}). Download it again.") from error


def _added_token(added: Json) -> _Token:
    control = plain(added.get("special")) or re.fullmatch(r"<\|.+\|>", added["content"])
    return _Token(added["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED)


def _write_fast_tokenizer(writer: gguf.GGUFWriter, spec: Json, marked_bpe: str | None) -> dict[int, _Token]:
    model = spec["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
    if isinstance(model["vocab"], dict):
        tokens = {index: _Token(text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    else:
        tokens = {index: _Token(text, TokenType.NORMAL, score) for index, (text, score) in enumerate(model["vocab"])}

    steps = _steps(spec.get("pre_tokenizer"), "pretokenizers") + _steps(spec.get("normalizer"), "normalizers")
    name = _pre_type_name(spec)
    if any(step["type"] == "ByteLevel" for step in steps):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name or "default")
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        if marked_bpe and _is_marked_bpe(spec):
            writer.add_tokenizer_model(marked_bpe)
            writer.add_token_merges([" ".join(merge) for merge in merges])
        else:
            writer.add_tokenizer_model("llama")
            for rank, merge in reversed(list(enumerate(merges))):
                tokens[model["vocab"][merge[0] + merge[1].removeprefix(_joiner(model))]].score = -1.0 - rank
        for token in tokens.values():
            if re.fullmatch("<0x[0-9A-F]{2}>", token.text):
                token.type = TokenType.BYTE
    if name is None:  # no name describes it, so the file carries the tokenizer itself
        writer.add_string(gguf.Keys.Tokenizer.HF_JSON, json.dumps(spec, ensure_ascii=False, separators=(",", ":")))
    return tokens | {added["id"]: _added_token(added) for added in spec.get("added_tokens", [])}


def _is_marked_bpe(spec: Json) -> bool:
    """Whether it is BPE over a whole text, with marked spaces and bytes to fall back on, and no space put first."""
    model = spec["model"]
    marks_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    cuts = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    return (
        bool(model.get("merges") and model.get("byte_fallback"))
        and _steps(spec.get("normalizer"), "normalizers") == [marks_spaces]
        and all(cut.get("pattern") == {"String": " "} and not cut.get("invert") for cut in cuts)  # none is left by then
    )


def _joiner(model: Json) -> str:
    return model.get("continuing_subword_prefix") or ""


def _steps(stage: Json | None, key: str) -> list[Json]:
    if stage is None:
        return []
    return [step for part in stage[key] for step in _steps(part, key)] if stage["type"] == "Sequence" else [stage]


def _pre_type_name(spec: Json) -> str | None:
    """Returns the name whose meaning is exactly this tokenizer's, if there is one."""
    model = spec["model"]
    normalizers = [step["type"] for step in _steps(spec.get("normalizer"), "normalizers")]
    *cuts, last = _steps(spec.get("pre_tokenizer"), "pretokenizers") or [{"type": None}]
    if (
        "merges" not in model
        or any(model.get(key) for key in ("unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
        or any(added.get("lstrip") or added.get("rstrip") for added in spec.get("added_tokens", []))
        or normalizers not in ([], ["NFC"])
        or last["type"] != "ByteLevel"
        or last.get("add_prefix_space")
    ):
        return None
    splits = [_split_pattern(cut) for cut in cuts] + ([GPT2_SPLIT] if last.get("use_regex", True) else [])
    found = PreType(tuple(splits), nfc=bool(normalizers), whole_words=bool(model.get("ignore_merges")))
    return next((name for name, pre_type in PRE_TYPES.items() if pre_type == found), None)


def _split_pattern(step: Json) -> str:
    """Returns a pre-tokenizer step's pattern, which is empty if none stands for it."""
    if step["type"] == "Digits" and step["individual_digits"]:
        return DIGIT
    if step["type"] == "Split" and step["behavior"] == "Isolated":
        return str(step["pattern"].get("Regex", ""))
    return ""


def _adds_leading_token(processor: Json | None) -> bool:
    steps = _steps(processor, "processors")
    return any(step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0] for step in steps)


def _write_roles(writer: gguf.GGUFWriter, folder: Path, config: Json, ids: dict[str, int], size: int) -> None:
    """Writes which tokens begin, end and pad a text, and which are never drawn.

    The tokenizer's word comes first, then the model's.
    """

    def find(role: str) -> list[int]:
        text = config.get(f"{role}_token")
        named = ids.get(text["content"] if isinstance(text, dict) else text or "")
        return list(dict.fromkeys(index for index in (named, *token_ids(folder, role, size)) if index is not None))

    ends = find("eos")
    for found, add in (
        (find("bos"), writer.add_bos_token_id),
        (ends, writer.add_eos_token_id),
        (find("unk"), writer.add_unk_token_id),
        (find("pad"), writer.add_pad_token_id),
    ):
        if found:
            add(found[0])
    if len(ends) > 1:
        writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    if suppressed := suppressed_tokens(folder, size):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)


def _write_templates(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    given = read_optional(folder / "chat_template.json").get("chat_template") or config.get("chat_template") or []
    if isinstance(given, list):
        given = {one["name"]: one["template"] for one in given}
    templates = {"default": given} if isinstance(given, str) else dict(given)
    if os.path.lexists(folder / "chat_template.jinja"):
        templates["default"] = _read_template(folder / "chat_template.jinja")
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = _read_template(path)
    if templates:
        writer.add_chat_template([{"name": name, "template": template} for name, template in templates.items()])
