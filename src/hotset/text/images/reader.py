"""Decides what a model that can see gets for each image of a conversation: its pixels, or words that say why not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Protocol

from hotset.host.errors import HotsetError
from hotset.plan.images import Image, Layout
from hotset.text.conversation.content import Media, placeholder
from hotset.text.conversation.messages import Message
from hotset.text.images.cache import ImageCache, Opened
from hotset.text.images.marks import mark
from hotset.text.images.payload import ImageError, is_address

MAX_IMAGES = 256  # in one request
DROPPED_TOGETHER = 64  # of the oldest, past that limit, so that the next requests begin alike and stay cached
MIN_CACHE_BYTES = 256 << 20

_Place = tuple[int, int]  # a message's index, and a part's within it


class Vision(Protocol):
    """How a model takes images."""

    layout: Layout
    image_token: int  # a template writes one for each image

    def tokens(self, width: int, height: int) -> tuple[int, ...]: ...

    def shrink(self, image: Image) -> Image: ...


@dataclass(frozen=True)
class Seen:
    """A conversation in whose text each image is a mark, and other media a placeholder."""

    messages: list[Message]
    images: list[Image]  # each once, in the order in which they first come
    losses: dict[int, str]  # why a part was left out, by its message's index


class ImageReader:
    """Reads the images of conversations for one model. It is thread-safe."""

    def __init__(self, vision: Vision, context: int) -> None:
        self.vision = vision
        # The cache must hold all that one prompt can, or each turn would evict the images that it reads next.
        self._cache = ImageCache(vision.shrink, max(MIN_CACHE_BYTES, context * 3 * vision.layout.cell**2))

    def read(self, messages: Sequence[Message], vet_count: Callable[[int], object]) -> Seen:
        """Decodes a conversation's images, once `vet_count` has accepted their tokens.

        It refuses a bad image only in the user's newest turn. Any other would come again with every later request.
        """
        media = {
            (index, number): part
            for index, message in enumerate(messages)
            for number, part in enumerate(message.parts)
            if isinstance(part, Media)
        }
        causes = {place: cause for place, part in media.items() if (cause := _unseen(part, messages[place[0]].role))}
        newest = _newest_turn(messages)
        wanted = [place for place in media if place not in causes]
        causes |= dict.fromkeys(_surplus(wanted, newest), f"only the latest {MAX_IMAGES} images are kept")

        def fail(place: _Place, error: ImageError) -> None:
            if place[0] == newest:
                number = sum(index == newest for index, _ in wanted[: wanted.index(place) + 1])
                raise error.naming(f"Image {number} of the last message") from None
            causes[place] = error.cause

        opened: dict[_Place, Opened] = {}
        for place in wanted:
            try:
                if place not in causes:
                    opened[place] = self._cache.open(media[place].source)
            except ImageError as error:
                fail(place, error)
        vet_count(sum(len(self.vision.tokens(*one.size)) for one in opened.values()))
        images: dict[_Place, Image] = {}
        for place, one in opened.items():
            try:
                images[place] = self._cache.decoded(one)
            except ImageError as error:
                fail(place, error)

        def rewritten(index: int, message: Message) -> Message:
            parts = [
                part
                if isinstance(part, str)
                else images.get((index, number)) or placeholder(part.kind, causes[index, number])
                for number, part in enumerate(message.parts)
            ]
            return replace(message, content=_joined(parts), parts=()) if parts else message

        losses = {index: cause for (index, _), cause in causes.items()}
        return Seen(list(map(rewritten, range(len(messages)), messages)), list(dict.fromkeys(images.values())), losses)


def _unseen(part: Media, role: str) -> str | None:
    """Says why a part is not even opened, if it is not."""
    if not part.is_image:
        return "you read only text and images"
    if role not in ("user", "tool"):
        return "only the user's messages and tools' results can hold images"
    if part.source is None or (isinstance(part.source, str) and is_address(part.source)):
        return "its data was not sent, and nothing is fetched by address, path or id"
    return None


def _newest_turn(messages: Sequence[Message]) -> int | None:
    """Finds the message that the user has just written, if the conversation ends with one.

    One that follows tools' results does not count, since that is how agents pass on images that their tools made.
    """
    latest = takewhile(lambda index: messages[index].role != "assistant", reversed(range(len(messages))))
    turns = [index for index in latest if messages[index].role != "system"]
    return turns[0] if turns and all(messages[index].role == "user" for index in turns) else None


def _surplus(places: list[_Place], newest: int | None) -> list[_Place]:
    """Gives the oldest images of a request that has too many."""
    older = [place for place in places if place[0] != newest]
    if (count := len(places) - len(older)) > MAX_IMAGES:
        raise HotsetError(f"The last message has {count} images, and the limit is {MAX_IMAGES}. Send fewer.")
    excess = max(0, len(places) - MAX_IMAGES)
    return older[: excess + -excess % DROPPED_TOGETHER]


def _joined(parts: list[str | Image]) -> str:
    """Puts a line break between two texts, and none beside an image, as the models' own processors do."""
    pieces = []
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, Image):
            pieces.append(mark(part))
        else:
            pieces.append(f"\n{part}" if isinstance(before, str) else part)
    return "".join(pieces)
