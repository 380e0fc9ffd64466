"""Reads a GGUF from Ollama's converter as if llama.cpp's had written it. Names change, and no weight moves."""

import re
from dataclasses import replace

from hotset.weights.convert.families import BY_OLLAMA_ARCHITECTURE
from hotset.weights.convert.family import Family, Metadata
from hotset.weights.tensor import Tensor

OLD_MXFP4 = 4  # the type number that Ollama used before GGUF had one

_BUNDLED = ("v.", "a.", "mm.", "mtp.")  # vision and audio towers, their projector, and a drafter left unconverted


def standard_architecture(name: str) -> str:
    """Returns llama.cpp's name for an architecture that Ollama may have named."""
    family = BY_OLLAMA_ARCHITECTURE.get(name)
    return family.architecture if family else name


def standard_layout(
    source: object, metadata: Metadata, tensors: dict[str, Tensor]
) -> tuple[Metadata, dict[str, Tensor]]:
    """Returns the keys and tensors under llama.cpp's names. Its own files pass unchanged."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture == "clip":
        return metadata, tensors
    family = BY_OLLAMA_ARCHITECTURE.get(architecture, Family)
    kept = {}
    for name, tensor in tensors.items():
        parts = re.fullmatch(r"(blk\.\d+\.)(.*)", name)
        if parts and parts[2] in family.ollama_tensors:
            renamed = parts[1] + family.ollama_tensors[parts[2]]
            kept[renamed] = replace(tensor, name=renamed)
        elif not name.startswith(_BUNDLED):
            kept[name] = tensor
    return family.from_ollama(source, metadata, kept), kept
