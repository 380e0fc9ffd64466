"""One sequence's penalties and biases, as the LOGIT_ADJUSTMENT records that the Sample op reads."""

import copy
import math
from collections import Counter, deque
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import MAX_ADJUSTMENTS
from hotset.engine.config import MAX_TOKENS, Sampling
from hotset.plan.batch import LOGIT_ADJUSTMENT


class LogitAdjustments:
    """A record for each biased or penalised token. A new token changes two at most, so a step's cost is constant."""

    def __init__(self, sampling: Sampling, prompt: list[int], suppressed: Collection[int]) -> None:
        self._sampling = sampling
        self._biases = {**dict.fromkeys(suppressed, -math.inf), **(sampling.logit_bias or {})}
        self._penalises = sampling.repeat_penalty != 1 or bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._span = MAX_TOKENS if sampling.repeat_last_n < 0 else sampling.repeat_last_n
        self._recent = deque(prompt[-self._span :] if self._penalises and self._span else ())
        self._recent_counts = Counter(self._recent)
        self._replied: Counter[int] = Counter()
        self._indices: dict[int, int] = {}  # token to record
        self._records = np.empty(64, LOGIT_ADJUSTMENT)  # doubled as needed
        for token in (*self._biases, *self._recent_counts):
            self._write(token)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def records(self) -> NDArray[np.void]:
        return self._records[: len(self._indices)]

    def most_records(self, rows: int) -> int:
        """Returns a bound on the records that it adds to a batch in which its sequence has `rows` outputs."""
        return rows * len(self._indices) + rows * (rows - 1) // 2 if self._penalises else len(self._indices)

    def after_each(self, drafts: Sequence[int]) -> list[NDArray[np.void]]:
        """Returns the records as they would be after each draft, or none if drafts do not change them."""
        if not (drafts and self._penalises):
            return []
        ahead = copy.copy(self)
        ahead._recent = self._recent.copy()
        ahead._replied = self._replied.copy()
        ahead._indices = self._indices.copy()
        ahead._recent_counts = self._recent_counts.copy()
        snapshots = []
        for token in drafts:
            ahead._records = ahead._records.copy()
            ahead.add(token)
            snapshots.append(ahead.records)
        return snapshots

    def add(self, token: int) -> None:
        """Counts a token of the reply."""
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
        if token not in self._indices and len(self._indices) == MAX_ADJUSTMENTS:
            return  # takes a reply of some 65,000 different tokens on top of the most biases allowed
        index = self._indices.setdefault(token, len(self._indices))
        if index == len(self._records):
            self._records = np.concatenate([self._records, self._records])
        sampling = self._sampling
        count = self._replied[token]
        penalty = sampling.repeat_penalty if self._recent_counts[token] else 1.0
        bias = self._biases.get(token, 0.0)
        bias -= count * sampling.frequency_penalty
        bias -= bool(count) * sampling.presence_penalty
        self._records[index] = (token, penalty, bias)
