"""One run in a process of its own, which has ended before the next begins."""

import logging
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from subprocess import PIPE
from typing import Any

from hotset.engine.config import as_flags
from hotset.engine.errors import EngineStoppedError
from hotset.host.errors import HotsetError
from hotset.measure.session import Run, Session, Setup
from hotset.measure.workload import Workload

_PROGRAM = "from hotset.measure.arm import serve; serve()"


@dataclass(frozen=True)
class Arm:
    """A model and the options to run it with."""

    model: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    """One timed run of an arm, and what its options came to."""

    run: Run
    setup: Setup
    warnings: list[str]  # that the engine logged


def run_alone(arm: Arm, workload: Workload, number: int) -> Trial:
    """Loads the model, warms it up and times one run. An interrupt ends the process too."""
    command = [sys.executable, "-P", "-c", _PROGRAM]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
        try:
            output, errors = child.communicate(pickle.dumps((arm, workload, number)))
        finally:
            child.kill()
            child.wait()
    if child.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    flags = as_flags(arm.options) or "no flags"
    if child.returncode:
        lines = errors.decode(errors="replace").strip().splitlines()
        cause = signal.strsignal(-child.returncode) if child.returncode < 0 else "".join(lines[-1:])
        raise EngineStoppedError(f"The run with {flags} failed ({cause}). Try `hotset bench` with the same flags.")
    answer: Trial | str = pickle.loads(output)
    if isinstance(answer, str):
        raise HotsetError(f"With {flags}: {answer}" if arm.options else answer)
    return answer


def serve() -> None:
    """Is the child of `run_alone`: it reads a pickled job, and writes back a trial or an error's message."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arm, workload, number = pickle.load(sys.stdin.buffer)
    logged = BufferingHandler(1000)
    logging.getLogger("hotset").addHandler(logged)
    answer: Trial | str
    try:
        with redirect_stdout(sys.stderr), closing(Session(arm.model, arm.options, workload)) as session:
            session.warm_up()
            answer = Trial(session.run(number), session.setup, [record.getMessage() for record in logged.buffer])
    except HotsetError as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)
