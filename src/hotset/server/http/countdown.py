"""Time limits that a pause of the whole process does not use up."""

import asyncio
from collections.abc import Callable

_STEPS = 4


class Countdown:
    """Calls `expire` on the event loop after some seconds, unless it is stopped or started again first.

    It runs in steps, so SIGSTOP or a blocked loop costs one step at most, however long it lasts.
    """

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float, expire: Callable[[], object]) -> None:
        self.stop()
        self._step(_STEPS, seconds / _STEPS, expire)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _step(self, left: int, seconds: float, expire: Callable[[], object]) -> None:
        if left:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._step, left - 1, seconds, expire)
        else:
            self._timer = None
            expire()
