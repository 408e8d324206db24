"""Loading external weights from the Hugging Face cache.

A snapshot there is a folder of links to blobs. A blob is in `<repository>/blobs`, or in
`<cache>/blobs/<2 hex digits>` if it came by Xet, so a model and its weights can be in different
folders. Runtimes before 1.32 refuse such a model, and are given a folder of hard links or copies.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ortkit._util.files import CACHE_VARIABLE, cache_folder, make_private
from ortkit._util.scratch import scratch_path
from ortkit._util.text import printable, warn_caller
from ortkit.errors import OrtkitError
from ortkit.model import wire
from ortkit.model.skim import external_locations, without_weights
from ortkit.runtime.loader import version

_FIRST_TO_FOLLOW_LINKS = (1, 32)
_ORIGIN = ".origin"  # a file in each gathered folder, with the path of the model that it is for


def cache_holding(model: Path, targets: Iterable[Path]) -> Path | None:
    """The cache that `model` is in, if every one of the resolved `targets` is a blob of it."""
    repository = _repository_of(model)
    if repository is None:
        return None
    stores = (repository / "blobs", repository.parent / "blobs")
    are_blobs = all(any(map(target.is_relative_to, stores)) for target in targets)
    return repository.parent if are_blobs else None


def weights_named_by(model: Path) -> list[str]:
    """The files of a model's external weights."""
    # An .ort file has none, and loading explains any other that cannot be read.
    with suppress(wire.MalformedError, OSError), model.open("rb") as file:
        return external_locations(without_weights(file))
    return []


def gathered(path: Path, label: str) -> Path:
    """The model, in one folder with its weights if this runtime needs that."""
    if not (repository := _repository_of(path)):
        return path
    may_be_refused = (repository.parent / "blobs").is_dir() and _runtime_is_old()
    if not may_be_refused or not (blobs := _scattered_blobs(path)):
        return path
    try:
        # This is on the blobs' own file system, and goes when the repository is deleted.
        folder = _gather(path, blobs, repository / ".ortkit", os.link)
    except OSError:
        own = cache_folder("hub")
        try:
            own.mkdir(mode=0o700, parents=True, exist_ok=True)
            make_private(own)
            folder = _gather(path, blobs, own, _link_or_copy)
        except OSError as error:
            warn_caller(
                f"ONNX Runtime before 1.32 needs {printable(label)} in one folder with its "
                f"weights, and none can be made in {printable(str(own))}: {error.strerror}. Set "
                f"{CACHE_VARIABLE} to a folder that you can write to, or upgrade the runtime."
            )
            return path
    return folder / path.name


def _repository_of(model: Path) -> Path | None:
    for folder in model.parent.resolve().parents:
        if folder.name == "snapshots" and "--" in folder.parent.name:
            return folder.parent
    return None


def _runtime_is_old() -> bool:
    with suppress(OrtkitError):  # reading a model needs no runtime
        return version() < _FIRST_TO_FOLLOW_LINKS
    return False


def _scattered_blobs(path: Path) -> dict[str, Path]:
    """The blob of each of the model's files, if they are in several folders of one cache."""
    names = [path.name, *weights_named_by(path)]
    for name in names:
        if Path(name).anchor or os.pardir in Path(name).parts or not (path.parent / name).is_file():
            return {}  # loading explains these
    blobs = {os.path.normpath(name): (path.parent / name).resolve() for name in names}
    is_scattered = len({blob.parent for blob in blobs.values()}) > 1
    return blobs if is_scattered and cache_holding(path, blobs.values()) else {}


def _gather(
    model: Path, blobs: Mapping[str, Path], place: Path, bring: Callable[[Path, Path], object]
) -> Path:
    """A folder in `place` that holds the blobs by their names. It appears whole or not at all."""
    import hashlib
    import shutil

    sizes = {name: blob.stat().st_size for name, blob in blobs.items()}
    # A blob is named by its content. Its time changes if it is downloaded again.
    identity = [(name, blob.name, blob.stat().st_mtime_ns) for name, blob in blobs.items()]
    folder = place / hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
    if _holds(folder, sizes):
        return folder
    origin = model.parent.resolve() / model.name
    place.mkdir(exist_ok=True)
    _remove_unused(folder, origin)
    with scratch_path(place) as draft:
        try:
            for name, blob in blobs.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                bring(blob, draft / name)
            (draft / _ORIGIN).write_bytes(os.fsencode(origin))
            if folder.exists() and not _holds(folder, sizes):
                shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        except OSError:
            if not _holds(folder, sizes):  # or another process has just made it
                raise
    return folder


def _holds(folder: Path, sizes: Mapping[str, int]) -> bool:
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False


def _link_or_copy(blob: Path, target: Path) -> None:
    import shutil

    try:
        os.link(blob, target)
    except OSError:
        shutil.copyfile(blob, target)


def _remove_unused(newest: Path, its_origin: Path) -> None:
    """Remove what `newest` replaces, and the folders of deleted models."""
    import shutil

    for folder in set(newest.parent.glob("[!.]*")) - {newest}:
        with suppress(OSError):  # another process may be clearing up too
            origin = Path(os.fsdecode((folder / _ORIGIN).read_bytes()))
            if origin == its_origin or not origin.exists():
                shutil.rmtree(folder)
