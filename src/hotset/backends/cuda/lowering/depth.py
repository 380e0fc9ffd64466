"""The launches of the ops of attention residuals."""

from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch, blocks
from hotset.plan.ops.depth import MAX_DEPTH, Blend, DepthMix


def depth_mix(op: DepthMix, addresses: Addresses, shape: Shape) -> Launch:
    width = op.sources[0].width
    sources = [addresses[source] for source in op.sources + op.messages]
    sources += [0] * (MAX_DEPTH - len(sources))
    return kernel("depth_mix", SOURCES=5 if len(op.sources + op.messages) <= 5 else MAX_DEPTH).launch(
        (shape.rows, op.target.width // width),
        256,
        **{f"source{index}": address for index, address in enumerate(sources)},
        n_sources=len(op.sources),
        n_messages=len(op.messages),
        width=width,
        queries=addresses[op.queries],
        target=addresses[op.target],
        normed=addresses[op.normed],
        eps=float(op.eps),
    )


def blend(op: Blend, addresses: Addresses, shape: Shape) -> Launch:
    width = op.target.width // op.parts
    return kernel("blend").launch(
        (shape.rows * op.parts, blocks(width, 256)),
        256,
        source=addresses[op.source],
        gates=addresses[op.gates],
        target=addresses[op.target],
        width=width,
    )
