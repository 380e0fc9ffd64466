"""`hotset chat`."""

import sys
from contextlib import suppress
from typing import Any

from hotset.cli.flags import ALONE, ModelFlag, StatsFlag, model_or_default, with_flags
from hotset.cli.output import print_reply, print_stats
from hotset.engine.config import Config, Sampling
from hotset.engine.errors import PromptTooLongError

HELP = "Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves."


@with_flags(Sampling, Config)
def chat(model: ModelFlag = None, stats: StatsFlag = False, **options: Any) -> None:
    """Talk to a model, one line a turn."""
    from hotset.llm import LLM

    interactive = sys.stdin.isatty()
    if reconfigure := getattr(sys.stdin, "reconfigure", None):
        reconfigure(errors="replace")
    with LLM(model_or_default(model), **ALONE | options) as llm:
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  gives input() editing and history
            print(HELP, file=sys.stderr)
        history: list[dict[str, Any]] = []
        while (line := read_line(interactive)) not in ("/exit", "/quit"):
            if line == "/clear":
                history = []
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    result = print_reply(llm.stream(asked))
                except (KeyboardInterrupt, PromptTooLongError) as error:
                    if not interactive:
                        raise
                    why = str(error) or "\nStopped."
                    print(f"{why} That turn is left out; /clear starts afresh.", file=sys.stderr)
                    continue
                history = [*asked, result.message]
                if stats:
                    print_stats(result.stats)


def read_line(interactive: bool) -> str:
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        return "/exit"
