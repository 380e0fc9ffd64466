"""The tensors of one layer, under their GGUF names and in GGUF's order of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.weights.convert.config import Config, Settings
from hotset.weights.convert.source import Edit, Source, Target, edited, every_other_row
from hotset.weights.tensor import Tensor


@dataclass(frozen=True)
class Layer:
    """Names in the checkpoint are given without `prefix`, and those of weights without `.weight` on either side."""

    source: Source
    config: Config
    settings: Settings
    prefix: str

    @property
    def wide(self) -> int:
        """The residual, over all its streams."""
        return self.config.hidden * int(self.settings.get("hyper_connection.count", 1))

    def inside(self, prefix: str) -> "Layer":
        return replace(self, prefix=prefix)

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def tensors(self, index: int) -> Iterator[Target]:
        recurs = self.settings.get("attention.recurrent_layers", [])[index : index + 1] == [True]
        yield from self._joints()
        yield from self._delta_net() if recurs else self._attention()
        if index in self.settings.get("ple.layers", []):
            yield from self._recall()
        if self.config.experts and index >= self.settings.get("leading_dense_block_count", 0):
            yield from self._mixture()
        else:
            yield from self._swiglu("", self.settings["feed_forward_length"], "mlp")

    def matrix(self, name: str, shape: tuple[int, ...], *spellings: str, head: int = 0) -> Target:
        return self.source.copy(
            f"{name}.weight", shape, *(f"{self.prefix}{one}.weight" for one in spellings), head=head
        )

    def norm(self, name: str, *spellings: str, width: int = 0) -> Target:
        """The recurrent families store a norm's weight less one."""
        shape, edit = (width or self.config.hidden,), (lambda weight: weight + 1) if self.config.recurs else None
        return self._other(f"{name}.weight", shape, *(f"{one}.weight" for one in spellings), edit=edit)

    def mixer(self, name: str, module: str) -> Iterator[Target]:
        rank = self.settings["hyper_connection.low_rank"]
        yield self.norm(f"{name}_norm", f"{module}.hc_norm", width=self.wide)
        yield self.matrix(f"{name}_down", (rank, self.wide), f"{module}.input_mix_weight_down")
        yield self.matrix(f"{name}_up", (self.wide, rank), f"{module}.input_mix_weight_up")

    def _take(self, shape: tuple[int, ...], *spellings: str) -> Tensor:
        return self.source.take(shape, *(self.prefix + one for one in spellings))

    def _other(self, name: str, shape: tuple[int, ...], *spellings: str, edit: Edit | None = None) -> Target:
        """By whole names."""
        return self.source.copy(name, shape, *(self.prefix + one for one in spellings), edit=edit)

    def _joints(self) -> Iterator[Target]:
        family = self.config.family
        if family == "qwen4exp":
            for name, module in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
                yield from self.mixer(name, module)
                shape = (self.wide // self.config.hidden, self.wide)
                yield self.matrix(f"{name}_inject", shape, f"{module}.block_inject_weight")
            return
        yield self.norm("attn_norm", "input_layernorm")
        keeps_name = family in ("qwen35moe", "gpt-oss", "glm4moe")
        yield self.norm("post_attention_norm" if keeps_name else "ffn_norm", "post_attention_layernorm")
        if family == "kolibri1":
            yield self.norm("post_attention_norm", "post_attn_norm", "post_self_attn_layernorm")
            yield self.norm("post_ffw_norm", "post_ffn_norm", "post_mlp_layernorm")

    def _attention(self) -> Iterator[Target]:
        config, hidden, family = self.config, self.config.hidden, self.config.family
        queries, kv = config.heads * config.head, config.kv_heads * config.head
        interleaved = config.head if family in ("llama", "granitemoe") else 0
        for name, part, shape, head in (
            ("q", "q", (queries * (2 if config.recurs else 1), hidden), interleaved),
            ("k", "k", (kv, hidden), interleaved),
            ("v", "v", (kv, hidden), 0),
            ("output", "o", (hidden, queries), 0),
        ):
            yield self.matrix(f"attn_{name}", shape, f"self_attn.{part}_proj", head=head)
            bias = f"self_attn.{part}_proj.bias"
            if config.biased and (name != "output" or family == "gpt-oss" or self.has(bias)):
                edit = partial(_interleave_halves, head) if head else None
                yield self._other(f"attn_{name}.bias", shape[:1], bias, edit=edit)
        if config.head_norms:
            yield from (self.norm(f"attn_{p}_norm", f"self_attn.{p}_norm", width=config.head) for p in "qk")
        if family == "gpt-oss":
            yield self._other("attn_sinks.weight", (config.heads,), "self_attn.sinks")
        if family == "qwen4exp":
            width = self.settings["attention.indexer.key_length"]
            cut = self.settings["attention.indexer.head_count"] * width
            both = self._take((cut + width, hidden), "self_attn.indexer.index_qk_proj.weight")
            for part, rows in (("q", both.rows(0, cut)), ("k", both.rows(cut, cut + width))):
                yield Target(f"indexer.{part}_proj.weight", rows.shape, [rows])
                yield self.norm(f"indexer.{part}_norm", f"self_attn.indexer.{part}_layernorm", width=width)

    def _delta_net(self) -> Iterator[Target]:
        """A checkpoint's value heads are grouped by their key head. A GGUF's take the key heads in turn."""
        keys, values, width, taps = (
            self.settings[f"ssm.{key}"] for key in ("group_count", "time_step_rank", "state_size", "conv_kernel")
        )
        hidden, lead, inner = self.config.hidden, 2 * keys * width, values * width
        heads = np.arange(values).reshape(keys, -1).T.ravel()
        columns = (heads[:, None] * width + np.arange(width)).ravel()
        for name, part, first, size in (
            ("attn_qkv", "qkv", lead, width),
            ("attn_gate", "z", 0, width),
            ("ssm_beta", "b", 0, 1),
            ("ssm_alpha", "a", 0, 1),
        ):
            whole = self._take((first + values * size, hidden), f"linear_attn.in_proj_{part}.weight")
            parts = [whole.rows(first + head * size, first + (head + 1) * size) for head in heads.tolist()]
            yield Target(f"{name}.weight", whole.shape, [whole.rows(0, first), *parts])
        channels = np.concatenate([np.arange(lead), lead + columns])
        yield self._convolution("ssm_conv1d", "linear_attn", channels, taps)
        yield self._other("ssm_a", (values,), "linear_attn.A_log", edit=lambda logs: -np.exp(logs[heads]))
        yield self._other("ssm_dt.bias", (values,), "linear_attn.dt_bias", edit=lambda shifts: shifts[heads])
        yield self._other("ssm_norm.weight", (width,), "linear_attn.norm.weight")
        yield self._other(
            "ssm_out.weight", (hidden, inner), "linear_attn.out_proj.weight", edit=lambda w: w[:, columns]
        )

    def _convolution(self, name: str, module: str, channels: NDArray[Any], taps: int) -> Target:
        shape, stored = (len(channels), taps), self._take((len(channels), 1, taps), f"{module}.conv1d.weight")
        return Target(f"{name}.weight", shape, [edited(shape, lambda weights: weights[channels], stored)])

    def _recall(self) -> Iterator[Target]:
        heads = (self.settings["ple.ngram_size"] - 1) * self.settings["ple.heads_per_ngram"]
        columns = heads * self.settings["embedding_length_per_layer_input"]
        yield self.matrix("ple_key", (self.wide, columns), "ple.key_proj")
        yield self.matrix("ple_value", (self.config.hidden, columns), "ple.value_proj")
        yield from (self.norm(f"ple_norm_{p}", f"ple.norm_{p}", width=self.wide) for p in ("key", "query", "conv"))
        yield self._convolution("ple_conv1d", "ple", np.arange(self.wide), self.settings["ple.conv_kernel"])

    def _swiglu(self, suffix: str, width: int, *modules: str) -> Iterator[Target]:
        for part, shape in _swiglu_shapes(width, self.config.hidden).items():
            yield self.matrix(f"ffn_{part}{suffix}", shape, *(f"{module}.{part}_proj" for module in modules))
            if self.config.flag("mlp_bias"):
                yield self._other(
                    f"ffn_{part}{suffix}.bias", shape[:1], *(f"{one}.{part}_proj.bias" for one in modules)
                )

    def _fused_shared_expert(self, width: int) -> Iterator[Target]:
        """Granite keeps the rows of gate above those of up."""
        hidden = self.config.hidden
        both = self._take((2 * width, hidden), "shared_mlp.input_linear.weight")
        yield Target("ffn_gate_shexp.weight", (width, hidden), [both.rows(0, width)])
        yield Target("ffn_up_shexp.weight", (width, hidden), [both.rows(width, 2 * width)])
        yield self.matrix("ffn_down_shexp", (hidden, width), "shared_mlp.output_linear")

    def _mixture(self) -> Iterator[Target]:
        config, count = self.config, self.config.experts
        yield self.matrix("ffn_gate_inp", (count, config.hidden), *_in_mixture("gate", "router.layer", "router"))
        parts = self._interleaved_experts() if config.family == "gpt-oss" else self._experts()
        for part, shape in _swiglu_shapes(config.width, config.hidden).items():
            yield Target(f"ffn_{part}_exps.weight", (count, *shape), parts[part])
        if config.family == "gpt-oss":
            yield self._other("ffn_gate_inp.bias", (count,), "mlp.router.bias")
            both, size = self._take((count, 2 * config.width), "mlp.experts.gate_up_proj_bias"), (count, config.width)
            for first, part in enumerate(("gate", "up")):
                yield Target(f"ffn_{part}_exps.bias", size, [edited(size, partial(_every_other_column, first), both)])
            yield self._other("ffn_down_exps.bias", (count, config.hidden), "mlp.experts.down_proj_bias")
        if config.family in ("kolibri1", "glm4moe"):
            yield self._other(
                "exp_probs_b.bias", (count,), "mlp.gate.e_score_correction_bias", "moe.router.expert_bias"
            )
        width = self.settings.get("expert_shared_feed_forward_length")
        if width and config.family == "granitemoe":
            yield from self._fused_shared_expert(width)
        elif width:
            yield from self._swiglu("_shexp", width, "mlp.shared_expert", "mlp.shared_experts")
        if config.recurs:
            yield self.matrix("ffn_gate_inp_shexp", (1, config.hidden), "mlp.shared_expert_gate")

    def _experts(self) -> dict[str, list[Tensor]]:
        count, width, hidden, experts = (
            self.config.experts,
            self.config.width,
            self.config.hidden,
            range(self.config.experts),
        )
        if any(map(self.has, fused := _in_mixture("experts.gate_up_proj", "input_linear.weight"))):
            gate_up = self._take((count, 2 * width, hidden), *fused)
            down = self._take((count, hidden, width), *_in_mixture("experts.down_proj", "output_linear.weight"))
            return {
                "gate": [gate_up.matrix(index).rows(0, width) for index in experts],
                "up": [gate_up.matrix(index).rows(width, 2 * width) for index in experts],
                "down": [down.matrix(index) for index in experts],
            }
        parts = {}
        for (part, shape), mixtral in zip(_swiglu_shapes(width, hidden).items(), ("w1", "w3", "w2"), strict=True):
            names = (_in_mixture(f"experts.{i}.{part}_proj.weight", f"experts.{i}.{mixtral}.weight") for i in experts)
            parts[part] = [self._take(shape, *spellings) for spellings in names]
        return parts

    def _interleaved_experts(self) -> dict[str, list[Tensor]]:
        """gpt-oss alternates the rows of gate and up, and stores matrices transposed unless they are MXFP4."""
        count, width, hidden = self.config.experts, self.config.width, self.config.hidden

        def matrices(name: str, rows: int, columns: int) -> list[Tensor]:
            if self.source.peek(self.prefix + name).format.quantised:
                return list(map(self._take((count, rows, columns), name).matrix, range(count)))
            stack = self._take((count, columns, rows), name)
            return [edited((rows, columns), np.transpose, stack.matrix(index)) for index in range(count)]

        both = matrices("mlp.experts.gate_up_proj", 2 * width, hidden)
        gate, up = ([every_other_row(matrix, first) for matrix in both] for first in (0, 1))
        return {"gate": [*gate], "up": [*up], "down": matrices("mlp.experts.down_proj", hidden, width)}


def _in_mixture(*endings: str) -> list[str]:
    return [f"{module}.{ending}" for module in ("mlp", "block_sparse_moe") for ending in endings]


def _swiglu_shapes(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


def _interleave_halves(head: int, bias: NDArray[Any]) -> NDArray[Any]:
    """Orders a bias as `Target.head` orders the rows of its matrix."""
    return bias.reshape(-1, 2, head // 2).swapaxes(1, 2).ravel()


def _every_other_column(first: int, values: NDArray[Any]) -> NDArray[Any]:
    return values[:, first::2]
