"""The backends, by the names that --device gives them. Each is imported when it is first asked for."""

from importlib import import_module

from hotset.backends.provider import Provider

_MODULES = {"cpu": "hotset.backends.cpu.provider", "cuda": "hotset.backends.cuda.provider"}
ACCELERATOR = "cuda"  # what --device auto tries before the CPU


def provider(name: str) -> Provider:
    found: Provider = import_module(_MODULES[name]).PROVIDER
    return found
