"""DeepSeek V4 from each layout of its checkpoints and files, against `transformers`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.reference.backend import ReferenceBackend
from hotset.cli import invoke
from hotset.host.errors import HotsetError
from hotset.models import load_model
from hotset.weights.convert import convert
from hotset.weights.gguf import ModelFile
from support.checkpoints import edit_config
from support.drafts import DEVICES, ENDLESS, from_texts, options_for, script_drafts
from support.logits import cpu_backend, draft_logits, file_logits, row_errors
from support.scripted import Call
from support.ties import following, with_choices
from support.tiny import write_hollow, write_tiny

TOLERANCE = 2e-3
LICENCE = Path(__file__).parents[2] / "LICENSE"
SMALL = {"hidden": 64, "width": 32, "heads": 2, "layers": 3}
TOKENS = list(range(100, 150))
TABLE = "blk.0.ffn_gate_tid2eid.weight"


def make(folder, **settings):
    from support.deepseek4_checkpoint import make_checkpoints  # it imports torch

    return make_checkpoints(folder, **settings)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek4")
    checkpoint, saved = make(folder)
    return checkpoint, saved, convert(checkpoint.folder, folder / "model.gguf", "f32")


def assert_matches(path, checkpoint, mtp=True, **options):
    assert row_errors(file_logits(path, checkpoint.tokens, **options), checkpoint.logits).max() < TOLERANCE
    assert row_errors(draft_logits(path, checkpoint.tokens, mtp=mtp, **options), checkpoint.drafts).max() < TOLERANCE


@pytest.mark.parametrize("chunk", [None, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("backend", [ReferenceBackend, cpu_backend], ids=["reference", "cpu"])
def test_logits_and_drafts_match(made, backend, chunk):
    checkpoint, _, path = made
    assert_matches(path, checkpoint, backend=backend, chunk=chunk)


def test_logits_match_over_blocks_of_the_released_size(tmp_path):
    """So long a text has ties that the f16 cache may break the other way, so those go as they did in `transformers`."""
    from transformers import AutoModelForCausalLM

    _, saved = make(tmp_path, compress_rate_hca=128)
    tokens = np.random.default_rng(0).integers(320, size=400).tolist()
    expected, choices = with_choices(AutoModelForCausalLM.from_pretrained(saved), tokens)
    path = convert(saved, tmp_path / "m.gguf", "f32")
    assert row_errors(file_logits(path, tokens, backend=following(choices, margin=0.002)), expected).max() < TOLERANCE


def test_the_layout_of_transformers_gives_the_same_model(made, tmp_path):
    checkpoint, saved, path = made
    other = convert(saved, tmp_path / "saved.gguf", "f32")
    np.testing.assert_array_equal(*(file_logits(one, checkpoint.tokens, backend=cpu_backend) for one in (other, path)))


def test_every_tensor_matters(made, tmp_path):
    """Otherwise a match would say nothing about its place. Of the layers that have one, the last is tried."""
    checkpoint, _, path = made
    tensors = {re.sub(r"blk\.[0-2]", "", name): one for name, one in ModelFile.open(path).tensors.items()}
    for name, tensor in tensors.items():
        in_draft = name.startswith("blk.3.")
        if in_draft and "nextn" not in name:
            continue
        data, values = bytearray(path.read_bytes()), tensor.read().view(np.float32).ravel()
        data[tensor.offset : tensor.offset + tensor.nbytes] = (values[::-1] if len(values) > 4 else -values).tobytes()
        (scrambled := tmp_path / "scrambled.gguf").write_bytes(data)
        run, expected = (draft_logits, checkpoint.drafts) if in_draft else (file_logits, checkpoint.logits)
        assert row_errors(run(scrambled, checkpoint.tokens, backend=cpu_backend), expected).max() > 5 * TOLERANCE, name


def test_a_smaller_type_keeps_the_experts_and_the_table_exactly(made, tmp_path):
    checkpoint, _, path = made
    exact, small = ModelFile.open(path), ModelFile.open(convert(checkpoint.folder, tmp_path / "small.gguf", "q8_0"))
    kept = [name for name, tensor in small.tensors.items() if tensor.format.name == "MXFP4"]
    assert len(kept) == 12
    for name in kept:
        np.testing.assert_array_equal(small.tensors[name].floats(), exact.tensors[name].floats())
    np.testing.assert_array_equal(small.tensors[TABLE].read(), exact.tensors[TABLE].read())
    errors = row_errors(file_logits(small.path, checkpoint.tokens, backend=cpu_backend), checkpoint.logits)
    assert np.median(errors) < 0.1  # rounding changes some choices of experts and blocks


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "deepseek_v41"}, "deepseek_v41"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"compress_ratios": [0, 2, 1]}, "compress_ratios"),
        ({"compress_ratios": [0, 4]}, "compress_ratios"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "mlp_layer_types"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 1.2}}, "attention_factor"),
        ({"num_hash_layers": 2}, "lacks the tensor"),
    ],
)
def test_a_config_that_a_gguf_cannot_describe_is_refused(made, changes, words, tmp_path):
    folder = shutil.copytree(made[0].folder, tmp_path / "edited")
    edit_config(folder, **changes)
    with pytest.raises(HotsetError, match=words):
        convert(folder, tmp_path / "m.gguf")


def test_the_next_version_is_refused_by_name(tmp_path):
    file = ModelFile.open(write_hollow(tmp_path / "m.gguf", "deepseek4", **SMALL))
    with pytest.raises(HotsetError, match="'deepseek41', which hotset does not support"):
        load_model(ModelFile(file.path, file.metadata | {"general.architecture": "deepseek41"}, file.tensors, 0))


def test_yarn_that_is_not_named_is_not_taken_for_linear_scaling(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", "deepseek4", metadata={"deepseek4.rope.scaling.type": None}, **SMALL)
    with pytest.raises(HotsetError, match=r"rope\.scaling\.type is not yarn"):
        load_model(ModelFile.open(path))


def test_an_early_file_keeps_its_last_layer_and_takes_an_mtp_file(tmp_path):
    def alone(tensors):
        kept = {name.replace("blk.3.nextn.hc_head", "output_hc"): one for name, one in tensors.items() if ".3." in name}
        tensors.clear()
        tensors.update(kept)

    whole = write_tiny(tmp_path / "whole.gguf", "deepseek4", mtp=True, **SMALL)
    early = write_tiny(tmp_path / "m.gguf", "deepseek4", metadata={"deepseek4.nextn_predict_layers": 1}, **SMALL)
    model = load_model(ModelFile.open(early), mtp=True)
    assert (model.layers, model.has_mtp) == (3, False)
    write_tiny(tmp_path / "mtp-m.gguf", "deepseek4", mtp=True, edit=alone, **SMALL)
    for run in (file_logits, draft_logits):
        np.testing.assert_array_equal(*(run(path, TOKENS, backend=cpu_backend) for path in (early, whole)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spec", ["lookup", "mtp"])
def test_drafts_change_no_reply(tmp_path, device, spec):
    """Some are kept and some rejected, inside blocks and across their ends."""

    def reply(llm):
        few = {5: 30, 6: 28}  # so that the MTP layer is often right
        call = Call(llm, TOKENS, max_tokens=60, temperature=1, seed=3, logprobs=5, logit_bias=ENDLESS | few)
        return call.result().stats, call.tokens, call.logprobs

    path = write_tiny(tmp_path / "m.gguf", "deepseek4", formats="Q8_0", mtp=True, **SMALL)
    with LLM(path, spec="off", **options_for(device)) as llm:
        _, *wanted = reply(llm)
    with LLM(path, spec=spec, spec_min_p=1e-6, **options_for(device)) as llm:
        if spec == "lookup":
            script_drafts(llm, from_texts(TOKENS + wanted[0]), "random")
        stats, *found = reply(llm)
    assert found == wanted
    assert stats["accepted_tokens"] > 0


@pytest.mark.parametrize("expert", [-1, 8])
def test_a_table_that_names_no_expert_is_refused(tmp_path, expert):
    path = write_tiny(tmp_path / "m.gguf", "deepseek4", edit=lambda tensors: tensors[TABLE].put(9, expert), **SMALL)
    with pytest.raises(HotsetError, match=r"tid2eid\.weight names an expert that is not one of the 8"):
        file_logits(path, TOKENS, backend=cpu_backend)


@pytest.mark.peer
def test_the_files_of_llama_cpps_converter_match(peer, granite_folder, tmp_path):
    """On the reference, since that converter quantises, and the CPU would then round its activations."""
    checkpoint, saved = make(tmp_path, vocab_size=49_160)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(granite_folder / name, checkpoint.folder)
    kinds = json.loads((saved / "config.json").read_text())["layer_types"]  # which the library needs beside a 12
    edit_config(checkpoint.folder, compress_ratios=[0, 4, 12, 0], layer_types=kinds)
    script = [sys.executable, peer / "src" / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype", "f32"]
    for name, flags in (("theirs", []), ("layer", ["--mtp"])):
        subprocess.run([*script, "--outfile", tmp_path / f"{name}.gguf", *flags], check=True)
    for chunk in (None, 1):
        assert_matches(tmp_path / "theirs.gguf", checkpoint, mtp=ModelFile.open(tmp_path / "layer.gguf"), chunk=chunk)


@pytest.mark.peer
def test_llama_cpp_scores_our_file_as_we_do(peer, granite_folder, tmp_path, capsys):
    """Over three long blocks. Their size and that of the index keys are as released, since it takes no small ones."""
    _, saved = make(tmp_path, vocab_size=49_160, compress_rate_hca=128, index_head_dim=128)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(granite_folder / name, saved)
    (text := tmp_path / "text.txt").write_text(" ".join(LICENCE.read_text().split() * 6))
    flags = ["-m", str(convert(saved, tmp_path / "ours.gguf", "f32")), "-f", str(text), "-c", "480", "--chunks", "1"]
    command = [peer / "cpu" / "bin" / "llama-perplexity", *flags, "-t", "1", "--no-escape"]
    command += ["--yarn-beta-fast", "8"]  # it does not read this from the file
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert invoke(["perplexity", *flags, "--device", "cpu", "--json"]) == 0
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(theirs, rel=1e-3)
