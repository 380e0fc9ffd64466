"""What a MODEL argument names, and which of several GGUF files a quant's name picks."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.weights.gguf import SHARD_NAME, shard_names

# With none named, the first of these that is on offer.
DEFAULT_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q5_K_M", "Q5_K_S", "Q5_K", "Q6_K", "Q8_0", "BF16", "F16", "F32")

_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?::(?P<quant>[\w./-]+))?", re.ASCII
)
# A repository's list of files, or one GGUF in it, as a browser gives the address.
_HUB_PAGE = re.compile(
    r"(?:https?://)?(?:hf|huggingface)\.co/(?P<repo>\w[\w.-]*/\w[\w.-]*)/"
    r"(?:tree/main/?|(?:blob|resolve)/main/(?P<quant>[\w./-]+\.gguf)(?:\?.*)?)",
    re.ASCII,
)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(mtp-|ple-|\.)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])([it]?q\d\w*|mxfp4\w*|(?:bf|fp?)(?:16|32))(?![a-z0-9])", re.IGNORECASE)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_model(model: str | Path) -> Path | HubName:
    """A path that exists, or else a hub name."""
    text = str(model)
    with suppress(OSError, RuntimeError):  # a name too long for a path, or an unknown user's home
        if text and (path := Path(text).expanduser()).exists():
            return path.absolute()
    name = _HUB_NAME.fullmatch(text) or _HUB_PAGE.fullmatch(text)
    if name and not name["repo"].lower().endswith((".gguf", ".safetensors")):
        return HubName(name["repo"], name["quant"])
    raise HotsetError(
        f"{text or 'MODEL is empty'}: no such file or folder. "
        "Pass a GGUF file, a Hugging Face folder, a hub name such as org/repo:Q4_K_M, or a name from `hotset models`."
    )


def gguf_models(files: Iterable[str]) -> list[str]:
    """The first file of each model among these, the plainest names first."""
    models = {
        shard_names(shard)[0] if (shard := SHARD_NAME.fullmatch(file)) else file
        for file in files
        if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file)
    }
    return sorted(models, key=lambda file: (len(file), file))


def choose_gguf(files: Iterable[str], quant: str | None) -> list[str]:
    """All the shards of the model that `quant` picks, or none. It may also be a file's name, or any shard's."""
    models = gguf_models(files)
    if quant and (named := SHARD_NAME.fullmatch(quant)):
        quant = shard_names(named)[0]
    matches = [file for wanted in ([quant] if quant else DEFAULT_QUANTS) for file in models if _mentions(file, wanted)]
    if not matches and not quant and len(models) == 1:
        matches = models
    if not matches:
        return []
    return shard_names(shard) if (shard := SHARD_NAME.fullmatch(matches[0])) else matches[:1]


def table_name(model: str) -> str:
    """The name of the file that has the n-gram table, beside a model that was written without it."""
    return "ple-" + model.removeprefix("no-ple-")


def quants_on_offer(files: Iterable[str]) -> list[str]:
    return sorted({(_QUANT.findall(file.upper()) or [file])[-1] for file in gguf_models(files)})


def _mentions(file: str, quant: str) -> bool:
    """As a whole word, so that Q4_K is not found in Q4_K_M, nor F16 in BF16."""
    file, quant = (re.sub(r"fp(?=16|32)", "f", text.lower()) for text in (file, quant))
    return re.search(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", file) is not None
