"""Vision towers, converted and run with their text models, against `transformers`; and the files that are refused."""

import json
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.reference.backend import ReferenceBackend
from hotset.engine.loading import devices
from hotset.host.errors import HotsetError
from hotset.models import FAMILIES
from hotset.models.vision import load_tower
from hotset.plan.images import Size, TiledLayout, WholeLayout
from hotset.weights.cache import cache_folder
from hotset.weights.convert import convert
from hotset.weights.gguf import ModelFile
from hotset.weights.locate import locate
from support.checkpoints import edit_config, write_plain_checkpoint
from support.logits import row_errors
from support.seeing import (
    TowerShape,
    chat_logits,
    picture,
    seeing_keys,
    tower_keys,
    tower_tensors,
    user,
    write_seeing,
    write_tower,
)
from support.seeing_checkpoints import MESSAGES, TEXT_MODELS, make_seeing_checkpoint
from support.tiny import write_tiny

TOLERANCE = 2e-3
ON_CPU = {"device": "cpu", "pool_workers": 0, "ctx": 512}


@pytest.fixture(scope="module")
def make_case(tmp_path_factory):
    @cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        checkpoint = make_seeing_checkpoint(folder / "checkpoint", model_type)
        return checkpoint, convert(checkpoint.folder, folder / "model.gguf", "f32")

    return make


def check(checkpoint, path, **options):
    with LLM(path, **ON_CPU | options) as llm:
        tokens, logits = chat_logits(llm, MESSAGES)
    assert tokens == checkpoint.tokens
    assert checkpoint.clear.mean() > 0.85
    assert row_errors(logits, checkpoint.logits)[checkpoint.clear].max() < TOLERANCE


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("model_type", TEXT_MODELS)
def test_logits_match_on_two_images(make_case, model_type, backend, monkeypatch):
    if backend == "reference":
        monkeypatch.setattr(
            devices, "open_backend", lambda plan, device, config: ReferenceBackend(plan, device.memory.limits.capacity)
        )
    check(*make_case(model_type))


@pytest.mark.peer
@pytest.mark.parametrize("model_type", TEXT_MODELS)
def test_logits_match_from_the_files_of_llama_cpp(model_type, peer, granite_folder, tmp_path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(granite_folder / "tokenizer.json"))  # their converter must know it
    checkpoint = make_seeing_checkpoint(tmp_path / "checkpoint", model_type, tokenizer)
    edit_config(checkpoint.folder, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    command = [sys.executable, peer / "src" / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype", "f32"]
    subprocess.run([*command, "--outfile", tmp_path / "model.gguf", "--no-mtp"], check=True)
    subprocess.run([*command, "--outfile", tmp_path / "tower.gguf", "--mmproj"], check=True)
    check(checkpoint, tmp_path / "model.gguf", mmproj=tmp_path / "tower.gguf")


def test_sizes_and_tiles_are_the_processors():
    from transformers import Idefics3ImageProcessorPil
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    generator = np.random.default_rng(0)
    for width, height in generator.integers(25, 5000, (3000, 2)).tolist():
        scaled = WholeLayout(32, 64).scaled(Size(width, height), 2048)
        assert scaled[::-1] == smart_resize(height, width, 32, 64 * 32**2, 2048 * 32**2)

    layout = TiledLayout(cell=8, tile=16, max_tiles=4)
    processor = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 16})
    for width, height in generator.integers(5, 150, (40, 2)).tolist():
        image = picture(width, height)
        views = layout.views(layout.scale(np.asarray(image), layout.scaled(Size(width, height), 2048)))
        [theirs] = processor([image], do_normalize=False, do_rescale=False)["pixel_values"]
        np.testing.assert_array_equal(np.transpose(views, (0, 3, 1, 2)), theirs)


@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (30_000, 3), (9000, 9000), (33, 2100)])
@pytest.mark.parametrize("budget", [1, 7, 64, 300, 2048])
def test_any_image_keeps_to_the_budget(size, budget):
    for layout, least in ((WholeLayout(32, 64), 1), (TiledLayout(64, 512, 4), 64)):
        scaled = layout.scaled(Size(*size), budget)
        tokens = [width * height // layout.cell**2 for width, height in layout.view_sizes(scaled)]
        assert 0 < sum(tokens) == layout.text(scaled).count(layout.image_tag) <= max(budget, least)
        assert max(tokens) <= layout.max_view_tokens(budget)


def test_the_tower_inside_a_file_from_ollama_gives_the_same_logits(tmp_path):
    shape = TowerShape()
    names = {"patch_embd": "patch_embed", "position_embd": "pos_embed", "post_ln": "merger.norm", "ln1": "norm1"}
    names |= {"ln2": "norm2", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    names |= {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2"}

    def bundle(tensors):
        own = tower_tensors(128, shape)
        frames = np.stack([own["v.patch_embd.weight"], own.pop("v.patch_embd.weight.1")], axis=2)
        own["v.patch_embd.weight"] = frames.reshape(-1, 2, shape.patch, shape.patch)
        for name, values in own.items():
            theirs = next((name.replace(old, new) for old, new in names.items() if old in name), name)
            if "qkv" in name:
                tensors |= {
                    theirs.replace("qkv", one): part for one, part in zip("qkv", np.split(values, 3), strict=True)
                }
            else:
                tensors[theirs] = values

    keys = {f"qwen35moe.vision.{key}": value for key, value in tower_keys(128, shape).items()}
    keys["qwen35moe.vision.shortest_edge"] = keys.pop("qwen35moe.vision.image_min_pixels")
    bundled = write_tiny(
        tmp_path / "blob", "qwen35moe", hidden=128, width=64, metadata=seeing_keys() | keys, edit=bundle
    )
    messages = [user(picture(40, 24), "What?")]
    with LLM(bundled, **ON_CPU) as one, LLM(write_seeing(tmp_path / "apart"), **ON_CPU) as other:
        np.testing.assert_array_equal(chat_logits(one, messages)[1], chat_logits(other, messages)[1])


@pytest.mark.parametrize(
    ("options", "family", "message"),
    [
        ({"metadata": {"clip.projector_type": "gemma3"}}, "qwen35", "the projector 'gemma3'"),
        ({"edit": lambda own: own.update({"v.deepstack.1.fc1.bias": np.ones(4, "f4")})}, "qwen35", "deepstack"),
        ({"edit": lambda own: own.update({"v.pre_ln.bias": np.ones(4, "f4")})}, "qwen35", "the tensor 'v.pre_ln.bias'"),
        ({"edit": lambda own: own.pop("mm.0.bias")}, "qwen35", "mm.0.bias is missing"),
        ({"metadata": {"clip.vision.image_std": [0.5, 0.0, 0.5]}}, "qwen35", "image_std"),
        ({"metadata": {"clip.vision.attention.head_count": 5}}, "qwen35", "cannot have 5 heads"),
        ({"metadata": {"clip.use_gelu": False}}, "qwen35", "other than GELU"),
        ({"hidden": 64}, "qwen35", "for a model 64 wide, and this one is 128"),
        ({}, "qwen3moe", "does not fit a qwen3moe model"),
    ],
)
def test_a_tower_that_would_give_wrong_answers_is_refused(tmp_path, options, family, message):
    file = ModelFile.open(write_tower(tmp_path / "tower.gguf", **{"hidden": 128} | options))
    with pytest.raises(HotsetError, match=message):
        load_tower(file, family, 128)


def test_a_conversion_that_was_cached_without_its_tower_gets_it(make_case, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = make_case("qwen3_5")[0].folder
    model = locate(folder, families=FAMILIES, progress=False)
    tower = model.with_name(f"mmproj-{model.name}")
    written = tower.read_bytes(), model.stat().st_mtime_ns
    tower.unlink()
    [record] = cache_folder().glob("*.json")
    record.write_text(json.dumps({key: one for key, one in json.loads(record.read_text()).items() if key != "towers"}))
    assert locate(folder, families=FAMILIES, progress=False) == model
    assert (tower.read_bytes(), model.stat().st_mtime_ns) == written


def test_a_model_never_keeps_the_tower_of_the_one_that_it_replaces(make_case, tmp_path, caplog):
    folder = shutil.copytree(make_case("qwen3_5")[0].folder, tmp_path / "checkpoint")
    write_plain_checkpoint(tmp_path / "plain")
    tower = tmp_path / "mmproj-out.gguf"
    convert(folder, tmp_path / "out.gguf")
    assert tower.exists()
    convert(tmp_path / "plain", tmp_path / "out.gguf")
    assert not tower.exists()

    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_config(folder, vision_config=vision | {"deepstack_visual_indexes": [1]})
    assert convert(folder, tmp_path / "out.gguf").exists()
    assert not tower.exists()
    assert "deepstack_visual_indexes" in caplog.text
