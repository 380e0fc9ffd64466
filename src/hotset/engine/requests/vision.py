"""Puts images into prompts, for a model that has a vision tower."""

from collections.abc import Sequence
from functools import lru_cache

from hotset.engine.config import DEFAULT_IMAGE_TOKENS
from hotset.engine.requests.prompt import ImageSpan, Prompt
from hotset.host.errors import HotsetError
from hotset.plan.images import Image, Layout, Size
from hotset.text.tokens.tokenizer import Tokenizer


class Vision:
    """A tower's layout, with a model's tokens and a budget of tokens for each image. It is thread-safe."""

    def __init__(self, layout: Layout, tokenizer: Tokenizer, budget: int = DEFAULT_IMAGE_TOKENS) -> None:
        self.layout = layout
        self.budget = budget
        self.image_token = tokenizer.tags[layout.image_tag]  # the chat template writes one for each image
        self._tokens = lru_cache(64)(lambda scaled: tuple(tokenizer.encode(layout.text(scaled), special=True)))

    def scaled(self, width: int, height: int) -> Size:
        """Gives the size to which an image is scaled."""
        return self.layout.scaled(Size(width, height), self.budget)

    def tokens(self, width: int, height: int) -> tuple[int, ...]:
        """Gives the tokens that replace the template's one image token."""
        return self._tokens(self.scaled(width, height))

    def shrink(self, image: Image) -> Image:
        """Scales a large image now, to hold less RAM. The model sees the same either way."""
        scaled = self.scaled(*image.size)
        if scaled.width * scaled.height >= image.size.width * image.size.height or self.scaled(*scaled) != scaled:
            return image
        return Image(self.layout.scale(image.pixels, scaled))

    def expand(self, ids: Sequence[int], images: Sequence[Image]) -> Prompt:
        """Makes a prompt of ids that have one image token for each image, in order."""
        places = [index for index, token in enumerate(ids) if token == self.image_token]
        if len(places) != len(images):
            raise HotsetError(
                f"The prompt has {len(images)} images, and {len(places)} of the token {self.layout.image_tag} that "
                "stands for one. Use a chat template that writes it once for each image."
            )
        tokens: list[int] = []
        spans: list[ImageSpan] = []
        done = 0
        for place, image in zip(places, images, strict=True):
            tokens += ids[done:place]
            done = place + 1
            scaled = self.scaled(*image.size)
            stop = len(tokens)
            tokens += self._tokens(scaled)
            for view, size in enumerate(self.layout.view_sizes(scaled)):
                columns, rows = (side // self.layout.cell for side in size)
                spans.append(ImageSpan(tokens.index(self.image_token, stop), rows, columns, image, scaled, view))
                stop = spans[-1].stop
        return Prompt((*tokens, *ids[done:]), tuple(spans))
