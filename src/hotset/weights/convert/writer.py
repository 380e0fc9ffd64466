"""Writes the GGUF: its header, then its weights in small pieces, on several threads."""

import math
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from io import BufferedWriter
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.weights.convert.config import Settings
from hotset.weights.convert.config_files import sampling_defaults
from hotset.weights.convert.encode import Bytes, encode
from hotset.weights.convert.family import Family
from hotset.weights.convert.layout import lay_out, lay_out_tower, read_family
from hotset.weights.convert.source import Derived, Target, edited, scales_of
from hotset.weights.convert.vocabulary import write_vocabulary
from hotset.weights.formats import FORMATS, I32, Format
from hotset.weights.gguf import ModelFile
from hotset.weights.progress import progress_bar
from hotset.weights.storage import check_free_space, whole_file
from hotset.weights.tensor import Tensor

PIECE_WEIGHTS = 1 << 18  # a piece and its temporaries stay in a core's cache
MAX_THREADS = 4  # more would only wait for the GIL

_STAYS_F32 = re.compile(
    r"ffn_gate_inp|conv1d|hc_(\w+_)?fn\.|compressor_ape|\.bias$|_(conv|clip|res_query|rel_bias)\.|\.loop_|^v\.\w+_embd"
)
# An error in the head goes straight into the logits. The others are small, and decide what passes through a layer.
_AT_LEAST_Q8 = re.compile(
    r"^(token_embd|output)\.|nextn\.|hc_|indexer|compressor|attn_[kv]_b\.|ssm_(alpha|beta|ba|[fg]_[ab]\.)"
    r"|attn_rel\.|_(sink|conv)_proj\."
)
# llama.cpp would not scale an embedding, nor hotset a matrix that is multiplied head by head.
_TAKES_NO_SCALE = re.compile(r"token_embd|attn_(v_b|output_a)\.")


def write_gguf(folder: Path, out: Path, wanted: Format, version: int, progress: bool) -> None:
    family = read_family(folder)
    name = _model_name(folder)
    tensors, settings = lay_out(folder, family)
    writer = _describe(family.architecture, settings, name, wanted, version)
    _add(writer, "general.sampling", sampling_defaults(folder), gguf.GGUFValueType.INT32)
    targets = _with_scales([(target, _format_of(target, wanted)) for target in tensors])
    write_vocabulary(writer, folder, family.n_tokens, family.marked_bpe)

    divisors = family.rope_divisors()
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    _write(writer, targets, out, f"Converting {name} to {wanted.name}", progress, first=divisors)


def write_tower(folder: Path, out: Path, wanted: Format, version: int, progress: bool) -> None:
    """Writes a checkpoint's vision tower, if it has one, as an mmproj file.

    It is never quantised, as it is small and is multiplied in floats anyway.
    """
    with suppress(HotsetError):  # the tower of a model that has been replaced would pass for the new one's
        if "hotset.converter_version" in ModelFile.open(out).metadata:
            out.unlink()
    laid_out = lay_out_tower(folder, read_family(folder))
    if laid_out is None:
        return
    tensors, settings = laid_out
    name = _model_name(folder)
    matrices = FORMATS["BF16"] if wanted.quantised else wanted
    writer = _describe("clip", settings, name, matrices, version)
    writer.add_type("mmproj")
    targets = [(target, _format_of(target, matrices)) for target in tensors]
    _write(writer, targets, out, f"Converting the vision tower of {name}", progress)


def _write(
    writer: gguf.GGUFWriter,
    targets: list[tuple[Target, Format]],
    out: Path,
    title: str,
    progress: bool,
    first: NDArray[np.float32] | None = None,
) -> None:
    """Writes the file. `first` is a tensor that the writer has been told of already."""
    total = 0
    for target, stored in targets:
        size = stored.nbytes(math.prod(target.shape))
        writer.add_tensor_info(target.name, target.shape, np.dtype("f4"), size, gguf.GGMLQuantizationType(stored.id))
        total += size
    check_free_space(out, {out.parent: total}, "choose another place or a smaller --type")

    with whole_file(out) as file, progress_bar(title, total, shown=progress) as advance:
        writer.fout, writer.state = [file], gguf.WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if first is not None:
            _align(file, writer)
            file.write(first.tobytes())
        for starts_tensor, data in _encoded(targets):
            if starts_tensor:
                _align(file, writer)
            advance(file.write(data.data))
        _align(file, writer)


def check_checkpoint(folder: Path, family: Family, stored: dict[str, Tensor]) -> None:
    """Raises what converting would, from the headers of the weights and the folder's other files."""
    lay_out(folder, family, stored)
    write_vocabulary(gguf.GGUFWriter(None, family.architecture), folder, family.n_tokens, family.marked_bpe)


def _model_name(folder: Path) -> str:
    folder = folder.resolve()
    # The hub's cache keeps a model in models--org--repo/snapshots/revision.
    name = folder.parent.parent.name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name
    return name.encode(errors="replace").decode() or "model"


def _describe(architecture: str, settings: Settings, name: str, wanted: Format, version: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted.name == "F32" else f"MOSTLY_{wanted.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_uint32("hotset.converter_version", version)
    _add(writer, architecture, settings, gguf.GGUFValueType.UINT32)
    return writer


def _add(writer: gguf.GGUFWriter, prefix: str, settings: Settings, integer: gguf.GGUFValueType) -> None:
    for key, value in settings.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(f"{prefix}.{key}", value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
            continue
        kind = integer if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{prefix}.{key}", value, kind)


def _format_of(target: Target, wanted: Format) -> Format:
    if target.parts[0].format == I32:
        return I32
    if len(target.shape) == 1 or _STAYS_F32.search(target.name):
        return FORMATS["F32"]
    if wanted.quantised and {part.format.name for part in target.parts} == {"MXFP4"}:
        return FORMATS["MXFP4"]  # smaller than either choice, and exact
    if wanted.quantised and _stays_nvfp4(target):
        return FORMATS["NVFP4"]
    if target.shape[-1] % wanted.block:
        return FORMATS["F32"] if len({part.format for part in target.parts}) > 1 else target.parts[0].format
    if wanted.quantised and _AT_LEAST_Q8.search(target.name):
        return FORMATS["Q8_0"]
    return wanted


def _with_scales(targets: list[tuple[Target, Format]]) -> list[tuple[Target, Format]]:
    """Adds each NVFP4 tensor's scales. Any that the model itself has under that name are multiplied in."""
    by_name = {target.name: (target, stored) for target, stored in targets}
    for scales in (scales_of(target) for target, stored in targets if stored.name == "NVFP4"):
        parts = scales.parts
        if scales.name in by_name:
            own, _ = by_name[scales.name]
            parts = [edited(scales.shape, np.multiply, *own.parts, *parts)]
        by_name[scales.name] = replace(scales, parts=parts), FORMATS["F32"]
    return list(by_name.values())


def _stays_nvfp4(target: Target) -> bool:
    """Says whether a target is NVFP4 with one scale for each matrix."""
    if _TAKES_NO_SCALE.search(target.name) or any(part.format.name != "NVFP4" for part in target.parts):
        return False
    if len(target.shape) == 3:
        return all(part.shape == target.shape[1:] for part in target.parts)
    return len({part.matrix_scales for part in target.parts}) == 1


def _encoded(targets: list[tuple[Target, Format]]) -> Iterator[tuple[bool, Bytes]]:
    """Yields every piece in file order, and whether it starts a tensor. Only a few are in memory at once."""
    threads = min(os.cpu_count() or 1, MAX_THREADS)
    waiting: deque[tuple[bool, Future[Bytes]]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for target, wanted in targets:
            for index, rows in enumerate(_pieces(target)):
                waiting.append((index == 0, executor.submit(_encode_piece, rows, wanted, target.interleaved_head_dim)))
                if len(waiting) > 4 * threads:
                    first, future = waiting.popleft()
                    yield first, future.result()
        yield from ((first, future.result()) for first, future in waiting)


def _pieces(target: Target) -> Iterator[Tensor]:
    unit = target.interleaved_head_dim or 1
    piece_rows = unit * max(1, PIECE_WEIGHTS // (unit * target.shape[-1]))
    for part in target.parts:
        if isinstance(part, Derived):
            yield part
            continue
        for start in range(0, part.shape[0], piece_rows):
            yield part.rows(start, min(start + piece_rows, part.shape[0]))


def _encode_piece(rows: Tensor, wanted: Format, head_dim: int) -> Bytes:
    data = encode(rows, wanted)
    return data.reshape(-1, 2, head_dim // 2, data.shape[1]).swapaxes(1, 2).ravel() if head_dim else data.ravel()


def _align(file: BufferedWriter, writer: gguf.GGUFWriter) -> None:
    file.write(bytes(-file.tell() % writer.data_alignment))
