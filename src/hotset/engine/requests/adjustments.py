"""One request's penalties and biases, as the EDIT records that the Sample op reads."""

import copy
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import MAX_ADJUSTMENTS
from hotset.engine.config import MAX_TOKENS, Sampling
from hotset.plan.batch import LOGIT_ADJUSTMENT


class LogitAdjustments:
    """A new token changes two records at most, so a step's cost does not grow with the reply."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        self._biases = sampling.logit_bias or {}
        self._penalises = sampling.repeat_penalty != 1 or bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._span = MAX_TOKENS if sampling.repeat_last_n < 0 else sampling.repeat_last_n
        self._recent = deque(prompt[-self._span :] if self._penalises and self._span else ())
        self._recent_counts = Counter(self._recent)
        self._replied: Counter[int] = Counter()
        self._slots: dict[int, int] = {}  # token to record
        self._records = np.empty(64, LOGIT_ADJUSTMENT)  # doubled as needed
        for token in (*self._biases, *self._recent_counts):
            self._write(token)

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def records(self) -> NDArray[np.void]:
        return self._records[: len(self._slots)]

    def most_records(self, rows: int) -> int:
        """A bound on what a request adds to a batch in which it has that many outputs."""
        return rows * len(self._slots) + rows * (rows - 1) // 2 if self._penalises else len(self._slots)

    def after_each(self, drafts: Sequence[int]) -> list[NDArray[np.void]]:
        """The records as they would be after each draft, or none if drafts do not change them."""
        if not (drafts and self._penalises):
            return []
        ahead, steps = copy.copy(self), []
        ahead._recent, ahead._replied, ahead._slots = self._recent.copy(), self._replied.copy(), self._slots.copy()
        ahead._recent_counts = self._recent_counts.copy()
        for token in drafts:
            ahead._records = ahead._records.copy()
            ahead.add(token)
            steps.append(ahead.records)
        return steps

    def add(self, token: int) -> None:
        """Count a token of the reply."""
        if self._penalises:
            self._replied[token] += 1
            self._recent.append(token)
            self._recent_counts[token] += 1
            if len(self._recent) > self._span:
                oldest = self._recent.popleft()
                self._recent_counts[oldest] -= 1
                self._write(oldest)
            self._write(token)

    def _write(self, token: int) -> None:
        if token not in self._slots and len(self._slots) == MAX_ADJUSTMENTS:
            return  # takes a reply of some 65,000 different tokens on top of the most biases allowed
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._records):
            self._records = np.concatenate([self._records, self._records])
        sampling, count = self._sampling, self._replied[token]
        penalty = sampling.repeat_penalty if self._recent_counts[token] else 1.0
        bias = (
            self._biases.get(token, 0.0) - count * sampling.frequency_penalty - bool(count) * sampling.presence_penalty
        )
        self._records[slot] = (token, penalty, bias)
