import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset.host.errors import HotsetError
from hotset.models import load_model
from hotset.weights.convert import CONVERTER_VERSION, TYPES, convert, writer
from hotset.weights.convert.encode import encode
from hotset.weights.formats import FORMATS
from hotset.weights.gguf import ModelFile
from hotset.weights.tensor import Tensor
from support.checkpoints import edit_config, write_plain_checkpoint
from support.quantise import quantise

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def source(tmp_path):
    write_plain_checkpoint(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "m.gguf"


@pytest.mark.parametrize("stored", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("wanted", TYPES.values(), ids=TYPES)
def test_rows_are_encoded_as_the_gguf_package_does(tmp_path, stored, wanted):
    values = np.random.default_rng(0).standard_normal((200, 256), np.float32)
    values[0], values[1, ::32] = 0, -1000
    values[2] = np.arange(256) % 32 - 15.5  # with the next line, exact halves
    values[2, ::32] = 127
    quantise(values, stored).tofile(tmp_path / "rows")
    rows = Tensor("rows", values.shape, FORMATS[stored], tmp_path / "rows", 0)
    np.testing.assert_array_equal(encode(rows, wanted), quantise(rows.floats(), wanted.name))


@pytest.mark.parametrize("name", TYPES)
def test_each_tensor_gets_its_format(tmp_path, out, name, monkeypatch):
    monkeypatch.setattr(writer, "PIECE_WEIGHTS", 1000)
    given = write_plain_checkpoint(tmp_path / "source", dtype=np.float16, intermediate_size=40)
    file, wanted = ModelFile.open(convert(tmp_path / "source", out, name.upper())), TYPES[name]
    interleave = np.arange(128).reshape(4, 2, 16).swapaxes(1, 2).ravel()
    for tensor, values, stored in (
        ("blk.0.attn_q", given["model.layers.0.self_attn.q_proj.weight"][interleave], wanted.name),
        ("blk.0.ffn_down", given[DOWN], "F16" if wanted.quantised else wanted.name),  # rows of 40 fill no block
        ("output", given["lm_head.weight"], "Q8_0" if wanted.quantised else wanted.name),
        ("output_norm", given["model.norm.weight"], "F32"),
    ):
        np.testing.assert_array_equal(file.tensors[f"{tensor}.weight"].read(), quantise(values, stored))
    assert file.metadata["hotset.converter_version"] == CONVERTER_VERSION
    assert load_model(file).name == "source"


def test_sampling_defaults(source, out):
    edit_config(
        source, "generation_config.json", temperature=1, top_k=20, top_p=0.5, min_p=None, repetition_penalty=1.25
    )
    metadata = ModelFile.open(convert(source, out)).metadata
    found = {key.rpartition(".")[2]: value for key, value in metadata.items() if key.startswith("general.sampling.")}
    assert found == {"temp": 1.0, "top_k": 20, "top_p": 0.5, "penalty_repeat": 1.25}


def test_memory_does_not_grow_with_a_tensor(tmp_path, out):
    table = write_plain_checkpoint(tmp_path / "source", vocab_size=100_000)["lm_head.weight"]
    tracemalloc.start()
    try:
        convert(tmp_path / "source", out)
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()


def test_progress_goes_to_standard_error(source, out, capsys):
    convert(source, out)
    assert capsys.readouterr() == ("", "")
    convert(source, out, progress=True)
    captured = capsys.readouterr()
    assert (captured.out, "Converting source to Q8_0" in captured.err) == ("", True)


def configured(**changes):
    return lambda folder: edit_config(folder, **changes)


def holding(name, values):
    return lambda folder: write_plain_checkpoint(folder, edit=lambda tensors: tensors.update({name: values}))


def indexed(shard):
    def spoil(folder):
        (folder / "model.safetensors").unlink()
        edit_config(folder, "model.safetensors.index.json", weight_map={DOWN: shard})

    return spoil


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (configured(model_type="gpt2"), "family is 'gpt2'"),
        (configured(quantization_config={"quant_method": "awq"}), "already quantised, by 'awq'"),
        (configured(hidden_act="gelu"), "hidden_act = 'gelu'"),
        (configured(attention_bias=True), "lacks the tensor layers.0.self_attn.q_proj.bias"),
        (configured(rope_scaling={"rope_type": "dynamic", "factor": 2}), "type 'dynamic'"),
        (configured(hidden_size=None), "hidden_size is missing"),
        (configured(intermediate_size=64), r"gate_proj.weight has shape \[96, 128\], where config.json"),
        (configured(num_hidden_layers=2**30), "lacks the tensor layers.1.input_layernorm"),
        (holding("model.extra.bias", np.zeros(4, np.float32)), "'model.extra.bias', which hotset does not implement"),
        (holding(DOWN, np.zeros((128, 96), np.int8)), "format I8"),
        (holding(DOWN, np.full((128, 96), np.nan, np.float32)), "down_proj.weight has weights that are not finite"),
        (indexed("model-00002-of-00002.safetensors"), "model-00002-of-00002.safetensors: cannot read"),
        (indexed("../model.safetensors"), "does not name files in its folder"),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "model.safetensors: the file is cut short"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "config.json: cannot read"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json: this is not valid JSON"),
    ],
)
def test_a_bad_source_is_refused_and_leaves_nothing(source, out, spoil, words):
    spoil(source)
    with pytest.raises(HotsetError, match=words):
        convert(source, out)
    assert list(out.parent.iterdir()) == []


def test_bad_arguments_destroy_nothing(source, out):
    before = {path: path.read_bytes() for path in source.iterdir()}
    for path in (*before, source):
        with pytest.raises(HotsetError, match="left alone"):
            convert(source, path)
    with pytest.raises(HotsetError, match="cannot write"):
        convert(source, source / "config.json" / "m.gguf")
    with pytest.raises(HotsetError, match=r"--type q3.*q8_0, q4_0, bf16, f32"):
        convert(source, out, "q3")
    with pytest.raises(HotsetError, match="this is a file"):
        convert(convert(source, out), out)
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize(("place", "words"), [("new/", "names a folder"), ("~nobody9/m.gguf", "no such home")])
def test_a_destination_that_is_no_file(source, place, words):
    with pytest.raises(HotsetError, match=words):
        convert(source, place)


def test_what_would_spoil_the_result_is_said_before_converting(source, out, caplog):
    convert(source, out)
    assert "has no tokenizer.json" in caplog.text
    (source / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    (source / "chat_template.jinja").write_bytes(b"\xff" * 1000)
    with pytest.raises(HotsetError, match=r"chat_template\.jinja cannot be read .{,200}$"):
        convert(source, out)
    edit_config(source, model_type="mixtral", num_local_experts=2, num_experts_per_tok=3)
    with pytest.raises(HotsetError, match="num_experts_per_tok"):
        convert(source, out)


def test_a_full_disk_is_refused_first(source, out, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(HotsetError, match=r"m\.gguf: it needs .* Make room"):
        convert(source, out)


@pytest.mark.parametrize("unnamed", [True, False], ids=["unnamed file", "named file"])
def test_an_interruption_keeps_the_old_file(source, out, monkeypatch, unnamed):
    def interrupt(rows, wanted):
        if rows.name == DOWN:
            raise KeyboardInterrupt
        return encode(rows, wanted)

    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    old = convert(source, out, "f32").read_bytes()
    monkeypatch.setattr(writer, "encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(source, out)
    assert (list(out.parent.iterdir()), out.read_bytes()) == ([out], old)


def test_a_killed_conversion_leaves_no_model(source, out):
    script = (
        "import os, signal, sys\n"
        "from hotset.weights.convert import convert, writer\n"
        "writer.encode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "convert(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, source, out], check=False).returncode == -signal.SIGKILL
    assert [path for path in out.parent.iterdir() if path.suffix != ".partial"] == []


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    write_plain_checkpoint(folder, hidden_size=32, intermediate_size=32, vocab_size=8)
    return folder, (folder / "config.json").read_text(), (folder / "model.safetensors").read_bytes()


JSON = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.integers(), max_size=3)
)
KEYS = ["head_dim", "rope_theta", "rope_scaling", "factor", "beta_fast", "original_max_position_embeddings"]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(data=st.data(), value=JSON, in_config=st.booleans())
def test_a_mutated_checkpoint_converts_or_is_refused(fuzzed, data, value, in_config):
    folder, config, weights = fuzzed
    config, end = json.loads(config), 8 + int.from_bytes(weights[:8], "little")
    header = json.loads(weights[8:end])
    if in_config:
        config["rope_parameters"]["rope_type"] = data.draw(st.sampled_from(["default", "yarn", "llama3"]))
        config[data.draw(st.sampled_from([*config, *KEYS]))] = value
    else:
        header[DOWN][data.draw(st.sampled_from(["dtype", "shape", "data_offsets"]))] = value
    header = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + weights[end:])
    with suppress(HotsetError):
        assert load_model(ModelFile.open(convert(folder, folder / "m.gguf"))).vocabulary == 8
