"""The tables of docs/switching.md. Run this file to rewrite them after a change to cli/foreign.py."""

import re
from pathlib import Path

from hotset.cli.foreign import LACKING, LACKING_COMMANDS, NEEDLESS, SAME, SAME_COMMANDS

PAGE = Path(__file__).parents[2] / "docs" / "switching.md"
FIRST_HEADING = "## Commands"


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def sentence(text):
    """Marks the flags in a message as code."""
    text = re.sub(r"`[^`]*`|(?<![\w-])(--?[a-z][\w-]*)", lambda match: code([match[1]]) if match[1] else match[0], text)
    return f"{text if text.startswith('hotset') else text[0].upper() + text[1:]}."


def section(heading, columns, rows):
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([heading, "", lines[0], "|---" * len(columns) + "|", *lines[1:], ""])


def grouped(pairs):
    """Joins the names that share a text."""
    names = {}
    for spellings, text in pairs:
        names.setdefault(text, []).extend(spellings)
    return [(code(spellings), text) for text, spellings in names.items()]


def same_row(entry):
    where = f"In {code(entry.commands)}." if entry.commands else ""
    return code(entry.names), code([entry.ours]), f"{where} {entry.note}".strip()


def lacking_text(entry):
    return sentence(entry.remedy) + (f" Accepted with {code(entry.off)}." if entry.off else "")


def tables():
    commands = grouped(([name], f"Accepted for `hotset {ours}`.") for name, ours in SAME_COMMANDS.items())
    commands += [(code(names.split()), sentence(remedy)) for names, remedy in LACKING_COMMANDS.items()]
    needless = grouped((entry.names, sentence(entry.reason)) for entry in NEEDLESS)
    lacking = grouped((entry.names, lacking_text(entry)) for entry in LACKING)
    return "\n".join(
        [
            section(FIRST_HEADING, ("theirs", "in hotset"), commands),
            section("## Flags that are accepted", ("theirs", "ours", "note"), map(same_row, SAME)),
            section("## Flags that are passed over", ("theirs", "why"), needless),
            section("## Flags that are refused", ("theirs", "instead"), lacking),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(FIRST_HEADING)[0] + tables())
