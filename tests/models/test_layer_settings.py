"""Files whose layers differ in their head counts and feed-forward widths."""

import pytest

from hotset.host.errors import HotsetError
from hotset.models import load_model
from hotset.weights.gguf import ModelFile
from support.logits import cpu_backend, file_logits, row_errors
from support.tiny import write_tiny

SHAPE = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "head": 16, "width": 64, "experts": 4}
TOKENS = list(range(40, 80))


def halve_second_layer(tensors):
    """Keeps the first half of its heads, and of its feed-forward width."""
    for name, values in tensors.items():
        part = name.removeprefix("blk.1.").removesuffix(".weight").removesuffix("_exps")
        if part in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
            tensors[name] = values[..., : values.shape[-2] // 2, :].copy()
        elif part in ("attn_output", "ffn_down"):
            tensors[name] = values[..., : values.shape[-1] // 2].copy()


def silence_second_halves(tensors):
    """The same model in the full shape: what the other halves compute is multiplied by 0."""
    for name, values in tensors.items():
        if name.startswith(("blk.1.attn_output", "blk.1.ffn_down")):
            values[..., values.shape[-1] // 2 :] = 0


@pytest.mark.parametrize(
    ("family", "width_key"), [("llama", "feed_forward_length"), ("qwen3moe", "expert_feed_forward_length")]
)
def test_a_smaller_layer_is_a_full_one_padded_with_zeros(tmp_path, family, width_key):
    by_layer = {"attention.head_count": [4, 2], "attention.head_count_kv": [2, 1], width_key: [64, 32]}
    metadata = {f"{family}.{key}": values for key, values in by_layer.items()}
    uneven = write_tiny(tmp_path / "uneven.gguf", family, metadata=metadata, edit=halve_second_layer, **SHAPE)
    padded = write_tiny(tmp_path / "padded.gguf", family, edit=silence_second_halves, **SHAPE)

    assert [cache.n_kv_heads for cache in load_model(ModelFile.open(uneven)).plan.kv_caches] == [2, 1]
    reference = file_logits(uneven, TOKENS)
    assert row_errors(reference, file_logits(padded, TOKENS)).max() < 1e-6
    assert row_errors(file_logits(uneven, TOKENS, chunk=7, backend=cpu_backend), reference).max() < 1e-3


def test_a_list_that_is_too_short_is_refused(tmp_path):
    metadata = {"llama.attention.head_count_kv": [2, 1]}
    metadata |= {"llama.attention.head_count": [4, 2], "llama.feed_forward_length": [64, 32]}
    path = write_tiny(tmp_path / "m.gguf", "llama", metadata=metadata, edit=halve_second_layer, **SHAPE | {"layers": 3})
    with pytest.raises(HotsetError, match="head_count has no value for layer 2"):
        load_model(ModelFile.open(path))
