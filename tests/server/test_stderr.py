"""A standard error that nobody reads."""

import os
import re
from contextlib import closing

import pytest

from hotset.server import stderr
from support.scripted import PATIENCE


@pytest.mark.parametrize("blocking", [True, False])
def test_what_does_not_fit_is_dropped_and_counted(monkeypatch, blocking):
    monkeypatch.setattr(stderr, "MAX_BYTES", 10_000)
    source, sink = os.pipe()
    os.set_blocking(sink, blocking)
    with os.fdopen(source) as reader, closing(os.fdopen(sink, "w")):
        stream = stderr.DroppingStream(sink, "utf-8")
        for number in range(3000):
            stream.write(f"{number:99}\n")
        seen = notices = 0
        while seen < 3000:
            line = reader.readline()
            if dropped := re.match(r"Dropped (\d+) lines", line):
                seen += int(dropped[1])
                notices += 1
            else:
                assert int(line) == seen
                seen += 1
        assert (seen, notices > 0) == (3000, True)
        stream.write("é\ud800\x1b[2J\n")
        assert reader.readline() == "é\\ud800\\x1b[2J\n"
        stream.drain(PATIENCE)


def test_a_reader_that_has_gone_is_no_error():
    source, sink = os.pipe()
    os.close(source)
    with closing(os.fdopen(sink, "w")):
        stream = stderr.DroppingStream(sink, "utf-8")
        assert stream.write("lost\n") == 5
        stream.drain(PATIENCE)
