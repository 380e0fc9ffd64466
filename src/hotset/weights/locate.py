"""From a MODEL argument to a GGUF file, downloading and converting if need be."""

from collections.abc import Callable, Collection
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.weights.cache import Record, cache_folder
from hotset.weights.convert import CONVERTER_VERSION, DEFAULT_TYPE, TYPES, convert
from hotset.weights.convert.config import Config
from hotset.weights.families import check_family
from hotset.weights.gguf import ModelFile
from hotset.weights.header import peek_family
from hotset.weights.installed import find_installed
from hotset.weights.listing import choose_gguf, choose_mtp, gguf_models, mtp_files, quants_on_offer
from hotset.weights.names import HubName, parse_model

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def locate(
    model: str | Path,
    *,
    families: Collection[str],
    progress: bool,
    check: Callable[[ModelFile, ModelFile | None], None] | None = None,
) -> Path:
    """A GGUF file ready to open. A family outside `families` is refused before any long work."""
    try:
        source = parse_model(model)
    except HotsetError:
        if (installed := _installed(str(model), None)) is None:
            raise
        source = installed
    if isinstance(source, HubName):
        record = Record(str(source).lower(), str(source).lower(), CONVERTER_VERSION)
        if found := record.lookup():
            return found
        if (installed := _installed(str(model), source)) is None:
            return _from_hub(source, record, families, progress)
        source = installed
    try:
        if source.is_dir():
            files = sorted(path.name for path in source.iterdir() if path.is_file())
            if not gguf_models(files) or any(file.endswith(".safetensors") for file in files):
                return _from_checkpoint(source, files, families, progress)
            source = _only_gguf(source, files)
        if source.is_file():  # another family is better news than another format, which the reader would meet first
            with source.open("rb") as file:
                if family := peek_family(file.read(4096)):
                    check_family(source, family, families)
    except OSError as error:
        raise HotsetError(f"{source}: cannot read the model ({error.strerror}). Check its permissions.") from error
    return source


def locate_mtp(name: str | Path, *, progress: bool) -> Path:
    """The file of an MTP layer, from a path or a hub name."""
    source = parse_model(name)
    if isinstance(source, Path):
        return source
    record = Record(f"mtp {source}".lower(), f"mtp-{source}".lower(), None)
    if found := record.lookup():
        return found
    from hotset.weights.hub import Repo  # slow to import

    repo = Repo(source.repo, (), progress)
    if not (shards := choose_mtp(repo.files, source.quant)):
        raise HotsetError(f"--mtp {source}: the repository has no such MTP layer: {mtp_files(repo.files)}.")
    with record.lock():
        record.save(paths := repo.fetch_files(shards))
    return paths[0]


def _installed(text: str, hub_name: HubName | None) -> Path | None:
    model = find_installed(text, hub_name)
    if model and model.problem:
        raise HotsetError(f"{text}: {model.problem}")
    return model.path if model else None


def _only_gguf(folder: Path, files: list[str]) -> Path:
    first, *others = gguf_models(files)
    if others:
        raise HotsetError(
            f"{folder}: the folder holds {len(others) + 1} GGUF models. Pass one, such as {folder / first}."
        )
    return folder / first


def _from_checkpoint(folder: Path, files: list[str], families: Collection[str], progress: bool) -> Path:
    check_family(folder, Config(folder).family, families)
    sources = [folder / file for file in files if file.endswith((".safetensors", ".json", ".jinja", ".model", ".txt"))]
    contents = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    record = Record(str(folder.resolve()), folder.resolve().name, [CONVERTER_VERSION, contents])
    if found := record.lookup():
        return found
    with record.lock():
        if not (found := record.lookup()):
            found = convert(folder, record.converted_path("", DEFAULT_TYPE), DEFAULT_TYPE, progress)
            record.save([found])
    return found


def _from_hub(name: HubName, record: Record, families: Collection[str], progress: bool) -> Path:
    from hotset.weights.hub import Repo  # slow to import

    repo = Repo(name.repo, families, progress)
    has_gguf, type_name = bool(choose_gguf(repo.files, name.quant)), (name.quant or DEFAULT_TYPE).lower()
    if not has_gguf and not (repo.has_checkpoint and type_name in TYPES):
        offered = quants_on_offer(gguf_models(repo.files)) or (
            [type_name.upper() for type_name in TYPES] if repo.has_checkpoint else []
        )
        if not offered:
            raise HotsetError(f"{name}: the repository has no GGUF or safetensors model. Choose one that has.")
        raise HotsetError(
            f"{name}: the repository has no {name.quant or 'quant that hotset picks by itself'}. "
            f"Name one of these as {name.repo}:QUANT: {', '.join(offered)}."
        )
    with record.lock():
        if found := record.lookup():
            return found
        if has_gguf:
            paths = repo.fetch_gguf(name.quant)
        else:
            folder = repo.fetch_checkpoint(converted=(cache_folder(), TYPES[type_name]))
            paths = [convert(folder, record.converted_path(repo.revision, type_name), type_name, progress)]
        record.save(paths)
    return paths[0]
