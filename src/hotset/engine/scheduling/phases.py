"""Keeps prompts' tokens and generated ones in separate steps, for --deterministic on a GPU.

A GPU multiplies a batch of prompt rows in f16, and a small batch of generated rows in int8. In a mixed batch, or in a
large one of generated rows, a row's bits would depend on its neighbours.
"""

from hotset.engine.requests.request import Schedule


class Phases:
    """`most_generated` is the largest batch that the GPU runs as decoding."""

    def __init__(self, most_generated: int) -> None:
        self._most_generated = most_generated
        self._read_last = False  # whether the last step was of prompts

    def separate(self, schedule: Schedule) -> Schedule:
        """The batch's prompt rows, or its generated ones. If it has both they take turns, so that neither starves."""
        prompts: Schedule = []
        generated: Schedule = []
        for request, rows in schedule:
            if (unread := request.prompt_length - request.lease.length) > 0:
                prompts.append((request, min(rows, unread)))
            else:
                generated.append((request, rows))
        self._read_last = bool(prompts) and not (generated and self._read_last)
        return prompts if self._read_last else self._fit(generated)

    def _fit(self, generated: Schedule) -> Schedule:
        """Cut the rows of requests that compute their replies again after a pause."""
        spare = self._most_generated - len(generated)
        fitted = []
        for request, rows in generated:
            extra = min(rows - 1, spare)
            fitted.append((request, 1 + extra))
            spare -= extra
        return fitted
