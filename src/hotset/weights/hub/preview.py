"""Reads a file's header from the hub, so that a model can be checked before its weights are downloaded."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotset.weights.convert.checkpoint import index_safetensors
from hotset.weights.families import check_family
from hotset.weights.gguf import ModelFile, index_gguf
from hotset.weights.header import MAX_BYTES, ShortHeaderError, parse_header, peek_family
from hotset.weights.hub.client import RemoteFile
from hotset.weights.tensor import Tensor

FIRST_BYTES = 256 << 10  # enough for any header but one with a vocabulary
GROWTH = 4


@dataclass(frozen=True)
class RemoteTensor(Tensor):
    """A tensor that is read from the hub. A check reads a few small ones, such as RoPE's divisors."""

    file: RemoteFile

    def read_into(self, buffer: NDArray[np.uint8], start: int = 0) -> None:
        buffer.data.cast("B")[:] = self.file.read(self.offset + start, buffer.nbytes)


def preview_gguf(file: RemoteFile, families: Collection[str] | None) -> ModelFile:
    """Reads one shard's header. An unknown family is refused before an unknown format: no other quant would help."""
    path = Path(file.repo, file.name)
    start = file.read(0, FIRST_BYTES)
    if families is not None and (family := peek_family(start)):
        check_family(path, family, families)
    while True:
        try:
            header = parse_header(start, path)
            break
        except ShortHeaderError:
            if len(start) >= min(file.size, MAX_BYTES):
                raise
            start += file.read(len(start), (GROWTH - 1) * len(start))
    shard = index_gguf(path, header, file.size, file.read)
    return replace(shard, tensors=_remote(shard.tensors, file))


def preview_safetensors(file: RemoteFile) -> dict[str, Tensor]:
    return _remote(index_safetensors(Path(file.repo, file.name), file.size, file.read), file)


def _remote(tensors: dict[str, Tensor], file: RemoteFile) -> dict[str, Tensor]:
    return {name: RemoteTensor(**vars(tensor), file=file) for name, tensor in tensors.items()}
