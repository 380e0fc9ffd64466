"""Where the memory plan cuts a model, for GPUs that are only described."""

import json
from dataclasses import replace

import pytest

from hotset.backends.cuda import gpus
from hotset.backends.hardware import Gpu
from hotset.cli.inspect import describe_model, describe_plan, report_rows
from hotset.engine.config import Config, as_flags
from hotset.engine.loading import devices
from hotset.engine.loading.fingerprint import fingerprint
from hotset.host.errors import HotsetError
from hotset.models import load_model
from hotset.weights.gguf import ModelFile
from support.tiny import write_hollow

GIB = 1 << 30
GPUS = [Gpu(index, f"GPU {size}", 86, size * GIB, size * GIB, 28) for index, size in enumerate((4, 10))]
WIDE = {"layers": 16, "hidden": 4096, "heads": 32, "kv_heads": 8, "head": 128, "context": 32768, "formats": "F16"}
SHAPES = {"llama": {"width": 16384}, "qwen3moe": {"width": 4096, "experts": 16}}  # 7.25 GiB and 25 GiB
SHAPES["inkling2_loop"] = {"width": 1024, "experts": 16, "period": 4}  # layers 4 to 11 are looped
SHAPES["qwen35"] = {"width": 16384, "period": 4}  # the first three layers are recurrent


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    return {name: ModelFile.open(write_hollow(folder / name, name, **WIDE, **own)) for name, own in SHAPES.items()}


@pytest.fixture
def choose(files, monkeypatch):
    def choose_gpu(index):
        return replace(GPUS[1], others=(0,)) if index is None else GPUS[index]

    def plan(family, ram=64 * GIB, **options):
        monkeypatch.setattr(devices, "available_memory", lambda: ram)
        return devices.choose_device("it", load_model(files[family]), Config().updated(options))

    monkeypatch.setattr(gpus, "choose_gpu", choose_gpu)
    return plan


def taken(layout):
    return layout.dense_bytes + layout.kv_bytes + layout.state_bytes + layout.scratch_bytes + layout.cache_bytes


def spans(device):
    return [(stage.device.name, len(stage.segment.layers)) for stage in device.stages]


def test_gpus_take_layers_by_their_room_and_each_has_its_own_hot_set(choose):
    device = choose("qwen3moe", device="cuda:0,1")
    assert device.name == "cuda:0,1"
    assert spans(device) == [("cuda:0", 4), ("cuda:1", 12)]
    for gpu, layout in device.layouts:
        assert 0.95 * gpu.free < taken(layout) + layout.margin <= gpu.free
        assert layout.context == device.memory.limits.context
    assert spans(choose("qwen3moe", device="cuda:1,1")) == [("cuda:1", 8), ("cuda:1", 8)]
    assert spans(choose("qwen3moe", device="cuda:0,1", vram="4G,2G")) == [("cuda:0", 12), ("cuda:1", 4)]


def test_a_loop_stays_on_one_device(choose):
    assert spans(choose("inkling2_loop", device="cuda:0,1")) == [("cuda:0", 4), ("cuda:1", 12)]
    assert spans(choose("inkling2_loop", device="cuda:1,0")) == [("cuda:1", 12), ("cuda:0", 4)]
    assert spans(choose("inkling2_loop", device="cuda:0", vram="2G")) == [("cpu", 12), ("cuda:0", 4)]


@pytest.mark.parametrize("device", ["cuda:0", "cuda:0,1"])
def test_the_cpu_takes_only_the_layers_that_do_not_fit(choose, device):
    chosen = choose("llama", device=device, vram="3G")
    on_cpu = chosen.stages[0]
    assert on_cpu.device.name == "cpu"
    assert chosen.memory.limits.context == 8192
    layer_bytes = (chosen.memory.ram["dense"] + chosen.memory.ram["kv"]) / len(on_cpu.segment.layers)
    for gpu, layout in chosen.layouts:
        assert 3 * GIB - layer_bytes < taken(layout) + gpu.driver_bytes <= 3 * GIB
    assert not choose("llama", device="cuda:1").stages


def test_the_cpus_layers_need_have_no_kv_cache(choose):
    [(gpu, layout)] = choose("qwen35", device="cuda:1", ctx=8192).layouts
    chosen = choose("qwen35", device="cuda:1", ctx=8192, vram=layout.dense_bytes + gpu.driver_bytes)
    assert chosen.stages[0].device.name == "cpu"
    assert chosen.stages[0].segment.plan.page_bytes == 0


def test_stages_share_the_ram_for_experts(choose):
    device = choose("qwen3moe", device="cuda:0,1", ram=10 * GIB, prefix_cache=0)
    first, second = (stage.device.memory.expert_ram for stage in device.stages)
    assert second == pytest.approx(3 * first, rel=0.15)
    assert 8 * GIB < device.memory.ram_needed <= 10 * GIB
    assert 0.95 * 4 * GIB < choose("qwen3moe", device="cuda:0,1", expert_ram="4G").memory.expert_ram <= 4 * GIB
    with pytest.raises(HotsetError, match=r"--expert-ram 20\.0 GiB is more than the 9\.\d GiB"):
        choose("qwen3moe", device="cuda:0,1", ram=10 * GIB, expert_ram="20G")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vram": "4G,5G"}, "--vram has 2 sizes, and --device names 1 GPU"),
        ({"device": "cuda:0,1", "expert_cache": ["1G", "2G", "3G"]}, "--expert-cache has 3 sizes"),
        ({"vram": "1,5G"}, "give a size such as"),
        ({"device": "cuda:0,"}, "as in cuda:0,1"),
        ({"device": "cuda:0", "vram": "400M"}, "does not fit on GPU 4: --vram allows 400 MiB"),
        ({"device": "cuda:0", "ram": 2 * GIB}, "too big for this machine's memory"),
    ],
)
def test_what_cannot_be_planned_is_refused(choose, options, message):
    with pytest.raises(HotsetError, match=message):
        choose("llama", **options)


def test_auto_keeps_to_one_gpu_and_names_the_flag_when_another_would_help(choose, caplog):
    caplog.set_level("INFO")
    assert choose("llama").name == "cuda:1"
    assert "--device" not in caplog.text
    assert choose("qwen3moe").name == "cuda:1"
    assert "try --device cuda:0,1" in caplog.text


def test_inspect_shows_the_cuts_and_each_cut_has_its_own_disk_cache(choose, files):
    file = files["llama"]
    model = load_model(file)
    options = {"device": "cuda:0,1", "vram": "3G,3G"}
    device = choose("llama", **options)
    report = json.loads(json.dumps(describe_model(file, model) | describe_plan(device))) | {"calibration": None}
    assert [value for label, value in report_rows(report) if label.startswith("layers ")] == ["cpu", "cuda:0", "cuda:1"]
    config = Config().updated(options)
    assert as_flags({"vram": config.vram}) == "--vram 3072M,3072M"
    other = choose("llama", device="cuda:0,1", vram="3G,4G")
    assert fingerprint(file, model.plan, device, config) != fingerprint(file, model.plan, other, config)
