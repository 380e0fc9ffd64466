"""The input of a request."""

from dataclasses import dataclass
from hashlib import sha256

from hotset.plan.images import Image, Size


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """A run of image tokens, which take the tower's rows for one view of an image in place of their embeddings."""

    start: int
    rows: int  # its tokens are a grid, row by row
    columns: int
    image: Image
    scaled: Size  # what the image is scaled to, before it is cut into views
    view: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def key(self) -> int:
        """Stands for what its tokens show. It is negative, so that it equals no token."""
        digest = sha256(self.image.digest + repr((*self.scaled, self.view)).encode()).digest()
        return ~int.from_bytes(digest[:16], "little")


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids that have been checked. Requests for several replies share one prompt."""

    tokens: tuple[int, ...]
    spans: tuple[ImageSpan, ...] = ()  # in order

    @property
    def keys(self) -> tuple[int, ...]:
        """What the prefix cache knows each position by. Prompts with equal keys up to a position share KV up to it."""
        if not self.spans:
            return self.tokens
        keys = list(self.tokens)
        for span in self.spans:
            keys[span.start : span.stop] = [span.key] * (span.stop - span.start)
        return tuple(keys)

    @property
    def text(self) -> list[int]:
        """Its tokens without the image tokens."""
        return [key for key in self.keys if key >= 0]
