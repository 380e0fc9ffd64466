from contextlib import ExitStack
from functools import cache

import pytest

from support.scripted import babble
from support.serving import puppet
from support.text import write_styled


@pytest.fixture(scope="session")
def styled(tmp_path_factory):
    """The file of a tiny model, by its style of tool calls."""
    folder = tmp_path_factory.mktemp("server")
    return cache(lambda style: write_styled(folder / f"{style}.gguf", style))


@pytest.fixture(scope="module")
def puppets(styled):
    with ExitStack() as stack:
        yield cache(lambda style: stack.enter_context(puppet(styled(style))))


@pytest.fixture
def server(puppets):
    """Shared by a module's tests. It writes Qwen's JSON calls."""
    puppets("json").backend.script = babble
    return puppets("json")


@pytest.fixture
def own(styled):
    """Opens a server for one test."""
    with ExitStack() as stack:
        yield lambda style="json", **options: stack.enter_context(puppet(styled(style), **options))
