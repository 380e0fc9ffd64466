from contextlib import ExitStack
from functools import cache

import pytest

from support.scripted import open_scripted
from support.shapes import WITH_MTP
from support.tiny import write_hollow, write_tiny


@pytest.fixture(scope="session")
def long_tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("engine") / "tiny.gguf", context=8192)


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    """A family's file with no weights, and with an MTP layer if the family has them."""

    @cache
    def write(family):
        path = tmp_path_factory.mktemp("engine") / f"{family}.gguf"
        return write_hollow(path, family, formats="F32", context=1 << 17, mtp=family in WITH_MTP)

    return write


@pytest.fixture
def scripted(hollow):
    """Opens an LLM on a scripted backend, and returns both. It drafts only if asked to."""
    with ExitStack() as stack:

        def open_one(*script, family="qwen3moe", **options):
            llm, backend = open_scripted(hollow(family), *script, **{"spec": "off", "ctx": 8192} | options)
            stack.enter_context(llm)
            stack.callback(backend.resume)
            return llm, backend

        yield open_one
