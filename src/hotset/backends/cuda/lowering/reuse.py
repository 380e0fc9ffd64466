"""Lowers an op once for batches of all sizes. A short prompt's launches take longer to build than to run."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar, cast

from hotset.backends.gpu.addresses import Addresses
from hotset.plan.ops import Op

OpT = TypeVar("OpT", bound=Op)
P = ParamSpec("P")
T = TypeVar("T")


def reused(lower: Callable[Concatenate[OpT, Addresses, P], T]) -> Callable[Concatenate[OpT, Addresses, P], T]:
    """Keeps what `lower` gives for one of the plan's ops, for as long as the addresses hold.

    Its other arguments must take only a few values, so the batch's rows are not among them: see `Launch.resized`.
    """

    @wraps(lower)
    def kept(op: OpT, addresses: Addresses, /, *arguments: P.args, **named: P.kwargs) -> T:
        key: Hashable = (lower, id(op), *arguments, *named.items())
        if (lowered := addresses.lowered.get(key)) is None:
            lowered = addresses.lowered[key] = lower(op, addresses, *arguments, **named)
        return cast("T", lowered)

    return kept
