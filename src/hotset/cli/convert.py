"""`hotset convert`: turns a Hugging Face checkpoint into a GGUF file."""

from typing import Annotated

import typer


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A Hugging Face folder, or org/repo.")],
    out: Annotated[str, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    kind: Annotated[str, typer.Option("--type", metavar="q8_0|q4_0|bf16|f32", help="The weights' format.")] = "q8_0",
) -> None:
    """Turn a Hugging Face checkpoint into a GGUF file."""
    from hotset.weights.convert import convert

    convert(source, out, kind, progress=True)
