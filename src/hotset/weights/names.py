"""What a MODEL argument names: a path, or a repository on the hub."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from hotset.host.errors import HotsetError

_SITE = r"(?:hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)"
_REPO = r"(?P<repo>[A-Za-z0-9_][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*)"
_HUB_NAME = re.compile(rf"{_SITE}?{_REPO}/?(?::(?P<quant>[\w./+()-]*))?", re.IGNORECASE)
# A repository's page, or that of a folder or a file in it, as a browser gives the address.
_HUB_PAGE = re.compile(
    rf"{_SITE}{_REPO}(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+))?(?:/(?P<quant>[^?#]*))?(?:[?#].*)?", re.IGNORECASE
)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_model(model: str | Path) -> Path | HubName:
    """Reads the argument as a path if that exists, or else as a hub name."""
    text = str(model)
    with suppress(OSError, RuntimeError):  # a name too long for a path, or an unknown user's home
        if text and (path := Path(text).expanduser()).exists():
            return path.absolute()
    name = _HUB_NAME.fullmatch(text.strip()) or _HUB_PAGE.fullmatch(text.strip())
    if not name or name["repo"].lower().endswith((".gguf", ".safetensors")):
        raise HotsetError(
            f"{text or 'MODEL is empty'}: no such file or folder. Pass a GGUF file, a Hugging Face folder, "
            "a hub name such as org/repo:Q4_K_M, or a name from `hotset models`."
        )
    if (revision := name.groupdict().get("revision")) not in (None, "main"):
        raise HotsetError(
            f"{text}: hotset fetches only a repository's main branch. Pass {name['repo']}, or get this revision "
            f"with `hf download {name['repo']} --revision {revision}` and pass the path that it prints."
        )
    quant = unquote(name["quant"] or "").strip("/")
    if quant.lower() in ("", "latest"):  # Ollama's tag for the default
        return HubName(name["repo"])
    return HubName(name["repo"], quant)
