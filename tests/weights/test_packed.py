"""FP8, MXFP4 and NVFP4 checkpoints. The values of the codes come from `ml_dtypes`."""

import math
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from hotset.host.errors import HotsetError
from hotset.weights.convert import convert
from hotset.weights.convert.checkpoint import read_checkpoint
from hotset.weights.gguf import ModelFile
from support.checkpoints import VARIANTS, make_checkpoint, write_plain_checkpoint
from support.checkpoints import save_packed as save
from support.logits import cpu_backend, file_logits, row_errors

UP = "model.layers.0.mlp.up_proj.weight"


def fp8(shape, block, generator, dtype=np.float32):
    """Codes, scales, and the weights that they stand for."""
    codes = generator.choice(np.setdiff1d(np.arange(256), [127, 255]), shape).astype(np.uint8)
    codes = codes.view(ml_dtypes.float8_e4m3fn)
    grid = (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))
    scales = generator.integers(110, 120, grid) if dtype == np.uint8 else generator.uniform(1e-4, 1e-3, grid)
    scales = scales.astype(dtype)
    values = (scales.view(ml_dtypes.float8_e8m0fnu) if dtype == np.uint8 else scales).astype(np.float32)
    spread = values.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
    return codes, scales, codes.astype(np.float32) * spread


def mxfp4(shape, generator):
    codes = generator.integers(0, 16, (*shape[:-1], shape[-1] // 32, 32), np.uint8)
    scales = generator.integers(118, 126, codes.shape[:-1], np.uint8)
    weights = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (scales[..., None] - 127.0)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales, weights.reshape(shape).astype(np.float32)


def nvfp4(name, shape, generator, writer="modelopt"):
    """The tensors that Model Optimizer or compressed-tensors stores for a weight, and its values."""
    codes = generator.integers(0, 16, shape, np.uint8)
    scales = generator.uniform(0, 448, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
    divisor = np.float32(generator.uniform(3000, 9000))
    weights = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.astype(np.float32).repeat(16, 1)
    pairs, module, one = codes[:, ::2] | codes[:, 1::2] << 4, name.removesuffix(".weight"), np.ones(1, np.float32)
    if writer == "modelopt":
        stored = {name: pairs, f"{name}_scale_2": np.array(1 / divisor), f"{module}.input_scale": one}
    else:
        stored = {f"{name}_packed": pairs, f"{name}_global_scale": one * divisor, f"{module}.input_global_scale": one}
    return stored | {f"{name}_scale": scales}, weights * (1 / divisor)


def write_nvfp4_mixtral(folder, writer):
    """Writes a checkpoint whose projections are NVFP4, and returns the same weights as floats."""
    generator, packed = np.random.default_rng(0), {}

    def quantise(tensors):
        for part, stored in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
            matrix = tensors.pop(f"model.layers.0.mlp.{part}_proj.weight")
            tensors |= {f"model.layers.0.block_sparse_moe.experts.{i}.{stored}.weight": matrix for i in range(3)}
        tensors["model.layers.0.block_sparse_moe.gate.weight"] = generator.standard_normal((3, 128), np.float32)
        for name, values in tensors.items():
            stored = {name: values}
            if re.search(r"_proj|experts|lm_head", name):
                stored, tensors[name] = nvfp4(name, values.shape, generator, writer)
            packed.update(stored)

    mixtral = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 192}
    write_plain_checkpoint(folder, edit=quantise, architectures=["MixtralForCausalLM"], **mixtral)
    plain = convert(folder, folder.with_suffix(".gguf"), "f32")
    named = {"quant_algo": "NVFP4"} if writer == "modelopt" else {"format": "nvfp4-pack-quantized"}
    save(folder, packed, quant_method=writer, **named)
    return plain


@pytest.mark.parametrize(
    ("block", "dtype", "told"),
    [
        ((128, 128), np.float32, True),
        ((128, 128), ml_dtypes.bfloat16, True),
        ((1, 32), np.uint8, False),
        ((1, 288), np.float32, False),
        ((200, 288), np.float32, False),
    ],
)
def test_any_rows_of_a_stack_of_fp8_matrices(tmp_path, block, dtype, told):
    codes, scales, weights = fp8((3, 200, 288), block, np.random.default_rng(0), dtype)
    tensors = {"w": codes, "w_scale_inv": scales, "w.input_scale": np.ones((), np.float32)}
    save(tmp_path, tensors, **({"weight_block_size": block} if told else {}))
    (tensor,) = read_checkpoint(tmp_path).values()
    np.testing.assert_array_equal(tensor.floats(), weights)
    np.testing.assert_array_equal(tensor.matrix(2).rows(100, 150).floats(), weights[2, 100:150])


def test_shards_of_a_table_share_one_scale(tmp_path):
    codes, scale, weights = fp8((8, 32), (8, 32), np.random.default_rng(0))
    save(tmp_path, {"t.shard_0.weight": codes[:4], "t.shard_1.weight": codes[4:], "t.weight_scale": scale.reshape(())})
    np.testing.assert_array_equal(np.vstack([part.floats() for part in read_checkpoint(tmp_path).values()]), weights)


def test_any_rows_of_a_stack_of_mxfp4_matrices(tmp_path):
    blocks, scales, weights = mxfp4((3, 10, 96), np.random.default_rng(0))
    save(tmp_path, {"w_blocks": blocks, "w_scales": scales})
    tensor = read_checkpoint(tmp_path)["w"]
    np.testing.assert_array_equal(tensor.floats(), weights)
    np.testing.assert_array_equal(tensor.matrix(1).rows(3, 7).floats(), weights[1, 3:7])


@pytest.mark.parametrize("kind", ["f32", "q8_0"])
def test_an_fp8_checkpoint_converts_as_its_weights_do(tmp_path, kind):
    generator, packed = np.random.default_rng(0), {}

    def quantise(tensors):
        packed.update(tensors)
        for name in [name for name in tensors if "_proj" in name]:
            packed[name], packed[f"{name}_scale_inv"], tensors[name] = fp8(tensors[name].shape, (48, 48), generator)

    write_plain_checkpoint(folder := tmp_path / "model", edit=quantise)
    expected = convert(folder, tmp_path / "plain.gguf", kind).read_bytes()
    save(folder, packed, quant_method="fp8", weight_block_size=[48, 48])
    assert convert(folder, tmp_path / "packed.gguf", kind).read_bytes() == expected


@pytest.mark.parametrize(("kind", "stored"), [("f32", "F32"), ("bf16", "BF16"), ("q8_0", "MXFP4"), ("q4_0", "MXFP4")])
def test_mxfp4_weights_survive_every_type(tmp_path, kind, stored):
    tensors = write_plain_checkpoint(tmp_path)
    tensors[f"{UP}_blocks"], tensors[f"{UP}_scales"], weights = mxfp4(tensors.pop(UP).shape, np.random.default_rng(0))
    save(tmp_path, tensors, quant_method="mxfp4")
    tensor = ModelFile.open(convert(tmp_path, tmp_path / "out.gguf", kind)).tensors["blk.0.ffn_up.weight"]
    assert tensor.format.name == stored
    np.testing.assert_array_equal(tensor.floats(), weights)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "without its .*weight_scale_inv"),
        ({f"{UP}_scale_inv": np.ones((2, 2), np.float32)}, "cannot be the scales"),
        ({f"{UP}_scale_inv": np.ones(7, np.float32)}, "cannot be the scales"),
        ({f"{UP}_scale_inv": np.full((1, 1), np.inf, np.float32)}, "not finite"),
        ({UP: np.ones((96, 128), np.uint8)}, "format U8"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, changes, words):
    write_plain_checkpoint(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[UP] = np.ones(tensors[UP].shape, ml_dtypes.float8_e4m3fn)
    save(tmp_path, tensors | changes, quant_method="fp8", weight_block_size=[128, 128])
    with pytest.raises(HotsetError, match=words):
        convert(tmp_path, tmp_path / "out.gguf")


@pytest.mark.parametrize("writer", ["modelopt", "compressed-tensors"])
def test_nvfp4_weights_are_kept_exactly_with_their_scales(tmp_path, writer):
    plain = write_nvfp4_mixtral(folder := tmp_path / "model", writer)
    small = convert(folder, tmp_path / "small.gguf", "q4_0")
    tensors, exact = ModelFile.open(small).tensors, ModelFile.open(plain).tensors
    floats = ModelFile.open(convert(folder, tmp_path / "floats.gguf", "f32")).tensors
    kept = [name for name, tensor in tensors.items() if tensor.format.name == "NVFP4"]
    assert len(kept) == 8
    for name in kept:
        scaled = replace(tensors[name], matrix_scales=tensors[name.replace(".weight", ".scale")])
        np.testing.assert_array_equal(scaled.floats(), exact[name].floats())
        np.testing.assert_array_equal(floats[name].floats(), exact[name].floats())

    expected = file_logits(plain, [5])
    for options in ({}, {"backend": cpu_backend}):  # only the embedding and the activations are rounded
        assert np.linalg.norm(file_logits(small, [5], **options) - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(("variant", "quantised"), [("gemma4-moe", "experts"), ("deepseek-v3", "kv_b_proj")])
def test_nvfp4_weights_that_a_family_treats_specially_run(tmp_path, variant, quantised):
    """Gemma 4 has scales of its own for its experts, and latent attention multiplies head by head."""
    model_type, settings = VARIANTS[variant]
    checkpoint = make_checkpoint(tmp_path / "model", model_type, **settings)
    tensors, generator = load_file(checkpoint.folder / "model.safetensors"), np.random.default_rng(0)
    for experts in [name.removesuffix(".down_proj") for name in tensors if name.endswith("experts.down_proj")]:
        stacks = *np.split(tensors.pop(f"{experts}.gate_up_proj"), 2, 1), tensors.pop(f"{experts}.down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{experts}.{index}.{part}_proj.weight": matrix for index, matrix in enumerate(stack)}
    for name in [name for name in tensors if quantised in name]:
        tensors |= nvfp4(name, tensors[name].shape, generator)[0]
    save(checkpoint.folder, tensors, quant_algo="NVFP4")

    paths = (convert(checkpoint.folder, tmp_path / f"{kind}.gguf", kind) for kind in ("q8_0", "f32"))
    assert row_errors(*(file_logits(path, checkpoint.tokens[:1]) for path in paths)).max() < 0.03


@pytest.mark.parametrize(
    ("columns", "changes", "words"),
    [
        (128, {f"{UP}_scale_2": None}, "without its .*weight_scale_2"),
        (128, {f"{UP}_scale_2": np.ones(2, np.float32)}, "cannot be the scales"),
        (128, {f"{UP}_scale_2": np.full((), np.inf, np.float32)}, "not finite"),
        (128, {f"{UP}_scale": np.ones((96, 4), ml_dtypes.float8_e4m3fn)}, "cannot be the scales"),
        (128, {f"{UP}_scale": -np.ones((96, 8), ml_dtypes.float8_e4m3fn)}, "negative"),
        (96, {}, "rows of 96"),
    ],
)
def test_nvfp4_that_does_not_fit_is_refused(tmp_path, columns, changes, words):
    tensors = write_plain_checkpoint(tmp_path) | nvfp4(UP, (96, columns), np.random.default_rng(0))[0] | changes
    save(tmp_path, {name: values for name, values in tensors.items() if values is not None}, quant_algo="NVFP4")
    with pytest.raises(HotsetError, match=words):
        convert(tmp_path, tmp_path / "out.gguf")
