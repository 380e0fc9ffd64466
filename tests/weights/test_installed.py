"""Models in other programs' caches. The hub is switched off, so whatever opens here opens offline."""

import hashlib
import json
import os
import struct

import numpy as np
import pytest
from huggingface_hub import constants

from hotset.cli import invoke
from hotset.host.errors import HotsetError
from hotset.models import FAMILIES, load_model
from hotset.weights import installed
from hotset.weights.gguf import ModelFile
from hotset.weights.locate import locate
from support.checkpoints import write_plain_checkpoint
from support.logits import file_logits
from support.shapes import Shape, settings
from support.tiny import write_tiny

SMALL = {"layers": 1, "hidden": 64, "head": 16, "width": 32, "experts": 4}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(installed, "OLLAMA_SERVICE_FOLDERS", ())
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "LLAMA_CACHE", "OLLAMA_MODELS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tiny(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_tiny(path, **SMALL, **options)


def pull(root, name, kinds=("model", "template"), **options):
    """Lays a model out as Ollama does, and returns its blob."""
    digest = hashlib.sha256(name.encode()).hexdigest()
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"} for kind in kinds]
    (manifest := root / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return tiny(root / "blobs" / f"sha256-{digest}", **options)


def opened(name):
    return locate(name, families=FAMILIES, progress=False)


def listed(capsys):
    assert invoke(["models", "--json"]) == 0
    return {model["name"]: model for model in json.loads(capsys.readouterr().out)["models"]}


def test_every_listed_name_opens_its_file_in_place(home, capsys, monkeypatch):
    snapshot, flat, ollama = (
        home / "hub/models--Org--M/snapshots/aa",
        home / ".cache/llama.cpp",
        home / ".ollama/models",
    )
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama"))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "elsewhere"))
    write_plain_checkpoint(home / "checkpoint")
    expected = {
        "Org/M:Q4_K_M": tiny(snapshot / "m-Q4_K_M.gguf"),
        "Org/M:m-big-Q4_K_M.gguf": tiny(snapshot / "m-big-Q4_K_M.gguf"),
        "Org/M:Q8_0": tiny(snapshot / "Q8_0/m-Q8_0.gguf", shard_tensors=6),
        "org/new:IQ3_XXS": tiny(home / "llama/models--org--new/snapshots/bb/n-IQ3_XXS.gguf"),
        "org/old:Q4_0": tiny(flat / "org_old_o-Q4_0.gguf"),
        "loose.gguf": tiny(flat / "loose.gguf"),
        "qwen3:30b": pull(ollama, "registry.ollama.ai/library/qwen3/30b"),
        "me/mine:latest": pull(ollama, "registry.ollama.ai/me/mine/latest"),
        "hf.co/org/pulled:Q6_K": pull(home / "elsewhere", "hf.co/org/pulled/Q6_K"),
        str(home / "checkpoint"): opened("checkpoint"),
    }
    (flat / "manifest=org=old=Q4_0.json").write_text(json.dumps({"ggufFile": {"rfilename": "o-Q4_0.gguf"}}))
    tiny(snapshot / "mmproj-F16.gguf")
    models = listed(capsys)
    assert {name: model["path"] for name, model in models.items()} == {k: str(v) for k, v in expected.items()}
    assert {model["problem"] for model in models.values()} == {None}
    assert models["Org/M:Q8_0"]["bytes"] == sum(shard.stat().st_size for shard in snapshot.glob("Q8_0/*"))
    assert {name: opened(name) for name in models} == expected

    spellings = {"org/m": "Org/M:Q4_K_M", "me/mine": "me/mine:latest", "org/pulled:q6_k": "hf.co/org/pulled:Q6_K"}
    for spelling, name in (spellings | {"ollama://library/Qwen3:30B": "qwen3:30b"}).items():
        assert opened(spelling) == expected[name]
    assert invoke(["run", "-m", "qwen3:30b", "--device", "cpu", "--max-tokens", "1", "Hi"]) == 0


def test_the_newest_whole_revision_is_taken(home):
    snapshots = home / "hub/models--org--m/snapshots"
    paths = [tiny(snapshots / revision / "m-Q8_0.gguf", shard_tensors=6) for revision in "bac"]
    next(paths[2].parent.glob("*2-of-*")).unlink()
    for age, path in enumerate(paths):
        os.utime(path.parent, (age, age))
    assert opened("org/m") == paths[1]
    with pytest.raises(HotsetError, match="Q4_0"):
        opened("org/m:Q4_0")


def test_what_cannot_run_says_why(home, capsys):
    root, library = home / ".ollama/models", "registry.ollama.ai/library"
    pull(root, f"{library}/other/1b", metadata={"general.architecture": "mamba"})
    pull(root, f"{library}/tuned/1b", kinds=("model", "adapter"))
    pull(root, f"{library}/pieces/1b", kinds=("tensor", "tensor"))
    pull(root, f"{library}/gone/1b").unlink()
    os.truncate(pull(root, f"{library}/short/1b"), 20_000)
    pull(root, f"{library}/remote/cloud", kinds=())
    for number, text in enumerate(["{", "[]", '{"layers": 3}', "[" * 100_000]):
        (root / "manifests" / library / "other" / str(number)).write_text(text)
    causes = {"other": "'mamba'", "tuned": "LoRA", "pieces": "several blobs", "gone": "missing", "short": "cut short"}
    models = listed(capsys)
    assert set(models) == {f"{name}:1b" for name in causes}
    for name, cause in causes.items():
        assert cause in models[f"{name}:1b"]["problem"]
        with pytest.raises(HotsetError, match=cause):
            ModelFile.open(opened(f"{name}:1b"))
    assert invoke(["models"]) == 0
    assert capsys.readouterr().out.count(" no: ") == len(causes)


def test_the_list_says_what_run_will_do(home, capsys):
    root, library = home / ".ollama/models", "registry.ollama.ai/library"
    bare = {"tokenizer.chat_template": None}
    nameless = [
        token.replace("im_", "x_") for token in ModelFile.open(tiny(home / "m")).metadata["tokenizer.ggml.tokens"]
    ]
    pull(root, f"{library}/chatml/1b", metadata=bare)
    pull(root, f"{library}/base/1b", metadata=bare | {"tokenizer.ggml.tokens": nameless})
    pull(root, f"{library}/novel/1b", metadata={"tokenizer.ggml.pre": "novel"})
    models = listed(capsys)
    assert models["base:1b"]["chat_problem"].startswith("has no chat template")
    assert invoke(["models"]) == 0
    runs = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    for name, verdict, statuses in (
        ("chatml:1b", "yes", [0, 0]),
        ("base:1b", "--raw only: has no chat template", [2, 0]),
        ("novel:1b", "no: pre-tokenizer 'novel' is not supported", [2, 2]),
    ):
        assert runs[name].rstrip().endswith(verdict)
        command = ["run", "-m", name, "--device", "cpu", "--max-tokens", "1", "Hi"]
        assert [invoke(command), invoke([*command, "--raw"])] == statuses


def test_an_empty_machine(capsys):
    assert listed(capsys) == {}
    with pytest.raises(HotsetError, match="hotset models"):
        opened("qwen3:30b")


def test_bundled_towers_are_left_unread(home):
    extra = {name: np.ones((4, 32), np.float32) for name in ("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight")}
    assert load_model(ModelFile.open(tiny(home / "m.gguf", edit=lambda tensors: tensors.update(extra)))).plan.sample


@pytest.mark.parametrize("family", ["gpt-oss", "qwen35moe"])
def test_ollamas_own_layouts_give_the_same_logits(home, family):
    shape = Shape(hidden=64, head=32, width=32, experts=4, delta_head=16, layers=3, period=2 + (family == "qwen35moe"))
    if family == "gpt-oss":
        scaling = {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 16}
        usual = {f"gpt-oss.{key}": value for key, value in (scaling | {"rope.scaling.type": "yarn"}).items()}
        keys = settings(family, shape)
        own = {f"gpt-oss.{key}": None for key in keys} | {
            "general.architecture": "gptoss",
            "tokenizer.ggml.pre": "default",
        }
        own |= {f"gptoss.{key}": value for key, value in (keys | scaling).items() if "expert_feed" not in key}
        names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    else:
        usual, names = {}, {"ssm_dt.bias": "ssm_dt"}
        keys = {
            "attention.head_count_kv": [0, 0, 2],
            "rope.dimension_sections": [6, 5, 5],
            "ssm.v_head_reordered": True,
        }
        own = {f"qwen35moe.{key}": value for key, value in (keys | {"full_attention_interval": None}).items()}

    def rename(tensors):
        for old, new in names.items():
            for name in [name for name in tensors if old in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)

    root = home / ".ollama/models"
    write_tiny(pull(root, "registry.ollama.ai/library/own/latest"), family, metadata=own, edit=rename, **vars(shape))
    expected = file_logits(write_tiny(home / "usual.gguf", family, metadata=usual, **vars(shape)), list(range(50)))
    np.testing.assert_array_equal(file_logits(opened("own"), list(range(50))), expected)
    assert ModelFile.open(opened("own")).metadata["tokenizer.ggml.pre"] == (
        "gpt-4o" if family == "gpt-oss" else "qwen2"
    )


def test_layouts_that_move_weights_are_refused_by_name(home):
    def fuse(tensors):
        tensors["blk.0.ffn_gate_up_exps.weight"] = tensors.pop("blk.0.ffn_up_exps.weight")

    tiny(home / "interleaved", metadata={"general.architecture": "gptoss"}, edit=fuse)
    tiny(home / "order", metadata={"general.architecture": "qwen35moe", "qwen35moe.ssm.v_head_reordered": False})
    path, entry = tiny(home / "early"), b"ffn_up_exps.weight" + struct.pack("<I3Q", 3, 64, 32, 4)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\4"))
    for name in ("interleaved", "order", "early"):
        with pytest.raises(HotsetError, match=f"Ollama's own, with .*{name}"):
            ModelFile.open(home / name)
