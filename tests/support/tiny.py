"""Small random models as GGUF files, made with NumPy alone."""

import math
import os
import zlib
from pathlib import Path

import gguf
import numpy as np

from hotset import models
from hotset.weights.formats import FORMATS, I32
from support import inkling
from support.blocks import like
from support.deepseek4_shapes import expert_table
from support.shapes import KIN, LATER_FAMILIES, Shape, settings, tensor_shapes

FAMILIES = ("granitemoe", "qwen3moe", "llama", "mixtral")
EVERY_FAMILY = [name for name in models.FAMILIES if name != "glm5next"]  # which is only another name for one

# Ids 0 to 255 are the bytes, then come these, then the merges, then filler words.
CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
MERGES = ("Ġ t", "h e", "Ġt he", "i n", "e r", "o n", "Ġ a", "Ġ Ġ")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

QWEN3_30B = {
    "layers": 48,
    "hidden": 2048,
    "heads": 32,
    "kv_heads": 4,
    "head": 128,
    "experts": 128,
    "top_k": 8,
    "width": 768,
    "vocabulary": 151_936,
    "context": 40_960,
}


def write_tiny(
    path, family="qwen3moe", *, formats="F32", small="F32", seed=0, metadata=None, edit=None, shard_tensors=0, **shape
):
    """Writes a model, and returns its path or that of its first shard.

    formats        a format's name, or a function from a tensor's name to one. Vectors are always F32, and rows that do
                   not divide into a format's blocks are Q8_0.
    small          the format of routers and the other small matrices that converters leave unquantised
    metadata       keys to add or replace, or with None to leave out
    edit           a function that changes the dict of float tensors before they are stored
    shard_tensors  splits the file, with this many tensors in each shard
    shape          any fields of Shape
    """
    shape = Shape(**(inkling.LEAST if family == inkling.FAMILY else {}) | shape)
    writer = _writer(path, family, shape, metadata or {}, shard_tensors)
    tensors = {name: _draw(family, name, size, seed) for name, size in tensor_shapes(family, shape).items()}
    if family == "gemma4":  # its scores have no scale but that of these norms
        tensors |= {
            name: one * one.size**-0.25
            for name, one in tensors.items()
            if name.endswith(("q_norm.weight", "k_norm.weight"))
        }
    if family == "deepseek4":  # beside a faint embedding, its branches would magnify each other's rounding
        tensors["token_embd.weight"] *= np.float32(math.sqrt(shape.hidden))
    for name in (name for name in tensors if "tid2eid" in name):
        tensors[name] = expert_table(np.random.default_rng(seed), shape.vocabulary, shape.experts, shape.top_k)
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        kind = _format(name, values.shape, formats, small)
        # As int8, which the writer takes as it is. It would look uint8 up in a table that lacks Q2_0.
        data = values if kind == I32 else like(values, kind.name)
        writer.add_tensor(name, data.view(np.int8), values.shape, raw_dtype=kind.id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def write_hollow(path, family="qwen3moe", *, formats="Q4_K", **shape):
    """A model of any size, such as `**QWEN3_30B`, whose weights are a hole in the file and read as zeros."""
    shape = Shape(**shape)
    writer = _writer(path, family, shape, metadata={}, shard_tensors=0)
    data_bytes = 0
    for name, size in tensor_shapes(family, shape).items():
        kind = _format(name, size, formats)
        nbytes = kind.nbytes(math.prod(size))
        writer.add_tensor_info(name, size, np.dtype(np.float32), nbytes, raw_dtype=kind.id)
        data_bytes += writer.ggml_pad(nbytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(Path(path).stat().st_size, writer.data_alignment) + data_bytes)
    return Path(path)


def byte_tokens():
    """How byte-level BPE spells each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def _draw(family, name, size, seed):
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if family == inkling.FAMILY and (own := inkling.draw(generator, name, size)) is not None:
        return own.astype(np.float32)
    if name.endswith("ssm_a"):  # slow decay, so that the state remembers
        return generator.uniform(-0.12, -0.04, size).astype(np.float32)
    if name.endswith((".bias", "sinks.weight")):
        return generator.normal(0, 0.2, size).astype(np.float32)
    if len(size) == 1 and "ffn_gate_inp_shexp" not in name:
        return generator.uniform(0.5, 1.5, size).astype(np.float32)
    return generator.standard_normal(size, np.float32) / np.float32(math.sqrt(size[-1]))


def _format(name, size, formats, small="F32"):
    if "tid2eid" in name:
        return I32
    if len(size) == 1 or size[-1] % 32 or ".bias" in name:
        return FORMATS["F32"]
    if any(part in name for part in ("ffn_gate_inp", "conv1d", "_fn.", "_ape.", *inkling.UNQUANTISED)):
        return FORMATS[small]
    kind = FORMATS[formats(name) if callable(formats) else formats]
    return FORMATS["Q8_0"] if size[-1] % kind.block else kind


def _writer(path, family, shape, metadata, shard_tensors):
    if family not in (*FAMILIES, *LATER_FAMILIES, *KIN, inkling.FAMILY, "deepseek4"):
        raise ValueError(f"no tiny model of family {family}")
    architecture = "llama" if family == "mixtral" else family
    keys = {"general.architecture": architecture, "general.name": f"tiny-{family}"}
    keys |= {f"{architecture}.{key}": value for key, value in settings(family, shape).items()}
    keys |= _vocabulary(shape.vocabulary) | metadata

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.kv_data[0].clear()
    for key, value in keys.items():
        if value is not None:
            kind = (
                gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
            )
            is_64_bit = key.endswith(("multipliers", "head_offsets", "head_vocab_sizes"))
            writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if is_64_bit else None)
    return writer


def _vocabulary(size):
    tokens = [*byte_tokens(), *CONTROL_TOKENS, *(merge.replace(" ", "") for merge in MERGES)]
    if size < len(tokens):
        raise ValueError(f"a tiny vocabulary needs {len(tokens)} tokens")
    tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
    types = [gguf.TokenType.CONTROL if token in CONTROL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.merges": list(MERGES),
        "tokenizer.ggml.bos_token_id": END_OF_TEXT,
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }
