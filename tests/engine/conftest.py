from contextlib import ExitStack

import pytest

from support.scripted import open_scripted
from support.tiny import write_tiny


@pytest.fixture(scope="session")
def long_tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("engine") / "tiny.gguf", context=8192)


@pytest.fixture
def scripted(long_tiny):
    """Opens an LLM on a scripted backend, and returns both. It drafts only if asked to."""
    with ExitStack() as stack:

        def open_one(*script, **options):
            llm, backend = open_scripted(long_tiny, *script, **{"spec": "off"} | options)
            stack.enter_context(llm)
            stack.callback(backend.resume)
            return llm, backend

        yield open_one
