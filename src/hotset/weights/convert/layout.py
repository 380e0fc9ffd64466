"""Which of a checkpoint's tensors make each tensor of the GGUF."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.weights.convert.checkpoint import read_checkpoint
from hotset.weights.convert.config import Config
from hotset.weights.tensor import Tensor


@dataclass(frozen=True)
class Target:
    """A GGUF tensor: the rows of `parts`, which are matrices, end to end."""

    name: str
    shape: tuple[int, ...]
    parts: list[Tensor]
    # If set, the rows are heads this wide, whose halves are interleaved so that RoPE turns adjacent pairs.
    head: int = 0


def lay_out(folder: Path, config: Config) -> list[Target]:
    source = _Source(folder)
    table = (config.vocabulary, config.hidden)
    targets = [source.copy("token_embd", table, "embed_tokens.weight")]
    for layer in range(config.layers):
        block = [*_attention(source, config, f"layers.{layer}"), *_feed_forward(source, config, f"layers.{layer}")]
        targets += [replace(target, name=f"blk.{layer}.{target.name}") for target in block]
    targets.append(source.copy("output_norm", (config.hidden,), "norm.weight"))
    if not config.tied or source.has("lm_head.weight"):
        targets.append(source.copy("output", table, "lm_head.weight"))
    source.finish()
    return targets


class _Source:
    """Hands out each tensor once, if it has the shape that config.json implies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._left = {name.removeprefix("model."): tensor for name, tensor in read_checkpoint(folder).items()}

    def has(self, name: str) -> bool:
        return name in self._left

    def take(self, shape: tuple[int, ...], *spellings: str) -> Tensor:
        tensor = next((self._left.pop(name) for name in spellings if self.has(name)), None)
        if tensor is None:
            raise HotsetError(f"{self._folder}: the checkpoint lacks the tensor {spellings[0]}. Download it again.")
        if tensor.shape != shape:
            raise HotsetError(
                f"{tensor.path}: {tensor.name} has shape {list(tensor.shape)}, "
                f"where config.json implies {list(shape)}. Use the config.json that came with these weights."
            )
        return tensor

    def copy(self, name: str, shape: tuple[int, ...], *spellings: str, head: int = 0) -> Target:
        return Target(f"{name}.weight", shape, [replace(self.take(shape, *spellings), shape=(1, *shape)[-2:])], head)

    def finish(self) -> None:
        for name, tensor in self._left.items():
            if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what config.json already says
                raise HotsetError(
                    f"{tensor.path}: the model has the tensor {tensor.name!r}, which hotset does not implement. "
                    "Use a model without it."
                )


def _attention(source: _Source, config: Config, layer: str) -> Iterator[Target]:
    hidden, queries, kv = config.hidden, config.heads * config.head, config.kv_heads * config.head
    interleaved = 0 if config.family == "qwen3moe" else config.head
    yield source.copy("attn_norm", (hidden,), f"{layer}.input_layernorm.weight")
    for part, rows, head in (("q", queries, interleaved), ("k", kv, interleaved), ("v", kv, 0)):
        yield source.copy(f"attn_{part}", (rows, hidden), f"{layer}.self_attn.{part}_proj.weight", head=head)
    if config.family == "qwen3moe":
        for part in "qk":
            yield source.copy(f"attn_{part}_norm", (config.head,), f"{layer}.self_attn.{part}_norm.weight")
    yield source.copy("attn_output", (hidden, queries), f"{layer}.self_attn.o_proj.weight")


def _feed_forward(source: _Source, config: Config, layer: str) -> Iterator[Target]:
    hidden, width, experts = config.hidden, config.width, range(config.experts)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    yield source.copy("ffn_norm", (hidden,), f"{layer}.post_attention_layernorm.weight")
    if not experts:
        for part, shape in shapes.items():
            yield source.copy(f"ffn_{part}", shape, f"{layer}.mlp.{part}_proj.weight")
        return

    def spell(*endings: str) -> list[str]:
        return [f"{layer}.{module}.{ending}" for module in ("mlp", "block_sparse_moe") for ending in endings]

    routers = spell("gate.weight", "router.layer.weight", "router.weight")
    yield source.copy("ffn_gate_inp", (config.experts, hidden), *routers)
    parts = {}
    if any(map(source.has, fused := spell("experts.gate_up_proj", "input_linear.weight"))):
        gate_up = source.take((config.experts, 2 * width, hidden), *fused)
        down = source.take((config.experts, hidden, width), *spell("experts.down_proj", "output_linear.weight"))
        parts["gate"] = [gate_up.matrix(index).rows(0, width) for index in experts]
        parts["up"] = [gate_up.matrix(index).rows(width, 2 * width) for index in experts]
        parts["down"] = [down.matrix(index) for index in experts]
    else:
        for part, mixtral in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
            names = (spell(f"experts.{i}.{part}_proj.weight", f"experts.{i}.{mixtral}.weight") for i in experts)
            parts[part] = [source.take(shapes[part], *spellings) for spellings in names]
    for part, shape in shapes.items():
        yield Target(f"ffn_{part}_exps.weight", (config.experts, *shape), parts[part])
