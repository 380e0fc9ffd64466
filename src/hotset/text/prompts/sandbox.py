"""A process that renders chat templates, with Jinja set up as transformers does it, under limits of time and memory.

It runs as a script and imports nothing of hotset's, so that it starts quickly. `renderer.py` is its other side.
A job is two frames on standard input: the template, and JSON of the seconds allowed and the variables. The answer is
two frames on standard output: the seconds used, and a status letter followed by text. A frame starts with its length.
"""

import json
import re
import resource
import signal
import sys
import time
from datetime import datetime
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import jinja2

MAX_BYTES = 512 << 20  # of this process's address space
MAX_CHARACTERS = 16_000_000  # of one prompt, with the escaper's marks

DONE, INVALID, REFUSED, MISTYPED, TOO_SLOW, TOO_LARGE = "DIRMSL"

MARKS = "\U0001d0c5", "\U0001d0c6"  # the escaper's, which must come through as they are
WRITTEN = MARKS[0] + "written"  # the key of a call's arguments that holds their text; no escaped key starts so

_NOT_ASCII = re.compile(f"[^\\x00-\\x7e{''.join(MARKS)}]+")


def write_frame(stream: IO[bytes], text: str) -> None:
    data = text.encode(errors="surrogatepass")
    stream.write(len(data).to_bytes(8))
    stream.write(data)
    stream.flush()


def read_frame(stream: IO[bytes]) -> str:
    head = stream.read(8)
    data = stream.read(int.from_bytes(head))
    if len(head) < 8 or len(data) < int.from_bytes(head):
        raise EOFError
    return data.decode(errors="surrogatepass")


class _Arguments(dict[str, Any]):
    """A call's arguments, for which `tojson` gives the text that the model wrote."""

    _written: str  # the underscore hides it from templates

    def __add__(self, text: str) -> str:
        """Joins as text. Some templates expect the text, as OpenAI's API has it."""
        return self._written + text

    def __radd__(self, text: str) -> str:
        return text + self._written


def _revive(value: dict[str, Any]) -> dict[str, Any]:
    if WRITTEN not in value:
        return value
    arguments = _Arguments(value)
    arguments._written = arguments.pop(WRITTEN)
    return arguments


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON. Unlike Jinja's own filter, it leaves HTML characters and the order of keys alone."""
    if isinstance(value, _Arguments) and indent is None:
        return value._written
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(maxsize=8)
def _compile(source: str) -> "jinja2.Template":
    from jinja2 import nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().astimezone().strftime(pattern)
    return environment.from_string(source)


class _OutOfTime(BaseException):
    """Ends a rendering that has used up its time. It is not an Exception, which Jinja would catch in places."""


def _interrupt(number: int, frame: object) -> NoReturn:
    raise _OutOfTime


def _allow(seconds: float) -> None:
    """Sets the timers, which count CPU time. The second ends the process if one native call outlasts the first."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds and seconds + 1)


def _render(source: str, variables: dict[str, Any]) -> str:
    try:
        template = _compile(source)
    except MemoryError:
        raise
    except Exception as error:  # Jinja lets some of Python's own errors through
        return INVALID + str(error)[:1000]
    pieces = [DONE]
    length = 0
    for piece in template.generate(variables):
        length += len(piece)
        if length > MAX_CHARACTERS:
            return TOO_LARGE
        pieces.append(piece)
    return "".join(pieces)


def _answer(source: str, job: str) -> str:
    try:
        try:
            seconds, variables = json.loads(job, object_hook=_revive)
            _allow(seconds)
            return _render(source, variables)
        finally:
            _allow(0)
    except _OutOfTime:
        return TOO_SLOW
    except MemoryError:
        return TOO_LARGE
    except Exception as error:  # a template is a program, and can fail in any way
        return (MISTYPED if isinstance(error, TypeError) else REFUSED) + str(error)[:1000]


def _serve() -> None:
    _compile("")  # imports Jinja, outside any job's time
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (soft if 0 <= soft < MAX_BYTES else MAX_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    while True:  # until the other side closes the pipe, and reading raises
        source = read_frame(sys.stdin.buffer)
        start = time.process_time()
        answer = _answer(source, read_frame(sys.stdin.buffer))
        write_frame(sys.stdout.buffer, str(time.process_time() - start))
        write_frame(sys.stdout.buffer, answer)
        del answer


if __name__ == "__main__":
    _serve()
