"""Small random models as GGUF files, made with NumPy alone."""

import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from hotset.weights.formats import FORMATS
from support.blocks import like

FAMILIES = ("granitemoe", "qwen3moe", "llama", "mixtral")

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


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    head: int = 64
    experts: int = 8
    top_k: int = 2
    width: int = 256
    vocabulary: int = 320
    context: int = 512


def write_tiny(path, family="qwen3moe", *, formats="F32", seed=0, metadata=None, edit=None, shard_tensors=0, **shape):
    """Writes a model, and returns its path or that of its first shard.

    formats        a format's name, or a function from a tensor's name to one. Norms and routers are always F32.
    metadata       keys to add or replace, or with None to leave out
    edit           a function that changes the dict of float tensors before they are stored
    shard_tensors  splits the file, with this many tensors in each shard
    shape          any fields of Shape
    """
    shape = Shape(**shape)
    writer = _writer(path, family, shape, metadata or {}, shard_tensors)
    tensors = {name: _draw(name, size, seed) for name, size in tensor_shapes(family, shape).items()}
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        kind = _format(name, values.shape, formats)
        # As int8, which the writer takes as it is. It would look uint8 up in a table that lacks Q2_0.
        writer.add_tensor(name, like(values, kind.name).view(np.int8), values.shape, raw_dtype=kind.id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def write_hollow(path, family="qwen3moe", *, formats="Q4_K", **shape):
    """A model of any size, such as `**QWEN3_30B`, whose weights are a hole in the file and read as zeros."""
    shape = Shape(**shape)
    writer, data_bytes = _writer(path, family, shape, {}, 0), 0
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


def tensor_shapes(family, shape):
    hidden, queries, kv = shape.hidden, shape.heads * shape.head, shape.kv_heads * shape.head
    block = {"attn_norm": (hidden,), "attn_q": (queries, hidden), "attn_k": (kv, hidden), "attn_v": (kv, hidden)}
    block |= {"attn_output": (hidden, queries), "ffn_norm": (hidden,)}
    if family == "qwen3moe":
        block |= {"attn_q_norm": (shape.head,), "attn_k_norm": (shape.head,)}
    swiglu = {"ffn_gate": (shape.width, hidden), "ffn_up": (shape.width, hidden), "ffn_down": (hidden, shape.width)}
    if family == "llama":
        block |= swiglu
    else:
        block["ffn_gate_inp"] = (shape.experts, hidden)
        block |= {f"{name}_exps": (shape.experts, *size) for name, size in swiglu.items()}
    shapes = {"token_embd": (shape.vocabulary, hidden), "output_norm": (hidden,)}
    if family != "granitemoe":  # which ties its head
        shapes["output"] = (shape.vocabulary, hidden)
    shapes |= {f"blk.{layer}.{name}": size for layer in range(shape.layers) for name, size in block.items()}
    return {f"{name}.weight": size for name, size in shapes.items()}


def byte_tokens():
    """How byte-level BPE spells each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def _draw(name, size, seed):
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(size) == 1:
        return generator.uniform(0.5, 1.5, size).astype(np.float32)
    return generator.standard_normal(size, np.float32) / np.float32(math.sqrt(size[-1]))


def _format(name, size, formats):
    if len(size) == 1 or "ffn_gate_inp" in name:
        return FORMATS["F32"]
    return FORMATS[formats(name) if callable(formats) else formats]


def _writer(path, family, shape, metadata, shard_tensors):
    if family not in FAMILIES:
        raise ValueError(f"no tiny model of family {family}")
    architecture = "llama" if family == "mixtral" else family
    settings = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head,
        "attention.value_length": shape.head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10_000.0,
    }
    if family != "llama":
        settings |= {"expert_count": shape.experts, "expert_used_count": shape.top_k}
    if family == "qwen3moe":
        settings["expert_feed_forward_length"] = shape.width
    if family == "granitemoe":
        settings |= {"embedding_scale": 1.5, "residual_scale": 0.7, "attention.scale": 0.1, "logit_scale": 0.8}
    keys = {"general.architecture": architecture, "general.name": f"tiny-{family}"}
    keys |= {f"{architecture}.{key}": value for key, value in settings.items()}
    keys |= _vocabulary(shape.vocabulary) | metadata

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.kv_data[0].clear()
    for key, value in keys.items():
        if value is not None:
            kind = (
                gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(key, value, kind)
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
