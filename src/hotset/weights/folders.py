"""Finds the model in a folder, as downloading a repository or a part of one leaves it."""

import os
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.weights.listing import choose_gguf, gguf_models
from hotset.weights.pieces import join_advice, whole_names

MAX_DEPTH = 3  # folders, as in snapshots/REVISION/QUANT/model.gguf
MAX_FOLDERS = 1000


def model_in(folder: Path) -> Path:
    """Finds the folder's GGUF model, or the folder of its checkpoint: the nearest to the top, if it is alone."""
    files = files_under(folder)
    checkpoints = sorted({file.rpartition("/")[0] for file in files if _marks_checkpoint(file)})
    ggufs = gguf_models(files)
    if "" in checkpoints and (not ggufs or any(file.endswith(".safetensors") and "/" not in file for file in files)):
        return folder
    found = [file for file in ggufs if "/" not in file] or ggufs or checkpoints
    if len(found) == 1:
        return folder / found[0]
    if found:
        kind, example = ("GGUF models", choose_gguf(files, None)[0]) if ggufs else ("checkpoints", found[0])
        raise HotsetError(f"{folder}: the folder holds {len(found)} {kind}. Pass one, such as {folder / example}.")
    if cut := whole_names(files):
        advice = join_advice(str(folder / cut[0]), (str(folder / file) for file in files))
        raise HotsetError(f"{folder}: the model in this folder is cut into pieces. {advice}")
    if others := [file for file in files if file.lower().endswith(".gguf")]:
        raise HotsetError(
            f"{folder}: the folder holds only what goes with a model, such as {others[0]}. Download the model too."
        )
    raise HotsetError(
        f"{folder}: the folder holds no GGUF file, and no config.json with safetensors. "
        "Pass a folder that does, a GGUF file or a hub name."
    )


def files_under(folder: Path) -> list[str]:
    """Lists the files within the folder, nearest first, without hidden folders. Only the top one need be readable."""
    files: list[str] = []
    waiting = [""]
    for inside in waiting:
        try:
            entries = sorted(os.scandir(folder / inside), key=lambda entry: entry.name)
        except OSError:
            if inside:
                continue
            raise
        for entry in entries:
            if os.path.isfile(entry):  # noqa: PTH113 (never raises)
                files.append(inside + entry.name)
            elif not entry.name.startswith(".") and inside.count("/") < MAX_DEPTH and len(waiting) < MAX_FOLDERS:
                waiting.append(f"{inside}{entry.name}/")
    return files


def _marks_checkpoint(file: str) -> bool:
    return file.endswith(".safetensors") or file.rpartition("/")[2] == "config.json"
