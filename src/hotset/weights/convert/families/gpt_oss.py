"""gpt-oss: attention sinks, biases everywhere, and experts whose gate and up rows alternate."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hotset.weights.convert.config import Settings
from hotset.weights.convert.family import Family, Metadata
from hotset.weights.convert.keys import sliding_keys
from hotset.weights.convert.scope import Experts, Scope
from hotset.weights.convert.source import Target, edited, every_other_row
from hotset.weights.header import unreadable_ollama_layout
from hotset.weights.tensor import Tensor


class GptOss(Family):
    architecture = "gpt-oss"
    model_types: ClassVar = {
        "gpt_oss": {
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000,
            "head_dim": 64,
            "attention_bias": True,
            "truncate": True,  # always written, since a GGUF of this family means false if it is silent
        }
    }

    expert_width_key = "intermediate_size"
    ffn_norm_name = "post_attention_norm"
    qk_norm = False
    always_output_bias = True

    ollama_architecture = "gptoss"
    ollama_tensors: ClassVar = {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    }

    def own_keys(self) -> Settings:
        self.config.require("swiglu_limit", 7)
        self.config.require("swiglu_alpha", 1.702)
        return {"expert_feed_forward_length": self.expert_width, **sliding_keys(self.config, period=2)}

    def attention(self, scope: Scope) -> Iterator[Target]:
        yield from super().attention(scope)
        yield scope.tensor("attn_sinks.weight", (self.config.n_heads,), "sinks")

    def moe(self, scope: Scope) -> Iterator[Target]:
        yield from super().moe(scope)
        yield scope.tensor("ffn_gate_inp.bias", (self.n_experts,), "mlp.router.bias")
        gate_up = scope.take((self.n_experts, 2 * self.expert_width), "mlp.experts.gate_up_proj_bias")
        shape = (self.n_experts, self.expert_width)
        for first, part in enumerate(("gate", "up")):
            yield Target(f"ffn_{part}_exps.bias", shape, [edited(shape, partial(_every_other_column, first), gate_up)])
        yield scope.tensor("ffn_down_exps.bias", (self.n_experts, self.config.hidden), "mlp.experts.down_proj_bias")

    def experts(self, scope: Scope) -> Experts:
        hidden = self.config.hidden
        gate_up = self._matrices(scope, "mlp.experts.gate_up_proj", rows=2 * self.expert_width, columns=hidden)
        return {
            "gate": [every_other_row(matrix, first=0) for matrix in gate_up],
            "up": [every_other_row(matrix, first=1) for matrix in gate_up],
            "down": self._matrices(scope, "mlp.experts.down_proj", rows=hidden, columns=self.expert_width),
        }

    def _matrices(self, scope: Scope, spelling: str, *, rows: int, columns: int) -> list[Tensor]:
        """Takes a stack of matrices, which are stored transposed unless they are MXFP4."""
        indices = range(self.n_experts)
        if scope.peek(spelling).format.quantised:
            stack = scope.take((self.n_experts, rows, columns), spelling)
            return [stack.matrix(index) for index in indices]
        stack = scope.take((self.n_experts, columns, rows), spelling)
        return [edited((rows, columns), np.transpose, stack.matrix(index)) for index in indices]

    @classmethod
    def from_ollama(cls, source: object, metadata: Metadata, tensors: dict[str, Tensor]) -> Metadata:
        if "blk.0.ffn_gate_up_exps.weight" in tensors:
            raise unreadable_ollama_layout(source, "the gate and up rows of its experts interleaved")
        renamed = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
        implied: Metadata = {"gpt-oss.rope.scaling.type": "yarn"}
        gate = tensors.get("blk.0.ffn_gate_exps.weight")
        if gate and len(gate.shape) == 3:
            implied["gpt-oss.expert_feed_forward_length"] = gate.shape[1]
        return implied | renamed | {"general.architecture": cls.architecture, "tokenizer.ggml.pre": "gpt-4o"}


def _every_other_column(first: int, values: NDArray[Any]) -> NDArray[Any]:
    return values[:, first::2]
