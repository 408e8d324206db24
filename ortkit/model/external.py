"""The files of a model's external weights, and how a graph loaded as bytes finds them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ortkit.model.skim import external_locations
from ortkit.model.source import ModelSource, file_digests

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class UnreachableError(Exception):
    """The message is a clause that says why. Loading the original gives the full account."""


class ExternalWeights(NamedTuple):
    folder: Path
    locations: Mapping[str, str]
    """Each file as the original names it, and its real place within `folder`."""

    def digests(self) -> dict[str, str]:
        files = {name: self.folder / name for name in self.locations.values()}
        return {name: ModelSource(str(file), file).sha256() for name, file in files.items()}


def external_files(source: ModelSource) -> list[str]:
    """Their names, relative to the model's folder. Raises wire.MalformedError."""
    return external_locations(source.skimmed())


def external_names(source: ModelSource) -> list[str]:
    """As `external_files`, but none for an .ort file or a damaged one, which loading explains."""
    with suppress(ValueError):
        return [] if source.is_ort_format else external_files(source)
    return []


def weight_files(source: ModelSource) -> list[Path]:
    return [source.path.parent / name for name in external_names(source)] if source.path else []


def external_weights(source: ModelSource) -> ExternalWeights:
    """Raises UnreachableError if they are missing, or lie where the runtime would not look.

    By path, the runtime follows links into the folder of the model's own target, and into a Hugging
    Face cache's blobs. For bytes it does not, so they are followed here.
    """
    try:
        names = external_files(source)
    except ValueError as error:
        raise UnreachableError("the model is damaged") from error
    if not names:
        return ExternalWeights(Path(), {})
    home = source.path.parent if source.path else source.folder
    if home is None:
        raise UnreachableError("its weights are in other files, and it was not given by path")
    return reachable(names, home, source.path)


def reachable(names: Iterable[str], home: Path, model: Path | None) -> ExternalWeights:
    """The files of these names in `home`, for `model` if it is a file. Raises UnreachableError."""
    from ortkit.model.hub_cache import cache_holding  # most sessions have no external weights

    files = {name: home / name for name in names}
    if all(file.is_file() for file in files.values()):
        targets = {name: file.resolve() for name, file in files.items()}
        linked = (model.resolve().parent, cache_holding(model, targets.values())) if model else ()
        for folder in (home.resolve(), *linked):
            if folder and all(target.is_relative_to(folder) for target in targets.values()):
                within = {n: t.relative_to(folder).as_posix() for n, t in targets.items()}
                return ExternalWeights(folder, within)
    raise UnreachableError("its weights are not all files in its folder")


def weight_digests(source: ModelSource, entries: Mapping[str, str]) -> list[str]:
    """Those of the files that a load with these config entries reads. It will miss any others."""
    # For bytes, the runtime looks in the working folder.
    folder = entries.get(WEIGHTS_FOLDER) or (source.path.parent if source.path else "")
    return file_digests(Path(folder, name) for name in external_names(source))
