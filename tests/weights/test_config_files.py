"""A checkpoint's config files give the same model however they are written, or the user is told."""

import json

import pytest

from hotset.host.errors import HotsetError
from hotset.models import locate_model
from hotset.weights.cache import cache_folder
from hotset.weights.convert import convert
from hotset.weights.gguf import ModelFile
from support.checkpoints import edit_config, write_plain_checkpoint

GENERATION = "generation_config.json"
TEMPLATE = "{{ messages[0].content }} é\n"
CLEAN = {
    GENERATION: {"temperature": 0.6, "top_k": 20, "top_p": 1, "eos_token_id": [257, 3], "bos_token_id": 2},
    "tokenizer_config.json": {"add_bos_token": False, "chat_template": TEMPLATE},
    "tokenizer.json": {"model": {"vocab": {"a": 0}, "merges": []}, "pre_tokenizer": {"type": "ByteLevel"}},
}


@pytest.fixture
def source(tmp_path):
    write_plain_checkpoint(folder := tmp_path / "source")
    for name, values in CLEAN.items():
        edit_config(folder, name, **values)
    return folder


def converted(source):
    return convert(source, source.parent / "out.gguf")


def metadata(source):
    return ModelFile.open(converted(source)).metadata


def respelled(value, spell):
    if isinstance(value, dict):
        return {key: respelled(one, spell) for key, one in value.items()}
    if isinstance(value, list):
        return [respelled(one, spell) for one in value]
    return value if isinstance(value, str) else spell(value)


def test_a_quoted_temperature_and_a_float_id_are_kept(source, caplog):
    edit_config(source, GENERATION, temperature="0.6", eos_token_id=[257.0])
    found = metadata(source)
    assert found["general.sampling.temp"] == pytest.approx(0.6)
    assert found["tokenizer.ggml.eos_token_id"] == 257
    assert caplog.text == ""


def test_suppressed_tokens_are_kept(source, caplog):
    edit_config(source, GENERATION, suppress_tokens=[9, 4, 320])
    assert metadata(source)["tokenizer.ggml.suppress_tokens"].tolist() == [9, 4]
    assert "not an id below 320" in caplog.text


@pytest.mark.parametrize(
    "spell",
    [str, json.dumps, lambda value: f" {value} ", lambda value: value if type(value) is bool else float(value)],
    ids=["as Python prints", "as JSON, quoted", "padded", "floats"],
)
def test_any_spelling_of_numbers_and_booleans_gives_the_same_file(source, spell):
    clean = converted(source).read_bytes()
    for name in ("config.json", GENERATION, "tokenizer_config.json"):
        edit_config(source, name, **respelled(json.loads((source / name).read_text()), spell))
    assert converted(source).read_bytes() == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same_file(source, encoding):
    clean = converted(source).read_bytes()
    for path in source.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    assert converted(source).read_bytes() == clean


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"temperature": "0,6"}, "temperature is '0,6'"),
        ({"temperature": [0.6]}, "temperature is [0.6]"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 95}, "top_p is 95, not a number from 0 to 1"),
        ({"top_k": 0.5}, "top_k is 0.5, not a whole number"),
        ({"eos_token_id": [257, 999]}, "eos_token_id is [257, 999]"),
        ({"eos_token_id": "<|end|>"}, "eos_token_id is '<|end|>'"),
        ({"eos_token_id": True}, "eos_token_id is True"),
        ({"presence_penalty": 1.5, "stop_strings": ["x"], "num_beams": 1}, "for presence_penalty, stop_strings."),
        ({"do_sample": False}, "--temperature 0"),
    ],
)
def test_what_cannot_be_kept_is_named(source, caplog, changes, words):
    edit_config(source, GENERATION, **changes)
    converted(source)
    assert [(GENERATION in message, words in message) for message in caplog.messages] == [(True, True)]


def test_a_top_k_of_minus_one_switches_it_off(source):
    edit_config(source, GENERATION, top_k=-1)
    assert metadata(source)["general.sampling.top_k"] == 0


@pytest.mark.parametrize(
    ("key", "value"), [("tie_word_embeddings", "no"), ("hidden_size", "12 8"), ("rope_theta", "x")]
)
def test_a_setting_of_unclear_meaning_is_refused(source, key, value):
    edit_config(source, **{"rope_parameters": None, key: value})
    with pytest.raises(HotsetError, match=f"{key} is missing or is not"):
        converted(source)


@pytest.mark.parametrize("name", [GENERATION, "tokenizer_config.json", "chat_template.jinja"])
def test_a_link_to_a_deleted_file_is_not_taken_for_no_file(source, name):
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to("gone")
    with pytest.raises(HotsetError, match=name):
        converted(source)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "\ufeff" + TEMPLATE.replace("\n", "\r\n")),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        ("chat_template.json", json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]})),
        ("chat_template.json", json.dumps({"chat_template": {"default": TEMPLATE, "rag": "x"}})),
    ],
)
def test_a_template_in_a_file_of_its_own_wins(source, name, text):
    edit_config(source, "tokenizer_config.json", chat_template="older")
    (source / name).write_bytes(text.encode())
    assert metadata(source)["tokenizer.chat_template"] == TEMPLATE


def as_version_2_left_it():
    """Its records name no version. Gives the time at which the conversion was made."""
    (path,) = cache_folder().glob("*.json")
    record = json.loads(path.read_text())
    del record["converter_version"]
    path.write_text(json.dumps(record))
    return next(cache_folder().glob("*.gguf")).stat().st_mtime_ns


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("name", "changes", "misread"),
    [
        (GENERATION, {}, False),
        (GENERATION, {"top_k": 20.0}, False),
        (GENERATION, {"temperature": "0.6"}, True),
        (GENERATION, {"eos_token_id": [257.0]}, True),
        ("tokenizer_config.json", {"add_bos_token": "false"}, True),
    ],
)
def test_an_earlier_conversion_is_made_again_only_if_it_misread(hub, source, on_hub, name, changes, misread):
    edit_config(source, name, **changes)
    model = "org/m" if on_hub else source
    if on_hub:
        source.rename(hub.repo("org/m"))
    locate_model(model, progress=False)
    made = as_version_2_left_it()
    hub.down = True
    again = locate_model(model, progress=False).stat().st_mtime_ns
    assert (again != made) == misread
    assert locate_model(model, progress=False).stat().st_mtime_ns == again
