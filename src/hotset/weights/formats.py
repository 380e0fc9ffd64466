"""The one table of weight formats. Native code and CUDA kernels look formats up by name."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Format:
    """How a row of weights is stored: `block` weights in every `block_bytes` bytes."""

    id: int  # the type number in a GGUF header
    name: str
    block: int
    block_bytes: int

    @property
    def quantised(self) -> bool:
        return self.block > 1

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def dequantise(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """[..., row bytes] to [..., row weights]. Slow: for small tensors and the reference backend."""
        if self.name in ("F32", "F16"):
            return np.ascontiguousarray(data).view(f"<f{self.block_bytes}").astype(np.float32)
        import gguf  # slow to import, and the engine seldom gets here

        return gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType(self.id))


FORMATS = {
    entry.name: entry
    for entry in (
        Format(0, "F32", 1, 4),
        Format(1, "F16", 1, 2),
        Format(30, "BF16", 1, 2),
        Format(8, "Q8_0", 32, 34),
        Format(2, "Q4_0", 32, 18),
        Format(12, "Q4_K", 256, 144),
        Format(13, "Q5_K", 256, 176),
        Format(14, "Q6_K", 256, 210),
    )
}
