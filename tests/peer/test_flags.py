"""The table of llama.cpp's flags, against the flags that its own programs list."""

import re
import subprocess

import pytest
import typer

from hotset import HotsetError
from hotset.cli import app
from hotset.cli.foreign import FLAGS, Lacking
from hotset.cli.spelling import flags_of, respell_line

pytestmark = pytest.mark.peer

COMMANDS = {name: flags_of(command) for name, command in typer.main.get_command(app).commands.items()}


@pytest.fixture(scope="module")
def theirs(peer):
    """For each of llama-server's flags, its spellings and whether it takes a value."""
    text = subprocess.run([peer / "cpu/bin/llama-server", "--help"], capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"^(-[\w.-]+(?:, +-[\w.-]+)*)( \S)?", text, re.MULTILINE)
    flags = [(re.split(r", +", names), bool(value)) for names, value in rows if not names.startswith("---")]
    assert len(flags) > 150
    return flags


def test_a_flag_that_is_accepted_takes_a_value_as_theirs_does(theirs):
    accepted = [entry for entry in FLAGS if not isinstance(entry, Lacking)]
    wrong = [
        name
        for names, valued in theirs
        for name in names
        for entry in accepted
        if entry.matches(name) and bool(entry.value) != valued
    ]
    assert wrong == []


def test_no_flag_of_theirs_is_taken_for_a_model_or_a_misspelling(theirs):
    misread = {}
    for names, valued in theirs:
        for name in set(names) - {"-m", "--usage", "--version"}:
            try:
                if "-m" in respell_line(["serve", name, *["1"] * valued], COMMANDS):
                    misread[name] = "a model"
            except HotsetError as error:
                if "Did you mean" in str(error) or "Unexpected" in str(error):
                    misread[name] = str(error)
    assert misread == {}
