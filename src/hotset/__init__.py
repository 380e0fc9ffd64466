"""Run mixture-of-experts models that are too big for the GPU."""

from typing import TYPE_CHECKING

from hotset.host.errors import HotsetError

if TYPE_CHECKING:
    from hotset.llm import LLM

__all__ = ["LLM", "HotsetError"]


def __getattr__(name: str) -> object:
    """`LLM` brings NumPy and the native module with it, which `hotset --help` can do without."""
    if name == "LLM":
        from hotset.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
