"""Chooses where a GPU backend runs a vision tower, and from where it takes the scratch."""

import logging
from collections.abc import Callable
from functools import partial

from hotset.backends.gpu import sizes
from hotset.backends.gpu.layout import MIB, GpuLayout
from hotset.backends.gpu.loan import plan_pieces
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.tower import GpuTower, allocated
from hotset.backends.gpu.tower_sizes import MAX_HEAD_DIM, has_kernels, scratch_pieces
from hotset.backends.tower import TowerRunner
from hotset.plan.tower import TowerPlan

log = logging.getLogger(__name__)


def place_tower(
    plan: TowerPlan, patches: int, model: GpuModel, layout: GpuLayout, on_cpu: Callable[[], TowerRunner]
) -> TowerRunner:
    """Borrows slots of the hot set, or else VRAM that the layout leaves free. Failing both, it takes the CPU."""
    if not has_kernels(plan):
        log.warning("Images are read on the CPU. The GPU needs heads of at most %d, and no scales.", MAX_HEAD_DIM)
        return on_cpu()
    pieces = scratch_pieces(plan, patches)
    mode = model.mode
    stages_experts = isinstance(mode, Offloaded) and mode.cache.staging_rate is not None
    on_gpu = partial(GpuTower, plan, model.device, model.kernels, may_pin=not stages_experts)
    if isinstance(mode, Offloaded) and (largest := plan_pieces(pieces, mode.cache.classes)):
        # Smaller pieces nearly always fit where larger ones did, but a greedy packing does not promise it.
        return on_gpu(lambda own: mode.lent(plan_pieces(own, mode.cache.classes) or largest))
    needed = sizes.offsets(pieces)[-1]
    if needed <= layout.spare_bytes:
        return on_gpu(partial(allocated, model.device))
    log.warning(
        "Images are read on the CPU, which is slow: the tower needs %d MiB of VRAM, and %d MiB are left. "
        "A lower --ctx or --image-tokens makes room for it.",
        needed // MIB,
        layout.spare_bytes // MIB,
    )
    return on_cpu()
