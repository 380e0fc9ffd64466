"""Qwen4-Exp: Qwen3.5 with hyper-connections, an indexer that makes attention sparse, and n-gram embeddings (PLE)."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from hotset.weights.convert.config import Config, Settings
from hotset.weights.convert.families.qwen35moe import DeltaNetFamily
from hotset.weights.convert.scope import Scope
from hotset.weights.convert.source import Target, edited
from hotset.weights.tensor import Tensor


class Qwen4Exp(DeltaNetFamily):
    architecture = "qwen4exp"
    model_types: ClassVar = {"qwen4_exp": {"head_dim": 256}}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._compress_ratio = config.count("indexer_compress_ratio")
        self._hc_copies = config.count("hc_count", 4)
        self._residual_width = self._hc_copies * config.hidden

    def own_keys(self) -> Settings:
        config = self.config
        if config.get("output_gate_type") != "sigmoid":  # a GGUF has no key for it
            raise config.unsupported("an output_gate_type other than sigmoid")
        config.require("indexer_kv_heads", 1)
        settings = super().own_keys()
        ratios = [0 if recurrent else self._compress_ratio for recurrent in settings["attention.recurrent_layers"]]
        settings |= {
            "expert_weights_norm": config.flag("norm_topk_prob", default=True),
            "hyper_connection.count": self._hc_copies,
            "hyper_connection.low_rank": config.count("hc_lowrank", 320),
            "attention.indexer.head_count": config.count("indexer_n_heads"),
            "attention.indexer.key_length": config.count("indexer_head_dim"),
            "attention.indexer.top_k": config.count("indexer_budget"),
            "attention.compress_ratios": ratios,
        }
        match config.get("ple_layer_ids", []):
            case []:
                return settings
            case [int(layer)] if 1 <= layer <= config.n_layers:
                return settings | {"ple.layers": [layer - 1]} | self._ngram_keys()
        raise config.unsupported(f"ple_layer_ids = {config.get('ple_layer_ids')!r:.40}")

    def _ngram_keys(self) -> Settings:
        config = self.config
        ngram_size = config.count("ngram_size", 3, least=2)
        heads_per_ngram = config.count("heads_per_ngram", 8)
        n_heads = (ngram_size - 1) * heads_per_ngram
        match config.get("eos_token_id"):
            case int(reset) | [int(reset), *_] if 0 <= reset < config.vocab_size:
                return {
                    "ple.ngram_size": ngram_size,
                    "ple.heads_per_ngram": heads_per_ngram,
                    "ple.conv_kernel": config.count("ple_conv_kernel_size", 4),
                    "ple.eos_token_id": reset,
                    "embedding_length_per_layer_input": config.count("ple_embed_dim", config.hidden) // n_heads,
                }
        raise config.invalid("eos_token_id", "a token, or a list of them")

    def layer_norms(self, scope: Scope) -> Iterator[Target]:
        inject_shape = (self._hc_copies, self._residual_width)
        for name, module in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
            yield from self._hc_mixer(scope, name, module)
            yield scope.matrix(f"{name}_inject", inject_shape, f"{module}.block_inject_weight")

    def output_norm(self, top: Scope) -> Iterator[Target]:
        return self._hc_mixer(top, "output_hc", "hyper_connection_mixer")

    def _hc_mixer(self, scope: Scope, name: str, module: str) -> Iterator[Target]:
        """Yields what mixes the residual copies into one input."""
        width = self._residual_width
        rank = scope.settings["hyper_connection.low_rank"]
        yield scope.norm(f"{name}_norm", f"{module}.hc_norm", width=width)
        yield scope.matrix(f"{name}_down", (rank, width), f"{module}.input_mix_weight_down")
        yield scope.matrix(f"{name}_up", (width, rank), f"{module}.input_mix_weight_up")

    def token_mixer(self, scope: Scope, index: int) -> Iterator[Target]:
        yield from super().token_mixer(scope, index)
        if index in scope.settings.get("ple.layers", []):
            yield from self._ngram_block(scope)

    def attention(self, scope: Scope) -> Iterator[Target]:
        yield from super().attention(scope)
        head_dim = scope.settings["attention.indexer.key_length"]
        q_rows = scope.settings["attention.indexer.head_count"] * head_dim
        qk = scope.take((q_rows + head_dim, self.config.hidden), "indexer.index_qk_proj.weight")
        for part, rows in (("q", qk.rows(0, q_rows)), ("k", qk.rows(q_rows, q_rows + head_dim))):
            yield Target(f"indexer.{part}_proj.weight", rows.shape, [rows])
            yield scope.norm(f"indexer.{part}_norm", f"indexer.{part}_layernorm", width=head_dim)

    def _ngram_block(self, scope: Scope) -> Iterator[Target]:
        width = self._residual_width
        columns = _ngram_heads(scope.settings) * scope.settings["embedding_length_per_layer_input"]
        yield scope.matrix("ple_key", (width, columns), "ple.key_proj")
        yield scope.matrix("ple_value", (self.config.hidden, columns), "ple.value_proj")
        for part in ("key", "query", "conv"):
            yield scope.norm(f"ple_norm_{part}", f"ple.norm_{part}", width=width)
        yield scope.convolution("ple_conv1d", "ple", np.arange(width), scope.settings["ple.conv_kernel"])

    def mtp_ends(self, scope: Scope) -> Iterator[Target]:
        hidden = self.config.hidden
        yield scope.norm("nextn.hnorm", "pre_fc_norm_hidden", width=self._residual_width)
        halves = [scope.take((hidden, hidden), f"fc_{part}.weight") for part in ("embedding", "hidden")]
        shape = (hidden, 2 * hidden)
        yield Target("nextn.eh_proj.weight", shape, [edited(shape, lambda *both: np.hstack(both), *halves)])
        yield from self._hc_mixer(scope, "nextn.hc_head", "hyper_connection_mixer")

    def mtp_keys(self, settings: Settings) -> Settings:
        ratios = [*settings["attention.compress_ratios"], self._compress_ratio]
        return super().mtp_keys(settings) | {"attention.compress_ratios": ratios}

    def lookup_tables(self, top: Scope) -> tuple[list[Target], Settings]:
        """Returns the n-gram table, and its hash's constants as keys: no tensor of a GGUF could hold them exactly."""
        settings = top.settings
        if "ple.layers" not in settings:
            return [], {}
        scope = top.inside(f"layers.{settings['ple.layers'][0]}.ple.ple_embedding")
        constants: Settings = {}
        for key, spelling, count in (
            ("ple.layer_multipliers", "layer_multipliers", settings["ple.ngram_size"]),
            ("ple.head_offsets", "ngram_heads_offsets", _ngram_heads(settings)),
            ("ple.head_vocab_sizes", "ngram_heads_vocab_sizes", _ngram_heads(settings)),
        ):
            constants[key] = scope.source.take_integers(count, scope.prefix + spelling)

        width = settings["embedding_length_per_layer_input"]
        shards: list[Tensor] = []
        spellings = ["ngram_embedding.shard_0.weight", "ngram_embedding.weight"]
        while not shards or scope.has(spellings[0]):
            shards.append(scope.take((*scope.peek(*spellings).shape[:1], width), *spellings))
            spellings = [f"ngram_embedding.shard_{len(shards)}.weight"]
        rows = sum(shard.shape[0] for shard in shards)
        if rows < int(constants["ple.head_offsets"][-1]) + int(constants["ple.head_vocab_sizes"][-1]):
            scope.peek(*spellings)  # raises, and says which shard is missing
        return [Target("per_layer_token_embd.weight", (rows, width), shards)], constants


def _ngram_heads(settings: Settings) -> int:
    return int((settings["ple.ngram_size"] - 1) * settings["ple.heads_per_ngram"])
