"""Every kernel compiles for every supported generation of GPU, with no toolkit, and fits its shared memory."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import chain, product

import pytest

from hotset.backends.base import Capacity
from hotset.backends.cuda.sources import SOURCES, kernel
from hotset.backends.gpu.tower_sizes import MAX_HEAD_DIM
from hotset.models import load_model
from hotset.weights.formats import FORMATS
from hotset.weights.gguf import ModelFile
from support.gpus import open_cuda
from support.tiny import QWEN3_30B, write_hollow

compiler = pytest.importorskip("hotset.backends.cuda.compiler", reason="the `cuda` extra is not installed")

CAPABILITIES = (75, 86, 90, 120)
STATIC_BYTES = 48 << 10  # of shared memory that a block may declare
SHARED_BYTES = 64 << 10  # with the dynamic part, on the oldest GPUs


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """The largest variants that a 30B model needs, the kernels of later families, and each format's unpacking."""

    def needed(family, kv="f16", **shape):
        path = write_hollow(tmp_path_factory.mktemp("kernels") / "model.gguf", family, **shape)
        plan = load_model(ModelFile.open(path), kv=kv, mtp=True).plan
        with closing(open_cuda("emulated", plan, Capacity(16, 8, 1, 1, 2), cached=0.5)) as backend:
            return {variant for variant in backend.kernels() if dict(variant.defines).get("ROWS", 8) == 8}

    largest = needed("qwen3moe", **QWEN3_30B | {"layers": 1, "experts": 16, "vocabulary": 320})
    later = needed("qwen4exp", "q8_0", mtp=True, head=256, delta_head=128, index_head=128) | needed("gpt-oss")
    latent = needed("deepseek2", latent=512, rotary_key=64)
    later |= {variant for variant in latent if variant.name in ("attend_wide", "latent_store", "head_linear")}
    glm5 = needed("glm5-next", latent=512, delta_head=128, index_heads=32, index_head=128)
    later |= {variant for variant in glm5 if variant.name.startswith(("sinkhorn", "delta", "block_key", "index_score"))}
    later |= {variant for variant in glm5 if variant.name == "attend_wide" and dict(variant.defines)["ITEMS"] == 32}
    looped = needed("inkling2_loop", layers=4, heads=24, kv_heads=8, head=128)
    later |= {
        one for one in looped if "RELATIVE" in dict(one.defines) or one.name in ("depth_mix", "blend", "convolve")
    }
    compressed = needed("deepseek4", layers=3, heads=64, head=512, index_heads=64, index_head=128, long_block=128)
    later |= {variant for variant in compressed if variant.name.startswith(("compress", "rotate"))}
    later |= {variant for variant in compressed if dict(variant.defines).get("RATIO") == 4}
    later = {variant for variant in later if variant.name not in ("linear", "matmul", "experts_up")}
    plain = {kernel(name) for name in ("stamp", "fetch_table", "pool_pairs", "soft_cap")}  # these take no macros
    plain |= {kernel(name, HEAD_DIM=MAX_HEAD_DIM) for name in ("tower_store", "tower_attend")}
    plain |= {kernel("tower_input", GELU=2), kernel("router_tiled", TILE=32)}
    return largest | later | plain | {kernel("embed", FORMAT=name) for name in FORMATS}


def test_no_kernel_is_left_out(kernels):
    assert {variant.name for variant in kernels} == {path.stem for path in SOURCES.glob("*.cu")}


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_kernels_compile_and_fit(kernels, capability):
    with ThreadPoolExecutor(2) as threads:
        built = threads.map(lambda variant: compiler.compile_kernel(variant, capability, "--ptxas-options=-v"), kernels)
        for variant, (image, report) in zip(kernels, built, strict=True):
            assert image.startswith(b"\x7fELF")
            assert "registers" in report
            static = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
            assert static <= min(STATIC_BYTES, SHARED_BYTES - variant.shared_bytes), variant


@pytest.mark.parametrize(("format_name", "width", "capability"), [("Q8_0", 23_552, 86), ("Q6_K", 12_288, 120)])
def test_a_streamed_product_fits(tmp_path, monkeypatch, format_name, width, capability):
    """These leave the least room. The oldest GPUs stream nothing."""
    monkeypatch.setattr("hotset.backends.cuda.lowering.streaming.LEAST_BYTES", 0)
    path = write_hollow(tmp_path / "model.gguf", "qwen3", formats=format_name, layers=1, hidden=256, width=width)
    with closing(open_cuda("emulated", load_model(ModelFile.open(path)).plan, Capacity(16, 8, 1, 1, 2))) as backend:
        streamed = [variant for variant in backend.kernels() if variant.name == "linear" and variant.shared_bytes]
    [widest] = [variant for variant in streamed if dict(variant.defines)["WIDTH"] == width]
    _, report = compiler.compile_kernel(widest, capability, "--ptxas-options=-v")
    assert int(re.findall(r"(\d+) bytes smem", report)[0]) + widest.shared_bytes <= 99 << 10


def test_a_damaged_cached_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    wanted = [kernel("gather_outputs")]
    first = compiler.cubins(wanted, 86)
    [path] = tmp_path.rglob("gather_outputs-*")
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "compile_kernel")
        assert compiler.cubins(wanted, 86) == first
    path.write_bytes(path.read_bytes()[:-9])
    assert compiler.cubins(wanted, 86) == first


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen4exp", {"mtp": True, "hidden": 2560, "rank": 320, "experts": 64, "width": 32}),
        ("qwen3moe", {"vocabulary": 2048}),
    ],
)
def test_no_request_waits_for_the_compiler(tmp_path, family, shape):
    plan = load_model(ModelFile.open(write_hollow(tmp_path / "m.gguf", family, **shape)), mtp=True).plan
    with closing(open_cuda("emulated", plan, Capacity(600, 32, 1, 1, 2), cached=0.5)) as backend:
        model, launches = backend._model, []
        for rows in range(1, 9):
            for outputs, steps in product(range(rows + 1), (0, 1, 3) if plan.draft else (0,)):
                if outputs or steps < 3:
                    launches += chain(*backend._decode.parts(model.shape(rows, outputs), steps, guessed=True))
        for rows in (*range(1, 34), *range(40, 601, 20)):
            shape = model.shape(rows, min(rows, 32), (range(rows),))
            launches += [launch for op in plan.all_ops for launch in model.prefill_launches(op, shape)]
        assert {launch.kernel for launch in launches} <= backend.kernels()


def test_the_cache_drops_kernels_that_are_long_unused_or_past_its_size(tmp_path, monkeypatch):
    def names():
        return {path.name.partition("-")[0] for path in folder.iterdir()}

    def made_up(name):
        return replace(kernel("stamp"), name=name)

    def age(path, days):
        os.utime(path, (time.time() - days * 86400,) * 2)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_kernel", lambda kernel, capability: (bytes(968), ""))
    monkeypatch.setattr(compiler, "_source_digest", str)
    folder = tmp_path / "hotset" / "kernels"
    compiler.cubins(map(made_up, ["used", "stale", "recent"]), 86)
    (folder / "tmp-half-written").touch()
    (folder / "notes-of-the-user").touch()
    for path in folder.iterdir():
        age(path, 5 if path.name.startswith("recent") else 40)
    compiler.cubins(map(made_up, ["used", "new"]), 86)
    assert names() == {"used", "recent", "new", "notes"}
    monkeypatch.setattr(compiler, "KEPT_BYTES", 3000)
    compiler.cubins([made_up("newest")], 86)
    assert names() == {"used", "new", "newest", "notes"}


def test_a_changed_limit_changes_the_key_of_every_cached_kernel(monkeypatch):
    def path():
        for cached in (compiler.generated_headers, compiler._sources, compiler._source_digest):
            cached.cache_clear()
        return compiler._cache_path(kernel("stamp"), 86)

    before = path()
    with monkeypatch.context() as patch:
        patch.setattr("hotset.backends.gpu.mailbox.TILE_ROWS", 32)
        changed = path()
    assert path() == before != changed


def test_an_edit_changes_the_keys_only_of_the_kernels_that_include_it(monkeypatch):
    def paths():
        compiler._source_digest.cache_clear()
        return {name: compiler._cache_path(kernel(name), 86) for name in ("stamp", "rope_store", "embed")}

    before = paths()
    with monkeypatch.context() as patch:
        patch.setitem(compiler._sources(), b"unpacking.cuh", compiler._sources()[b"unpacking.cuh"] + b"\n")
        edited = paths()
    assert paths() == before
    assert {name for name in before if before[name] != edited[name]} == {"embed"}
