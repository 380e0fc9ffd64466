"""A plan that is cut into CPU segments gives the same bits as a whole one."""

from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from hotset.backends.cpu.backend import CpuBackend
from hotset.backends.pipeline import PipelineBackend
from hotset.host.placement import place_threads
from hotset.models import load_model
from hotset.plan.ops import CacheKind
from hotset.plan.segments import split
from hotset.weights.gguf import ModelFile
from support.drafts import ENDLESS
from support.logits import capacity_for, cpu_backend, draft_logits, file_logits, sequence_batch
from support.scripted import Call, open_on, random_ids
from support.shapes import LATER_FAMILIES, MAY_DRAFT
from support.tiny import write_tiny

SMALL = {"formats": "Q8_0", "layers": 4, "hidden": 64, "width": 32, "head": 32, "rotated": 16}


def cut_before(*cuts, **options):
    def open_cut(plan, capacity):
        segments = split(plan, cuts)
        return PipelineBackend(
            segments,
            place_threads(0, "none"),
            lambda index, pool: CpuBackend(segments[index].plan, capacity, pool, **options),
        )

    return open_cut


@pytest.fixture(scope="module")
def tiny_of(tmp_path_factory):
    paths = {}

    def path_of(family):
        if family not in paths:
            path = tmp_path_factory.mktemp("pipeline") / "tiny.gguf"
            paths[family] = write_tiny(path, family, mtp=family in MAY_DRAFT, **SMALL)
        return paths[family]

    return path_of


@pytest.mark.parametrize("family", ["granitemoe", "deepseek4", *LATER_FAMILIES])
@pytest.mark.parametrize("cuts", [(1,), (3,), (1, 2, 3)])
def test_logits_are_the_same_wherever_the_cuts_are(tiny_of, family, cuts):
    tokens = random_ids(70)
    for logits in (file_logits, draft_logits) if family in MAY_DRAFT else (file_logits,):
        whole = logits(tiny_of(family), tokens, chunk=23, backend=cpu_backend)
        np.testing.assert_array_equal(logits(tiny_of(family), tokens, chunk=23, backend=cut_before(*cuts)), whole)


@pytest.mark.parametrize("options", [{}, {"expert_ram": 1 << 17}], ids=["ram", "disk"])
def test_a_loop_gives_the_same_logits_in_a_segment_of_its_own(tmp_path, options):
    path, tokens = write_tiny(tmp_path / "m.gguf", "inkling2_loop", **SMALL | {"layers": 6}), random_ids(50)
    whole = file_logits(path, tokens, chunk=23, backend=cpu_backend)
    np.testing.assert_array_equal(file_logits(path, tokens, chunk=23, backend=cut_before(1, 2, 4, **options)), whole)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen35moe"])
def test_a_page_is_the_segments_parts_end_to_end(tiny_of, family):
    plan = load_model(ModelFile.open(tiny_of(family))).plan
    capacity = capacity_for(plan, 64, 32)
    tokens = random_ids(32)
    with closing(cpu_backend(plan, capacity)) as whole, closing(cut_before(1)(plan, capacity)) as cut:
        for backend in (whole, cut):
            backend.run(sequence_batch(plan, tokens, 0, 32))
        for kind in filter(plan.bytes_of, CacheKind):
            page = whole.read_page(0, kind)
            assert page.any()
            np.testing.assert_array_equal(cut.read_page(0, kind), page)
            cut.write_page(1, page, kind)
            np.testing.assert_array_equal(cut.read_page(1, kind), page)


@pytest.mark.parametrize("expert_ram", [None, 1 << 20], ids=["ram", "disk"])
def test_a_step_reports_the_costs_of_all_segments(tiny_of, expert_ram):
    plan = load_model(ModelFile.open(tiny_of("granitemoe"))).plan
    batch = sequence_batch(plan, random_ids(3), 0, 3)
    outcomes = []
    for cuts in ((), (2,)):
        with closing(cut_before(*cuts, expert_ram=expert_ram)(plan, capacity_for(plan, 3, 3))) as backend:
            outcomes.append(backend.run(batch))
            assert backend.expert_map().places.shape == (4, 8)
    whole, cut = outcomes
    assert cut.tokens.tolist() == whole.tokens.tolist()
    assert cut.seconds.keys() == whole.seconds.keys()
    for name in ("pool_bytes", "expert_uses") if expert_ram else ("pool_bytes",):
        assert cut.counters[name] == whole.counters[name] > 0


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("qwen3moe", "lookup"),
        ("gpt-oss", "lookup"),
        ("qwen35moe", "lookup"),
        ("deepseek4", "mtp"),
        ("glm4moe", "mtp"),
        ("qwen35moe", "mtp"),
        ("qwen4exp", "mtp"),
    ],
)
def test_replies_are_the_same_with_speculation_and_the_prefix_cache(tiny_of, family, spec):
    """Between the two turns, another prompt takes every page, so that the first turn's come back from RAM."""

    def two_turns(make_backend):
        llm, _ = open_on(make_backend, tiny_of(family), spec=spec, spec_min_p=1e-6, ctx=256, parallel=1)
        with llm:
            first = Call(llm, prompt, max_tokens=60, **options)
            first.result()
            llm.generate(random_ids(250, 1), max_tokens=1)
            second = Call(llm, prompt + first.tokens + [9], max_tokens=40, **options)
            stats = [call.result().stats for call in (first, second)]
        assert sum(turn["accepted_tokens"] for turn in stats) > 0
        assert stats[1]["cached_tokens"] >= 64
        return [(call.tokens, call.logprobs) for call in (first, second)]

    prompt = random_ids(70)
    few = {5: 30, 6: 28}  # so that drafts are often right, and sometimes wrong
    options = {"temperature": 1, "seed": 3, "logprobs": 5, "logit_bias": ENDLESS | few}
    real = PipelineBackend.write_pages
    with mock.patch.object(PipelineBackend, "write_pages", autospec=True, side_effect=real) as write_pages:
        assert two_turns(cut_before(2)) == two_turns(cpu_backend)
    assert sum(len(call.args[1]) for call in write_pages.call_args_list) >= 2
