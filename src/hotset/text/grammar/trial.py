"""Compiles a grammar in a child process first, because llguidance's compiler recurses and has no bound on its time.

The child runs this file as a script, so it imports nothing of hotset.
"""

import resource
import subprocess
import sys
import threading

import llguidance

SECONDS = 5  # of CPU
MEMORY = 512 << 20

_STACK = 1900 << 10  # glibc gives a thread 2 MiB or more, so what fits here fits there
_WAIT = 60  # seconds, for a child that gets no CPU


def limits() -> llguidance.LLParserLimits:
    """Gives the bounds on one grammar, and on the work for one mask."""
    return llguidance.LLParserLimits(
        max_items_in_row=50_000,
        initial_lexer_fuel=4_000_000,
        step_lexer_fuel=1_000_000,
        step_max_items=1_000_000,
        max_lexer_states=250_000,
        verbose_errors=False,
    )


def survives(grammar: str) -> bool:
    """Says whether compiling ends within the limits, be it with an error."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=_WAIT, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    return child.stdout == b"compiled\n"


def _compile(grammar: str) -> None:
    llguidance.LLMatcher.validate_grammar(grammar, limits=limits())
    sys.stdout.write("compiled\n")


def _main() -> None:
    for kind, most in ((resource.RLIMIT_CPU, SECONDS), (resource.RLIMIT_DATA, MEMORY), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    threading.stack_size(_STACK)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    _main()
