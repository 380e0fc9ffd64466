"""Keeps prompts' tokens and generated ones in separate steps, for --deterministic on a GPU.

A GPU multiplies a batch of prompt rows in f16, and a small batch of generated rows in int8. In a mixed batch, or in a
large one of generated rows, a row's bits would depend on its neighbours.
"""

from hotset.engine.requests.sequence import Schedule


class Phases:
    """Splits schedules by phase. `max_decode_rows` is the largest batch that the GPU runs as a decode."""

    def __init__(self, max_decode_rows: int) -> None:
        self._max_decode_rows = max_decode_rows
        self._prefilled_last = False  # whether the last step was of prompts

    def separate(self, schedule: Schedule) -> Schedule:
        """Returns the prompt rows or the generated ones. If there are both they take turns, so that neither starves."""
        prompts: Schedule = []
        generated: Schedule = []
        for sequence, rows in schedule:
            prompt_rows = sequence.prompt_length - sequence.computed
            if prompt_rows > 0:
                prompts.append((sequence, min(rows, prompt_rows)))
            else:
                generated.append((sequence, rows))
        self._prefilled_last = bool(prompts) and not (generated and self._prefilled_last)
        return prompts if self._prefilled_last else self._fit(generated)

    def _fit(self, generated: Schedule) -> Schedule:
        """Cuts the rows of sequences that compute their replies again after a preemption."""
        spare = self._max_decode_rows - len(generated)
        fitted = []
        for sequence, rows in generated:
            extra = min(rows - 1, spare)
            fitted.append((sequence, 1 + extra))
            spare -= extra
        return fitted
