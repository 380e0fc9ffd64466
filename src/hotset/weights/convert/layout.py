"""Which of a checkpoint's tensors make each tensor of the GGUF."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotset.weights.convert.config import Config, Settings
from hotset.weights.convert.layers import Layer
from hotset.weights.convert.source import Source, Target, edited
from hotset.weights.tensor import Tensor


def lay_out(
    folder: Path, config: Config, settings: Settings, stored: dict[str, Tensor] | None = None
) -> tuple[list[Target], Settings]:
    """The tensors, and `settings` with what only they can tell. `stored` is as for `read_checkpoint`."""
    source, settings, table = Source(folder, stored), dict(settings), (config.vocabulary, config.hidden)
    top = Layer(source, config, settings, "")
    targets = [source.copy("token_embd.weight", table, "embed_tokens.weight")]
    for index in range(config.layers):
        targets += _numbered(index, top.inside(f"layers.{index}.").tensors(index))
    if config.family == "qwen4exp":
        targets += top.mixer("output_hc", "hyper_connection_mixer")
    else:
        targets.append(top.norm("output_norm", "norm"))
    if not config.tied or source.has("lm_head.weight"):
        targets.append(source.copy("output.weight", table, "lm_head.weight"))
    if mtp := _numbered(config.layers, _mtp_layer(top, source, config)):
        settings |= {"block_count": config.layers + 1, "nextn_predict_layers": 1}
        for key, last in (("attention.recurrent_layers", False), ("attention.compress_ratios", config.block)):
            if key in settings:
                settings[key] = [*settings[key], last]
    for index in settings.get("ple.layers", []):
        targets.append(_ngram_table(source, settings, f"layers.{index}.ple.ple_embedding"))
    source.finish()
    return targets + mtp, settings


def _numbered(index: int, targets: Iterator[Target]) -> list[Target]:
    return [replace(target, name=f"blk.{index}.{target.name}") for target in targets]


def _mtp_layer(top: Layer, source: Source, config: Config) -> Iterator[Target]:
    """Only the first, if there are several: later drafts go through it again."""
    hidden, square, table = config.hidden, (config.hidden,) * 2, (config.vocabulary, config.hidden)
    if config.family == "glm4moe" and source.has(f"layers.{config.layers}.eh_proj.weight"):
        layer = top.inside(f"layers.{config.layers}.")
        yield from layer.tensors(config.layers)
        yield layer.matrix("nextn.eh_proj", (hidden, 2 * hidden), "eh_proj")
        for name, spelling in (("enorm", "enorm"), ("hnorm", "hnorm"), ("shared_head_norm", "shared_head.norm")):
            yield layer.norm(f"nextn.{name}", spelling)
        for name, spelling in (("embed_tokens", "embed_tokens"), ("shared_head_head", "shared_head.head")):
            if layer.has(f"{spelling}.weight"):
                yield layer.matrix(f"nextn.{name}", table, spelling)
    elif config.recurs and source.has("mtp.pre_fc_norm_hidden.weight"):
        layer = top.inside("mtp.")
        yield from top.inside("mtp.layers.0.").tensors(config.layers)
        yield layer.norm("nextn.enorm", "pre_fc_norm_embedding")
        yield layer.norm("nextn.hnorm", "pre_fc_norm_hidden", width=top.wide)
        if config.family == "qwen4exp":
            halves = (source.take(square, f"mtp.fc_{part}.weight") for part in ("embedding", "hidden"))
            shape = (hidden, 2 * hidden)
            yield Target("nextn.eh_proj.weight", shape, [edited(shape, lambda *both: np.hstack(both), *halves)])
            yield from layer.mixer("nextn.hc_head", "hyper_connection_mixer")
        else:
            yield layer.matrix("nextn.eh_proj", (hidden, 2 * hidden), "fc")
            yield layer.norm("nextn.shared_head_norm", "norm")
        source.pass_over("mtp.layers.")


def _ngram_table(source: Source, settings: Settings, prefix: str) -> Target:
    """Also moves the hash's constants to `settings`, since no tensor of a GGUF could hold them exactly."""
    size = settings["ple.ngram_size"]
    heads = (size - 1) * settings["ple.heads_per_ngram"]
    for key, name, count in (
        ("layer_multipliers", "layer_multipliers", size),
        ("head_offsets", "ngram_heads_offsets", heads),
        ("head_vocab_sizes", "ngram_heads_vocab_sizes", heads),
    ):
        settings[f"ple.{key}"] = source.take_integers(count, f"{prefix}.{name}")
    width = settings["embedding_length_per_layer_input"]
    shards: list[Tensor] = []
    names = [f"{prefix}.ngram_embedding.shard_0.weight", f"{prefix}.ngram_embedding.weight"]
    while not shards or source.has(names[0]):
        shards.append(source.take((*source.peek(*names).shape[:1], width), *names))
        names = [f"{prefix}.ngram_embedding.shard_{len(shards)}.weight"]
    rows = sum(shard.shape[0] for shard in shards)
    if rows < int(settings["ple.head_offsets"][-1]) + int(settings["ple.head_vocab_sizes"][-1]):
        source.peek(*names)  # says which shard is missing
    return Target("per_layer_token_embd.weight", (rows, width), shards)
