"""`hotset run`."""

import json
import os
import shlex
import sys
from typing import Annotated, Any

import typer

from hotset.cli.flags import ALONE, JsonFlag, ModelFlag, StatsFlag, model_or_default, with_flags
from hotset.cli.output import print_reply, print_stats
from hotset.engine.config import Config, Sampling
from hotset.host.errors import HotsetError


@with_flags(Sampling, Config)
def run(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - for standard input.")],
    model: ModelFlag = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    stats: StatsFlag = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Answer one prompt."""
    from hotset.llm import LLM

    if model is None and prompt.lower().endswith(".gguf") and os.path.isfile(prompt):  # noqa: PTH113 (never raises)
        raise HotsetError(f'{prompt} is a model, given as the prompt. Write: hotset run -m {shlex.quote(prompt)} "Hi"')
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if not prompt:
        raise HotsetError("The prompt is empty. Give some text, or - and pipe it in.")
    asked = prompt if raw else [{"role": "user", "content": prompt}]
    with LLM(model_or_default(model), first_prompt=asked, **ALONE | options) as llm:
        stream = llm.stream(asked)
        result = stream.result() if as_json else print_reply(stream)
    if as_json:
        keys = ["text", "tokens", "finish_reason", "stats"] + ["reasoning"] * bool(result.reasoning)
        print(json.dumps({key: getattr(result, key) for key in keys}))
    if stats:
        print_stats(result.stats)
