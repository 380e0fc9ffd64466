"""Renders templates in sandbox processes, so that one that loops or swells fails one request and nothing else."""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, cast

from hotset.host.errors import HotsetError
from hotset.text.prompts import sandbox

MAX_SECONDS = 5.0  # of CPU time, for all that one request renders
_PATIENCE = 60.0  # seconds on the clock, for a process that gets no CPU time at all
_MAX_IDLE = 2
_LARGE_JOB = 1 << 22  # characters; a process keeps much of the memory that it once used


class TemplateError(HotsetError):
    """A template gave no text. `status` is one of the sandbox's letters."""

    def __init__(self, status: str, cause: str = "") -> None:
        super().__init__(cause)
        self.status = status

    @property
    def overran(self) -> bool:
        return self.status in (sandbox.TOO_SLOW, sandbox.TOO_LARGE)


@dataclass
class Allowance:
    """The CPU time that is left to one request."""

    seconds: float = field(default_factory=lambda: MAX_SECONDS)


class _Process:
    """One sandbox process. Serves one thread at a time. It ends by itself when this process does."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-S", "-P", sandbox.__file__],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                start_new_session=True,  # out of the reach of Ctrl-C
            )
            ours.settimeout(_PATIENCE)
            self._stream = cast("IO[bytes]", ours.makefile("rwb"))  # keeps the socket open

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, source: str, job: str, allowance: Allowance) -> str:
        """Runs one job, and charges its CPU time. The answer starts with one of the sandbox's letters."""
        try:
            sandbox.write_frame(self._stream, source)
            sandbox.write_frame(self._stream, job)
            allowance.seconds -= float(sandbox.read_frame(self._stream))
            return sandbox.read_frame(self._stream)
        except TimeoutError:
            allowance.seconds = 0
            return sandbox.TOO_SLOW
        except (EOFError, OSError):
            allowance.seconds = 0
            status = self._child.wait()
        if status == -signal.SIGVTALRM:
            return sandbox.TOO_SLOW
        if status in (-signal.SIGSEGV, -signal.SIGABRT):  # it ran out of stack or memory in native code
            return sandbox.TOO_LARGE
        # Not a TemplateError, which a probe would take for a fact about the template.
        raise HotsetError(f"The process that renders chat templates ended with status {status}. Try again.")

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        with suppress(OSError):
            self._stream.close()


_idle: deque[_Process] = deque()  # its append and pop are thread-safe
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


def _take() -> _Process:
    """Gives an idle process that is still alive, or starts one."""
    with suppress(IndexError):
        while not (process := _idle.pop()).alive:
            process.close()
        return process
    try:
        return _Process()
    except OSError as error:
        raise HotsetError(
            f"The process that renders chat templates cannot start ({error.strerror}). "
            "Raise the limits on processes and open files (ulimit -u, ulimit -n)."
        ) from error


def render(source: str, variables: Mapping[str, Any], allowance: Allowance) -> str:
    """Gives a template's text for variables that JSON can hold, or raises TemplateError. Thread-safe."""
    if allowance.seconds < 0.001:
        raise TemplateError(sandbox.TOO_SLOW)
    job = json.dumps([allowance.seconds, variables], ensure_ascii=False)
    process = _take()
    reusable = False
    try:
        answer = process.ask(source, job, allowance)
        reusable = answer[0] not in (sandbox.TOO_SLOW, sandbox.TOO_LARGE) and len(job) + len(answer) < _LARGE_JOB
    finally:
        if reusable and len(_idle) < _MAX_IDLE:
            _idle.append(process)
        else:
            process.close()
    if answer[0] != sandbox.DONE:
        raise TemplateError(answer[0], answer[1:])
    return answer[1:]
