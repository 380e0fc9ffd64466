import io
import sys

import pytest

from hotset.cli import invoke
from support.tiny import write_tiny


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("cli") / "tiny.gguf", context=1 << 16)


@pytest.fixture
def hotset(capsys, monkeypatch):
    """Runs a command in this process, and returns its status, output and errors."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return invoke([str(argument) for argument in arguments]), *capsys.readouterr()

    return call
