"""The model's side of a request: its tokens, how they are drawn, and where their KV lies."""

import secrets

from hotset.engine.config import Sampling
from hotset.engine.kv.pages import PageTable
from hotset.engine.kv.state_table import StateTable
from hotset.engine.requests.adjustments import LogitAdjustments
from hotset.engine.requests.images import SequenceImages
from hotset.engine.requests.prompt import Prompt
from hotset.text.tokens.tokenizer import Tokenizer

MIN_TEMPERATURE = 1e-5  # lower ones are greedy, since dividing by them can overflow float32


class Sequence:
    """A prompt and the reply so far, as the scheduler, the KV manager and the drafters see them.

    Each of the prompt's rows from `logits_from` on is an output, once. Such a sequence keeps clear of the prefix cache,
    which holds no logits. Only the engine's thread uses it.
    """

    def __init__(
        self, prompt: Prompt, sampling: Sampling, context: int, tokenizer: Tokenizer, *, logits_from: int | None = None
    ) -> None:
        self.prompt = prompt
        self.prompt_length = len(prompt.tokens)
        self.tokenizer = tokenizer
        self.uses_prefix_cache = logits_from is None
        self.sampling_params = _sampling_params(sampling)
        self._max_length = context
        if sampling.max_tokens is not None:
            self._max_length = min(context, self.prompt_length + sampling.max_tokens)

        # Written by the methods below.
        self.tokens = list(prompt.tokens)
        self.keys = list(prompt.keys)  # one for each token
        self.computed = 0  # positions whose KV is stored
        self.logits_from = logits_from  # moves on as those rows are computed; None after the prompt's last
        self.drafts: list[int] = []  # for the step in hand
        self.adjustments = LogitAdjustments(
            sampling, prompt.text if prompt.spans else self.tokens, tokenizer.suppressed
        )
        self._first_row = 0  # in the last batch
        self._settled_rows = 0

        # Set by the engine, if the prompt has any.
        self.images: SequenceImages | None = None

        # Written by the KV manager.
        self.page_table = PageTable()
        self.state_table = StateTable()

        # Written by the scheduler.
        self.arrival = 0  # its place among all sequences
        self.due = 0  # its turn among those in prefill
        self.preemptions = 0

    @property
    def pending(self) -> int:
        """The rows to compute before the next token can be drawn."""
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def left(self) -> int:
        """The most tokens that the reply may yet get."""
        return self._max_length - len(self.tokens)

    @property
    def decoding(self) -> bool:
        return self.computed + 1 == len(self.tokens) > self.prompt_length

    @property
    def waits_for_image(self) -> bool:
        return self.images is not None and self.images.missing(self.computed) is not None

    @property
    def settled(self) -> range:
        """Its rows of the last batch, without the drafts that were rejected."""
        return range(self._first_row, self._first_row + self._settled_rows)

    def outputs(self, rows: int) -> int:
        """Counts those of its next `rows` and its drafts that need logits. They are the last ones."""
        if self.logits_from is not None:
            return min(rows, max(0, self.computed + rows - self.logits_from))
        return (self.computed + rows == len(self.tokens)) + len(self.drafts)

    def resume_at(self, position: int) -> None:
        """Records that the KV cache holds exactly the positions before this one."""
        self.computed = position

    def set_drafts(self, drafts: list[int]) -> None:
        self.drafts = drafts

    def advance(self, rows: int, first_row: int) -> None:
        """Counts its `rows` of a batch as computed. Drafts are rejected, but for those that `accept_draft` counts."""
        self.computed += rows
        if self.logits_from is not None:
            self.logits_from = max(self.logits_from, self.computed) if self.pending else None
        self.drafts = []
        self._first_row = first_row
        self._settled_rows = rows

    def accept_draft(self) -> None:
        """Counts the last token as computed, since the batch held it as a draft."""
        self.computed += 1
        self._settled_rows += 1

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.keys.append(token)
        self.adjustments.add(token)


def _sampling_params(sampling: Sampling) -> tuple[int, float, float, float, int]:
    """Returns the first fields of a SAMPLING_PARAMS record."""
    seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
    temperature = sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0.0
    return seed, temperature, sampling.top_p, sampling.min_p, max(sampling.top_k, 0)


Schedule = list[tuple[Sequence, int]]  # each sequence of a batch with its number of rows, besides its drafts
