"""The model families. Each is one file that wires shared layers into a plan."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from hotset.models import granitemoe, llama, qwen3moe
from hotset.models.layers import Decoder
from hotset.plan.builder import Builder
from hotset.plan.ops import Plan
from hotset.weights.families import check_family
from hotset.weights.gguf import ModelFile
from hotset.weights.header import damaged

# By GGUF architecture name.
FAMILIES: dict[str, Callable[[Decoder], None]] = {
    "granitemoe": granitemoe.wire,
    "llama": llama.wire,
    "qwen3moe": qwen3moe.wire,
}


@dataclass(frozen=True)
class Model:
    family: str
    name: str
    plan: Plan
    context: int  # the most tokens that a sequence may have
    vocabulary: int  # the width of the logits


def load_model(file: ModelFile) -> Model:
    """Checks the file against its family and builds the plan. Reads no weights."""
    family = file.metadata.get("general.architecture")
    if not isinstance(family, str):
        raise damaged(file.path, "the key general.architecture is missing")
    check_family(file.path, family, FAMILIES)
    builder = Builder(file, family)
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise builder.unsupported("rotated weights (prism.hadamard)")
    if file.metadata.get("adapter.type") is not None:
        raise builder.unsupported("only an adapter's weights")
    decoder = Decoder(builder)
    FAMILIES[family](decoder)
    name = file.metadata.get("general.name")
    if not isinstance(name, str) or re.fullmatch("[0-9a-f]{40}|", name):  # some converters write the hub's revision
        name = file.path.stem
    return Model(family, name, builder.finish(), decoder.context, decoder.vocabulary)
