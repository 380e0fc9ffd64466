import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotset.text.tokens.stream import TextStream
from hotset.text.tokens.tokenizer import Tokenizer
from support.text import QUICK, byte_metadata, model_file

TOKENIZER = Tokenizer(model_file(byte_metadata()))


def stream(ids, stop=()):
    text = TextStream(TOKENIZER, stop)
    return [*map(text.push, ids), text.finish()], text.stop_string


def test_a_character_split_over_tokens_waits():
    assert stream(TOKENIZER.encode("ж😀")) == (["", "ж", "", "", "", "😀", ""], None)


def test_a_character_that_never_ends_shows_at_the_finish():
    assert stream(TOKENIZER.encode("a😀")[:-1])[0] == ["a", "", "", "", "\ufffd"]


def test_a_stop_string_over_several_tokens_is_never_shown():
    assert stream(TOKENIZER.encode("7 8 9 1"), ["8 9"]) == (["7", " ", "", "", "", "", "", ""], "8 9")


def test_a_stop_string_that_begins_inside_a_token():
    assert stream(TOKENIZER.encode("?\n"), ["\n"]) == (["?", ""], "\n")


def test_a_near_match_is_shown_once():
    assert stream(TOKENIZER.encode(" Eve!"), ["Eve:"]) == ([" ", "Eve!", ""], None)
    assert stream(TOKENIZER.encode(" Eve"), ["Eve:"]) == ([" ", "Eve"], None)


@pytest.mark.parametrize("stop", ["bc", ["", "bc"]])
def test_stop_as_people_give_it(stop):
    assert "".join(stream(TOKENIZER.encode("acbcd"), stop)[0]) == "ac"


def test_control_tokens_and_padding_are_not_shown():
    ids = [*TOKENIZER.encode("<|im_start|><think>", special=True), TOKENIZER.size - 1, TOKENIZER.size + 5]
    assert stream(ids)[0] == ["", "<think>", "", "", ""]


@QUICK
@given(st.lists(st.integers(0, TOKENIZER.size)))
def test_the_pieces_of_any_ids_join_to_the_whole(ids):
    assert "".join(stream(ids)[0]) == TOKENIZER.decode(ids)


@QUICK
@given(st.text(" Eve\n?ж"), st.lists(st.text(" Eve\n?ж", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_completed(text, stop):
    expected = text, None
    for end in range(len(text), 0, -1):
        if found := max((one for one in stop if text[:end].endswith(one)), key=len, default=None):
            expected = text[: end - len(found)], found
    pieces, matched = stream(TOKENIZER.encode(text), stop)
    assert ("".join(pieces), matched) == expected
