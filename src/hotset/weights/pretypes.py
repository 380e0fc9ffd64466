"""What the names in a GGUF's `tokenizer.ggml.pre` stand for: how text is cut into words before byte-level merging."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreType:
    splits: tuple[str, ...]  # applied in turn; each match and each gap between matches becomes a word
    nfc: bool = False
    whole_words: bool = False  # a word found whole in the vocabulary skips merging


GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_DIGITS = r"\p{N}{1,3}"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str) -> str:
    return "|".join((_SUFFIX, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))


def _by_case(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_QWEN35 = "|".join((_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES))
_DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)

# The converter writes the first name that fits. Granite 3's files say "refact", and its tokenizer.json does not cut
# at digits, although llama.cpp does: they differ where several spaces come before a number.
PRE_TYPES: dict[str, PreType] = {
    name: pre_type
    for names, pre_type in (
        ("gpt-2 default phi-2 refact", PreType((GPT2_SPLIT,))),
        ("olmo mpt", PreType((GPT2_SPLIT,), nfc=True)),
        ("smollm starcoder codeshell", PreType((DIGIT, GPT2_SPLIT))),
        ("command-r", PreType((DIGIT, GPT2_SPLIT), nfc=True)),
        ("qwen2 deepseek-r1-qwen", PreType((_by_letters(DIGIT),), nfc=True)),
        ("qwen35", PreType((_QWEN35,), nfc=True)),
        ("stablelm2", PreType((_by_letters(DIGIT),))),
        ("llama-bpe llama3 llama-v3 glm4 glm5", PreType((_by_letters(_DIGITS),), whole_words=True)),
        ("dbrx smaug-bpe chatglm-bpe", PreType((_by_letters(_DIGITS),))),
        ("tekken pixtral", PreType((_by_case(DIGIT, ""),), whole_words=True)),
        ("gpt-4o llama4", PreType((_by_case(_DIGITS, _SUFFIX + "?"),), whole_words=True)),
        ("deepseek-v3", PreType((_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK))),
    )
    for name in names.split()
}
