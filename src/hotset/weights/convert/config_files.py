"""A checkpoint's JSON files, as people write them. A value is read for what it plainly means, or the user is told."""

import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotset.host.errors import HotsetError

log = logging.getLogger(__name__)

Json = dict[str, Any]

GENERATION = "generation_config.json"

_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_DEEPEST = 4  # as in text_config.rope_parameters.mrope_section[0]

# By name in generation_config.json: the key under general.sampling, and the largest value that makes sense.
_SAMPLING = {
    "temperature": ("temp", 2**31),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "repetition_penalty": ("penalty_repeat", 2**31),
    "top_k": ("top_k", 2**31 - 1),
}
# Settings that change what transformers writes and that a GGUF has no key for, with the value at which they do not.
_NOT_CARRIED: Json = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "frequency_penalty": 0,
    "max_new_tokens": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "presence_penalty": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "typical_p": 1,
}


def read_json(path: Path) -> Json:
    """Reads an object, in any encoding that JSON may have, with or without a byte order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise HotsetError(
            f"{path}: cannot read it ({error.strerror}). Pass a whole Hugging Face folder, or a GGUF file."
        ) from error
    except (ValueError, RecursionError) as error:
        raise HotsetError(f"{path}: this is not valid JSON ({error}). Correct it, or download it again.") from error
    if not isinstance(value, dict):
        raise HotsetError(f"{path}: this is not a JSON object. Download it again.")
    return value


def read_optional(path: Path) -> Json:
    """Reads an object from a file that may be missing. A link whose file is gone is an error."""
    return read_json(path) if os.path.lexists(path) else {}


def plain(value: Any, depth: int = 0) -> Any:
    """Returns the value with numbers, booleans and nulls taken out of their quotes, and whole floats made integers."""
    if isinstance(value, dict) and depth < _DEEPEST:
        return {key: plain(one, depth + 1) for key, one in value.items()}
    if isinstance(value, list) and depth < _DEEPEST:
        return [plain(one, depth + 1) for one in value]
    if isinstance(value, str):
        text = value.strip().lower()
        value = float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def sampling_defaults(folder: Path) -> Json:
    """Returns the keys under general.sampling. Whatever else in the file would change a reply is named in a warning."""
    path = folder / GENERATION
    settings = {}
    given = {name: value for name, value in plain(read_optional(path)).items() if value is not None}
    if given.get("top_k") == -1:  # vLLM's way to switch it off
        given["top_k"] = 0
    for name, (key, most) in _SAMPLING.items():
        if name not in given:
            continue
        value = given[name]
        whole = name == "top_k"
        if type(value) in ((int,) if whole else (int, float)) and 0 <= value <= most:
            settings[key] = value if whole else float(value)
        else:
            wanted = "a whole number" if whole else "a number from 0 to 1" if most == 1 else "a number from 0 up"
            log.warning("%s: %s is %.40r, not %s, so it is left out.", path, name, value, wanted)
    unused = [name for name, neutral in _NOT_CARRIED.items() if given.get(name, neutral) != neutral]
    if unused:
        log.warning("%s: a GGUF has no place for %s. Set what you need with each request.", path, ", ".join(unused))
    if given.get("do_sample") is False and settings.get("temp") != 0:
        log.warning("%s: do_sample is false, which a GGUF has no place for. Pass --temperature 0 for that.", path)
    return settings


def token_ids(folder: Path, role: str, size: int) -> list[int]:
    """Returns the ids that the model's files give for a role, such as "eos". `size` is that of the vocabulary."""
    key = f"{role}_token_id"
    config = read_optional(folder / "config.json")
    sources = (
        (GENERATION, read_optional(folder / GENERATION)),
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
    )
    for name, source in sources:
        value = plain(source.get(key))
        if value in (None, []):
            continue
        listed = value if isinstance(value, list) else [value]
        ids = [one for one in listed if type(one) is int and 0 <= one < size]
        if len(ids) < len(listed) and role in ("bos", "eos"):  # a pad token is often -1, and changes nothing
            log.warning("%s: %s is %.60r. What is not an id below %d is left out.", folder / name, key, value, size)
        return ids
    return []


def suppressed_tokens(folder: Path, size: int) -> list[int]:
    """Returns the ids that the model must never draw. `size` is that of the vocabulary."""
    value = plain(read_optional(folder / GENERATION).get("suppress_tokens")) or []
    listed = value if isinstance(value, list) else [value]
    ids = [one for one in listed if type(one) is int and 0 <= one < size]
    if len(ids) < len(listed):
        log.warning("%s: what is not an id below %d is left out of suppress_tokens.", folder / GENERATION, size)
    return ids


def misread_by_version_2(folder: Path) -> bool:
    """Whether version 2 of the converter lost or mistook a value of this checkpoint, for how it was written."""
    with suppress(HotsetError):  # which cannot be converted again either
        generation = read_optional(folder / GENERATION)
        config = read_optional(folder / "config.json")
        tokenizer = read_optional(folder / "tokenizer_config.json")
        parts = (generation, config, config.get("text_config"), config.get("rope_scaling"), tokenizer)
        values = [pair for part in parts if isinstance(part, dict) for pair in part.items()]
        return generation.get("top_k") == -1 or any(_misread(key, value) for key, value in values)
    return False


def _misread(key: str, value: object) -> bool:
    if key in _SAMPLING or key.endswith("_token_id"):
        loose = str if key in _SAMPLING else (str, float)
        return any(isinstance(one, loose) for one in (value if isinstance(value, list) else [value]))
    return isinstance(value, str) and plain(value) is False
