"""What `run` and `chat` make of their arguments and of standard input."""

import json
import os
import sys

import pytest

from hotset import LLM
from hotset.cli import invoke, stdin
from support.tiny import IM_START

TEXT = "Café “au lait”\n"


@pytest.fixture
def flags(tiny):
    return ["-m", str(tiny), "--device", "cpu", "--pool-workers", "0", "--max-tokens", "2", "--logit-bias", "97=100"]


@pytest.fixture
def asked(monkeypatch):
    """The last message of each chat that reaches the model."""
    texts = []
    stream = LLM.stream

    def spy(llm, prompt, **options):
        texts.append(prompt[-1]["content"])
        return stream(llm, prompt, **options)

    monkeypatch.setattr(LLM, "stream", spy)
    return texts


@pytest.mark.parametrize(
    ("parts", "piped", "prompt"),
    [
        (["Summarise", "-"], TEXT, f"Summarise\n\n{TEXT}"),
        (["-", "Summarise"], "notes", "notes\n\nSummarise"),
        (["-"], TEXT, TEXT),
        ([], TEXT, TEXT),
        ([], "\ufeffa\r\nb", "a\r\nb"),
        (["Summarise"], TEXT, "Summarise"),
    ],
)
def test_standard_input_joins_the_prompt(hotset, flags, asked, parts, piped, prompt):
    assert hotset("run", *parts, *flags, stdin=piped.encode())[:2] == (0, "aa\n")
    assert asked == [prompt]


def test_an_empty_pipe_beside_a_prompt_is_refused(hotset, flags):
    status, _, err = hotset("run", "Summarise", "-", *flags)
    assert (status, "Standard input is empty" in err) == (2, True)


@pytest.mark.parametrize("command", [["run", "-"], ["chat"]])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("utf-16"), "0xff at offset 0"),
        (TEXT.encode("cp1252"), "0xe9 at offset 3"),
        ("Hello\n".encode("utf-16-le"), "NUL"),
        ("Hello\n".encode("utf-16-be"), "NUL"),
    ],
)
def test_other_encodings_are_refused_by_name(hotset, flags, asked, command, data, cause):
    status, out, err = hotset(*command, *flags, stdin=data)
    assert (status, out, asked) == (2, "", [])
    assert [word for word in ("not UTF-8", cause, "UTF-16", "cp1252", "iconv") if word not in err] == []


def test_an_argument_in_another_encoding_is_refused(hotset, flags):
    status, _, err = hotset("run", os.fsdecode(TEXT.encode("cp1252")), *flags)
    assert (status, "The prompt is not UTF-8: it has the byte 0xe9" in err) == (2, True)


def test_chat_reads_a_file_from_batches_and_names_a_bad_line(hotset, flags, asked):
    status, out, err = hotset("chat", *flags, stdin="\ufeffCafé\r\n/bye\r\n".encode() + b"caf\xe9\r\n")
    assert (status, out, asked) == (2, "aa\naa\n", ["Café", "/bye"])
    assert "Line 3 of standard input" in err


@pytest.mark.parametrize("command", ["run", "chat"])
def test_endless_input_is_refused(flags, monkeypatch, capsys, command):
    monkeypatch.setattr(stdin, "MAX_BYTES", 1 << 20)
    with open("/dev/zero") as zeros:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", zeros)
        assert invoke([command, *flags]) == 2
    assert "over the limit of 1 MiB" in capsys.readouterr().err


@pytest.mark.parametrize(("early", "late"), [(b"", b""), (b"notes", b""), (b"", b"notes")])
def test_a_pipe_is_warned_of_but_never_read_or_awaited(flags, monkeypatch, caplog, early, late):
    reading, writing = os.pipe()
    close = LLM.close
    monkeypatch.setattr(LLM, "close", lambda llm: (os.write(writing, late), close(llm)))
    with os.fdopen(reading) as pipe:
        with os.fdopen(writing, "wb", buffering=0) as feed:
            feed.write(early)
            monkeypatch.setattr(sys, "stdin", pipe)
            assert invoke(["run", "Summarise", *flags]) == 0
        assert pipe.buffer.read() == early + late
    assert caplog.text.count("left unread") == bool(early + late)


@pytest.mark.parametrize(("parts", "warned"), [(["x"], True), (["x", "-"], False)])
def test_a_file_is_warned_of_unless_it_was_read(flags, monkeypatch, caplog, tmp_path, parts, warned):
    (tmp_path / "notes").write_text("notes")
    with (tmp_path / "notes").open() as notes:
        monkeypatch.setattr(sys, "stdin", notes)
        assert invoke(["run", *parts, *flags]) == 0
    assert ("left unread" in caplog.text) == warned


def test_a_raw_prompt_has_control_tokens_unless_told(hotset, tiny):
    flags = ["-m", tiny, "--device", "cpu", "--max-tokens", 4, "--temperature", 0, "--json"]
    text = "<|im_start|>x"
    with LLM(tiny, device="cpu", max_tokens=4, temperature=0) as llm:
        as_token = llm.generate([IM_START, ord("x")])
        as_text = llm.generate(text)
        in_chat = llm.chat([{"role": "user", "content": text}])
    # A context of 8 would not hold the text's 13 tokens, so the check before loading must read it in the same way.
    for extra, wanted in ((["--raw", "--ctx", 8], as_token), (["--raw", "--no-parse-special"], as_text), ([], in_chat)):
        got = json.loads(hotset("run", text, *flags, *extra)[1])
        assert (got["tokens"], got["stats"]["prompt_tokens"]) == (wanted.tokens, wanted.stats["prompt_tokens"])
