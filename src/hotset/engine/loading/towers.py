"""Gives a model the vision tower that --mmproj names, or else the one that came with it."""

import logging
from collections.abc import Callable
from pathlib import Path

from hotset.engine.config import Config
from hotset.host.errors import HotsetError
from hotset.models import Model
from hotset.models.vision import OTHER_TOWER
from hotset.text.tokens.tokenizer import Tokenizer
from hotset.weights.gguf import ModelFile
from hotset.weights.towers import towers_beside

log = logging.getLogger(__name__)

Planner = Callable[[ModelFile], Model]  # plans the model with the tower in this file


def with_tower(file: ModelFile, config: Config, plan: Planner) -> Model | None:
    """Plans a model with its tower, or gives None if it has none. Only a named one's fault is an error."""
    if config.mmproj == "off":
        return None
    if isinstance(config.mmproj, Path):
        try:
            return _planned(file, config.mmproj, plan)
        except HotsetError as error:
            raise HotsetError(f"--mmproj {error}") from error
    try:
        return first_tower(file, plan)
    except HotsetError as error:
        leave_out_tower(error)
        return None


def first_tower(file: ModelFile, plan: Planner) -> Model | None:
    """Plans a model with the best of its own towers that works. Raises if it has some, and none does."""
    problems = []
    for path in [file.path] * file.has_tower + towers_beside(file):
        try:
            return _planned(file, path, plan)
        except HotsetError as error:
            problems.append(error)
    if problems:
        raise problems[0]
    return None


def leave_out_tower(cause: HotsetError) -> None:
    log.warning("Leaving out the vision tower, so the model reads only text. %s", cause)


def _planned(file: ModelFile, tower: Path, plan: Planner) -> Model:
    model = plan(file if tower == file.path else ModelFile.open(tower))
    if model.tower and (tag := model.tower.layout.image_tag) not in Tokenizer(file).tags:
        raise HotsetError(f"{tower}: this vision tower needs the token {tag}, which the model lacks. {OTHER_TOWER}")
    return model
