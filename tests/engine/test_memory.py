import pytest

from hotset import HotsetError
from hotset.backends.cpu.provider import CPU_ROWS, plan_for_cpu
from hotset.backends.memory import RESERVE
from hotset.engine.config import Config
from hotset.engine.kv.states import checkpoint_bytes
from hotset.engine.loading.devices import plan_model
from hotset.engine.loading.prefix_store import with_store
from hotset.models import load_model
from hotset.weights.gguf import ModelFile
from support.tiny import QWEN3_30B, write_hollow

GIB = 1 << 30
KV_A_TOKEN = 48 * 2 * 4 * 128 * 2


@pytest.fixture(scope="module")
def plan_30b(tmp_path_factory):
    model = load_model(ModelFile.open(write_hollow(tmp_path_factory.mktemp("memory") / "30b.gguf", **QWEN3_30B)))

    def plan(free, **options):
        config = Config().updated(options)
        memory = plan_for_cpu("30b.gguf", model.plan, model.context, config, free, lambda _, size: size.rows << 16)
        return with_store("30b.gguf", model.plan, config, memory)

    return plan


def test_with_room_the_context_is_the_models_own(plan_30b):
    memory = plan_30b(64 * GIB)
    assert (memory.limits.context, memory.limits.capacity.pages) == (40_960, 1280)
    assert memory.ram["experts"] == 15_552 << 20
    assert memory.ram["kv"] == 40_960 * KV_A_TOKEN
    assert memory.limits.saved_pages == 3 * 1280


@pytest.mark.parametrize("free", [17, 18, 20, 22])
def test_the_context_is_cut_to_fit(plan_30b, free):
    memory = plan_30b(free * GIB)
    assert 1024 <= memory.limits.context < 40_960
    assert memory.limits.capacity.pages * 32 == memory.limits.context
    assert sum(memory.ram.values()) + RESERVE <= free * GIB


@pytest.mark.parametrize("options", [{}, {"ctx": 8192}, {"prefix_cache": "1G"}])
@pytest.mark.parametrize("free", [4, 8, 16])
def test_experts_that_do_not_fit_stay_on_disk(plan_30b, free, options):
    memory = plan_30b(free * GIB, **options)
    assert memory.ram["experts"] == memory.expert_ram > 0.8 * (free - 2.5) * GIB
    assert sum(memory.ram.values()) + RESERVE <= free * GIB
    assert plan_30b(18 * GIB).expert_ram is plan_30b(18 * GIB, expert_ram="16G").expert_ram is None


def test_what_is_asked_for_is_kept(plan_30b):
    limits = plan_30b(20 * GIB, ctx=1000, parallel=40, prefix_cache="30M").limits
    assert (limits.context, limits.capacity.pages, limits.capacity.outputs, limits.saved_pages) == (1000, 32, 40, 10)


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (1, {}, r"30b.gguf: the model is too big .* needs 1\.\d GiB of RAM, and 1.0 GiB is free. Use a smaller"),
        (8, {"expert_ram": "7.5G"}, r"--expert-ram 7.5 GiB is more than the 6\.\d GiB of RAM"),
        (18, {"ctx": 40_960}, r"30b.gguf: with --ctx 40960 .* 3.8 GiB of that for KV, .* Lower --ctx"),
        (18, {"prefix_cache": "5G"}, r"--prefix-cache 5.0 GiB is more than .* Lower it"),
    ],
)
def test_what_cannot_fit_is_refused_with_figures(plan_30b, free, options, message):
    with pytest.raises(HotsetError, match=message):
        plan_30b(free * GIB, **options)


def hollow_plan(folder, family, free=64 * GIB, **options):
    shape = QWEN3_30B | {
        "vocabulary": 320,
        "experts": 8,
        "period": 4,
        "sliding_window": 513,
        "mtp": family == "qwen35moe",
    }
    path = write_hollow(folder / f"{family}.gguf", family, **shape)
    config = Config().updated(options)
    model = plan_model(path.name, ModelFile.open(path), config)
    memory = plan_for_cpu(path.name, model.plan, model.context, config, free, lambda *_: 0)
    return model.plan, with_store(path.name, model.plan, config, memory)


def test_kv_is_planned_for_full_layers_only_and_in_the_format_asked_for(tmp_path):
    _, plain = hollow_plan(tmp_path, "kolibri1", parallel=1)
    _, quantised = hollow_plan(tmp_path, "kolibri1", parallel=1, kv="q8_0")
    assert plain.ram["kv"] == 40_960 * KV_A_TOKEN // 4
    assert plain.ram["state"] == (512 + 96 + CPU_ROWS) * KV_A_TOKEN * 3 // 4
    assert [quantised.ram[part] * 32 for part in ("kv", "state")] == [plain.ram[part] * 17 for part in ("kv", "state")]


def test_the_mtp_layer_takes_memory_only_if_it_may_draft(tmp_path):
    auto, lookup = (hollow_plan(tmp_path, "qwen35moe", spec=spec)[1].ram for spec in ("auto", "lookup"))
    assert (auto["experts"] * 48, auto["kv"] * 12) == (lookup["experts"] * 49, lookup["kv"] * 13)


@pytest.mark.parametrize(("room", "checkpoints"), [(0.9, 0), (1.5, 1), (6, 4), (20, 10), (1000, 256)])
def test_checkpoints_and_pages_share_the_store(tmp_path, room, checkpoints):
    size = int(room * checkpoint_bytes(hollow_plan(tmp_path, "qwen35moe")[0]))
    plan, memory = hollow_plan(tmp_path, "qwen35moe", prefix_cache=size)
    assert memory.limits.checkpoints == checkpoints
    assert size - plan.page_bytes < memory.ram["prefix_cache"] <= size
