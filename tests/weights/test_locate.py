import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from hotset.host.errors import HotsetError, HubError
from hotset.models import FAMILIES, load_model
from hotset.weights import hub as hub_module
from hotset.weights import locate as locate_module
from hotset.weights.cache import cache_folder
from hotset.weights.convert import convert
from hotset.weights.gguf import ModelFile
from hotset.weights.listing import choose_gguf
from hotset.weights.names import HubName, parse_model
from support.checkpoints import edit_config, write_plain_checkpoint
from support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("hub")

SMALL = {"layers": 1, "hidden": 64, "head": 16, "width": 32, "experts": 4}


def locate(model, progress=False):
    return locate_module.locate(model, families=FAMILIES, progress=progress)


def conversions():
    return list(cache_folder().glob("*.gguf"))


@pytest.fixture
def checkpoint(hub):
    write_plain_checkpoint(folder := hub.repo("org/plain"))
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("not needed")
    return folder


@pytest.fixture
def quants(hub):
    folder = hub.repo("org/quants")
    write_tiny(folder / "m-Q4_0.gguf", formats="Q4_0", **SMALL)
    write_tiny(hub.repo("org/quants/Q8_0") / "m-Q8_0.gguf", formats="Q8_0", shard_tensors=6, **SMALL)
    (folder / "mmproj-Q8_0.gguf").write_text("not needed")
    return folder


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Org/Model-3.1", HubName("Org/Model-3.1")),
        ("org/repo:q4_k_m", HubName("org/repo", "q4_k_m")),
        ("hf.co/org/repo:UD-Q4_K_XL", HubName("org/repo", "UD-Q4_K_XL")),
        ("https://huggingface.co/org/repo/", HubName("org/repo")),
        ("org/repo:file.gguf", HubName("org/repo", "file.gguf")),
        ("https://huggingface.co/org/repo/tree/main", HubName("org/repo")),
        ("https://huggingface.co/org/repo/blob/main/Q8_0/m.gguf", HubName("org/repo", "Q8_0/m.gguf")),
        ("https://huggingface.co/org/repo/resolve/main/m.gguf?download=true", HubName("org/repo", "m.gguf")),
    ],
)
def test_hub_names(text, name):
    assert parse_model(text) == name


@pytest.mark.parametrize(
    "text", ["x.gguf", "models/x.GGUF", "./a/b", "/a/b", "a/b/c", "~/x", "~nobody9/x", "", "a\0", "a" * 999]
)
def test_a_missing_path_is_not_a_hub_name(hub, text):
    with pytest.raises(HotsetError, match="no such file or folder"):
        locate(text)
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        (None, ["m.Q4_K_M.gguf"]),
        ("q4_k_m", ["m.Q4_K_M.gguf"]),
        ("Q4_K", []),
        ("Q4_0", []),
        ("F16", ["m-fp16.gguf"]),
        ("q4_k_xl", ["m-UD-Q4_K_XL.gguf"]),
        ("m-ud-q4_k_xl.gguf", ["m-UD-Q4_K_XL.gguf"]),
        ("BF16/m-00002-of-00002.gguf", ["BF16/m-00001-of-00002.gguf", "BF16/m-00002-of-00002.gguf"]),
        ("BF16", ["BF16/m-00001-of-00002.gguf", "BF16/m-00002-of-00002.gguf"]),
    ],
)
def test_choosing_a_quant(quant, chosen):
    files = ["README.md", "mmproj-F16.gguf", "m-fp16.gguf", "m.Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-Q4_0_4_4.gguf"]
    assert choose_gguf([*files, "BF16/m-00002-of-00002.gguf", "BF16/m-00001-of-00002.gguf"], quant) == chosen


def test_a_path_that_exists_wins(hub, quants, tmp_path):
    (folder := tmp_path / "org" / "quants").mkdir(parents=True)
    first = write_tiny(folder / "m.gguf", shard_tensors=6, **SMALL)
    assert locate("org/quants") == locate(f"~/org/quants/{first.name}") == first
    write_tiny(folder / "other.gguf", **SMALL)
    with pytest.raises(HotsetError, match="holds 2 GGUF models"):
        locate(folder)
    assert hub.requests == 0


def test_a_folder_is_converted_once_until_it_changes(checkpoint, monkeypatch):
    first = locate(checkpoint)
    made = first.stat().st_mtime_ns
    assert locate(checkpoint).stat().st_mtime_ns == made
    edit_config(checkpoint, max_position_embeddings=99)
    second = locate(checkpoint)
    assert load_model(ModelFile.open(second)).context == 99
    monkeypatch.setattr(locate_module, "OLDEST_KEPT_VERSION", 0)
    third = locate(checkpoint)
    assert len({first, second, third}) == 3
    assert conversions() == [third]


@pytest.mark.parametrize("suffix", ["gguf", "json"])
def test_a_damaged_cache_mends_itself(checkpoint, suffix):
    whole = locate("org/plain").read_bytes()
    next(cache_folder().glob(f"*.{suffix}")).write_bytes(whole[:100])
    assert locate("org/plain").read_bytes() == whole


def test_two_at_once_convert_once(checkpoint, monkeypatch):
    calls = []
    monkeypatch.setattr(locate_module, "convert", lambda *arguments: calls.append(1) or convert(*arguments))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(locate, [checkpoint] * 4))) == len(calls) == 1


def test_a_cache_that_cannot_be_written(checkpoint, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    with pytest.raises(HotsetError, match="XDG_CACHE_HOME"):
        locate(checkpoint)


def test_a_checkpoint_is_fetched_and_converted(hub, checkpoint, tmp_path, capsys):
    path = locate("org/plain", progress=True)
    assert hub.downloads == ["config.json", "model.safetensors"]
    assert "Downloading org/plain" in capsys.readouterr().err
    assert path.read_bytes() == convert(checkpoint, tmp_path / "local.gguf").read_bytes()
    assert path.read_bytes() == convert("org/plain", tmp_path / "named.gguf").read_bytes()
    assert ModelFile.open(locate("org/plain:Q4_0")).tensors["blk.0.attn_q.weight"].format.name == "Q4_0"
    assert len(hub.downloads) == len(conversions()) == 2


def test_an_ngram_table_comes_with_its_model_and_is_not_taken_for_one(hub):
    folder = hub.repo("org/table")
    for name in ("no-ple-m-Q8_0.gguf", "ple-m-Q8_0.gguf"):
        write_tiny(folder / name, **SMALL)
    assert locate(folder).name == (path := locate("org/table")).name == "no-ple-m-Q8_0.gguf"
    assert path.with_name("ple-m-Q8_0.gguf").exists()


def test_a_conversion_still_opens_by_the_name_of_its_deleted_folder(checkpoint):
    converted = locate(checkpoint)
    shutil.rmtree(checkpoint)
    assert locate(checkpoint.resolve()) == converted


def test_only_the_chosen_quant_is_fetched(hub, quants):
    assert locate("org/quants").name == "m-Q4_0.gguf"
    assert load_model(ModelFile.open(locate("org/quants:q8_0"))).family == "qwen3moe"
    assert hub.downloads == ["m-Q4_0.gguf", *(f"m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3))]
    with pytest.raises(HotsetError, match=r"no Q6_K.*: Q4_0, Q8_0\."):
        locate("org/quants:Q6_K")


@pytest.mark.parametrize("name", ["org/plain", "org/quants"])
def test_a_cached_model_needs_no_hub(hub, checkpoint, quants, name, monkeypatch):
    path, requests = locate(name), hub.requests
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    script = (
        "import sys; from hotset.weights.locate import locate;"
        f"print(locate({name.upper()!r}, families=(), progress=True), {{'huggingface_hub', 'gguf'}} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{path} set()\n"
    assert hub.requests == requests

    shutil.rmtree(cache_folder())  # what was downloaded is then enough
    hub.down = True
    assert locate(name) == path


def test_a_checkpoint_is_checked_before_its_weights_are_fetched(hub, checkpoint):
    edit_config(checkpoint, model_type="gpt2")
    with pytest.raises(HotsetError, match="org/plain: the model's family is 'gpt2'"):
        locate("org/plain")
    assert hub.downloads == ["config.json"]


def test_a_gguf_is_checked_before_it_is_fetched(hub):
    write_tiny(hub.repo("org/family") / "m.gguf", metadata={"general.architecture": "mamba"}, **SMALL)
    path = write_tiny(hub.repo("org/format") / "m.gguf", **SMALL)
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\x22"))
    for name, words in (("org/family", "family is 'mamba'"), ("org/format", "format TQ1_0")):
        with pytest.raises(HotsetError, match=words):
            locate(name)
    assert hub.downloads == []

    path.rename(path.with_name("m-Q4_K_M.gguf"))
    write_tiny(path.with_name("m-Q8_0.gguf"), **SMALL)
    assert [locate("org/format").name] == hub.downloads == ["m-Q8_0.gguf"]


@pytest.mark.parametrize("name", ["org/plain", "org/quants"])
def test_a_model_larger_than_memory_is_fetched_with_a_warning(checkpoint, quants, monkeypatch, caplog, name):
    monkeypatch.setattr(hub_module, "available_memory", lambda: 10_000)
    assert locate(name).is_file()
    assert "read from disk" in caplog.text


@pytest.mark.parametrize("name", ["org/plain", "org/quants"])
def test_room_is_checked_before_a_download(hub, checkpoint, quants, monkeypatch, name):
    usage = shutil.disk_usage(quants)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(HotsetError, match=f"{name}: .*disk"):
        locate(name)
    assert set(hub.downloads) <= {"config.json"}


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"refusal": (401, "RepoNotFound")}, "no such model on the hub"),
        ({"refusal": (403, "")}, r"refused \(HTTP 403\)"),
        ({"refusal": (503, "")}, r"refused \(HTTP 503\)"),
        ({"gated": True}, "gated.*hf auth login"),
        ({"down": True}, "Check the network"),
    ],
)
@pytest.mark.parametrize("name", ["org/plain", "org/quants"])
def test_refusals(hub, checkpoint, quants, name, trouble, words):
    vars(hub).update(trouble)
    with pytest.raises(HubError, match=f"{name}: .*{words}"):
        locate(name)


def test_offline(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubError, match="HF_HUB_OFFLINE"):
        locate("org/plain")
    assert hub.requests == 0


def test_a_repository_without_a_model(hub):
    (hub.repo("org/old") / "pytorch_model.bin").write_text("")
    with pytest.raises(HotsetError, match="no GGUF or safetensors"):
        locate("org/old")


@pytest.mark.parametrize(
    ("name", "file"), [("org/plain", "model.safetensors"), ("org/quants:Q8_0", "m-Q8_0-00002-of-00003.gguf")]
)
def test_an_interrupted_download_is_never_taken_for_whole(hub, checkpoint, quants, name, file):
    hub.cut = file
    for hub.down in (False, True):
        with pytest.raises(HubError, match="Check the network"):
            locate(name)
    hub.cut, hub.down = None, False
    assert load_model(ModelFile.open(locate(name))).vocabulary == 320
