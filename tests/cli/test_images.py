"""`--image` and `/image`."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from hotset import LLM
from hotset.cli.chat.conversation import Conversation
from hotset.cli.chat.interactive import InteractiveChat
from hotset.engine.engine import Engine
from support.pictures import noise, saved
from support.seeing import write_seeing

PICTURES = {"a.png": noise(1), "b c.png": noise(2)}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("seeing"), context=1024)


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """The names of the images in each prompt that reaches the engine. Their files are in the working folder."""
    monkeypatch.chdir(tmp_path)
    for name, picture in PICTURES.items():
        picture.save(name)
    (tmp_path / "cut.png").write_bytes(saved(noise())[:300])
    names = {picture.tobytes(): name for name, picture in PICTURES.items()}
    prompts = []

    def record(engine, request, submit=Engine.submit):
        prompts.append([names[span.image.pixels.tobytes()] for span in request.prompt.spans])
        submit(engine, request)

    with mock.patch.object(Engine, "submit", record):
        yield prompts


def test_run_and_chat_show_the_files_of_the_flag(hotset, seeing, shown):
    flags = ["-m", seeing, "--device", "cpu", "--pool-workers", 0, "--max-tokens", 1]
    assert hotset("run", *flags, "--image", "b c.png", "--image", "a.png,b c.png", "Hi")[0] == 0
    assert hotset("chat", *flags, "--image", "a.png", stdin=b"one\ntwo\n/clear\nthree\n")[0] == 0
    assert shown == [["b c.png", "a.png", "b c.png"], ["a.png"], ["a.png"], []]


def test_a_model_that_cannot_see_is_warned_of_once(hotset, seeing, shown, caplog):
    flags = ["-m", seeing, "--mmproj", "off", "--device", "cpu", "--pool-workers", 0, "--max-tokens", 1]
    assert hotset("run", *flags, "--image", "a.png", "Hi")[0] == 0
    assert (caplog.text.count("The model cannot see it"), shown) == (1, [[]])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--image", "cut.png"], "cut.png cannot be read: it is damaged"),
        (["--image", "none.png"], "none.png: cannot read it (No such file"),
        (["--image", "a.png", "--raw"], "--image needs the chat template"),
    ],
)
def test_a_bad_image_is_refused_before_the_model_is_looked_for(hotset, shown, flags, words):
    status, _, errors = hotset("run", "-m", "none.gguf", *flags, "Hi")
    assert (status, words in errors) == (2, True)


def test_the_command_adds_images_to_the_next_message_and_they_are_saved(seeing, shown, monkeypatch, capsys):
    typed = ["/image a.png", "/image off", "/image cut.png", "/image b\\ c.png", "one", "/retry", "/save chat.json"]
    typed += ["/clear", "two", "/load chat.json", "/image 'a.png'", "three", "/bye"]
    keyboard = SimpleNamespace(prompt=iter(typed).__next__)
    monkeypatch.setattr("hotset.cli.chat.interactive.open_keyboard", lambda: nullcontext(keyboard))
    with LLM(seeing, device="cpu", pool_workers=0, max_tokens=1) as llm:
        InteractiveChat(llm, Conversation(), [], "auto", stats=False).run()
    assert shown == [["b c.png"], ["b c.png"], [], ["b c.png", "a.png"]]
    assert "cut.png cannot be read" in capsys.readouterr().err
