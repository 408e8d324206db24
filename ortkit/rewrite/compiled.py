"""The cache's folders, into which providers write what they compile.

A provider needs a path that stays the same, so a folder cannot be renamed into place. A load holds
its lock instead, and ends by listing its files with their digests. Only listed files are trusted.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ortkit._util.files import write_atomically
from ortkit._util.scratch import working_folder
from ortkit.errors import ModelError
from ortkit.model.source import ModelSource
from ortkit.rewrite import cache

_log = logging.getLogger(__name__)
_MANIFEST = "manifest.json"


class Folder(NamedTuple):
    path: Path
    is_hit: bool
    """Whether it holds files from an earlier load."""


class _File(NamedTuple):
    size: int
    modified_ns: int
    digest: str


@contextmanager
def using(key: str, is_current: Callable[[], bool]) -> Iterator[Folder]:
    """An entry's folder, for one load at a time. It is emptied if the load fails.

    `is_current` is asked before new files are kept, as the model may have been replaced meanwhile.
    """
    path = cache.folder(cache.COMPILED).absolute() / key
    with ExitStack() as stack:
        try:
            cache.create(path.parent)
            stack.enter_context(cache.lock_of(path))
            before = _verified(path)
        except OSError as error:
            cache.warn_unusable("compiled models", path.parent, error)
            path, before = stack.enter_context(scratch()).path, None
        cache.note_lookup("compiled model", key, hit=bool(before))
        try:
            yield Folder(path, bool(before))
        except Exception:
            shutil.rmtree(path, ignore_errors=True)
            raise
        if before is not None:
            _keep(path, before, is_current)


@contextmanager
def scratch() -> Iterator[Folder]:
    """A folder for one load, outside the cache."""
    with working_folder() as path:
        yield Folder(path, is_hit=False)


def _verified(path: Path) -> dict[str, _File]:
    """The listed files. Others are removed, and so is everything if one of those has changed."""
    try:
        listed = dict(json.loads((path / _MANIFEST).read_bytes()))
        for name in _names(path) - listed.keys():
            (path / name).unlink()
            _remove_empty_parents(path / name, within=path)
        files = _describe(path, {})
        if _digests(files) == listed:
            cache.mark_used(path)
            return files
    except (OSError, ModelError, ValueError, TypeError):
        pass
    if path.exists():
        _log.info("The cache entry %s is damaged or unfinished, and is rebuilt", path)
        cache.remove(path)
    path.mkdir()
    return {}


def _remove_empty_parents(file: Path, within: Path) -> None:
    """Some providers compile to a folder, and take one that exists for finished work."""
    for folder in file.parents:
        if folder == within or any(folder.iterdir()):
            return
        folder.rmdir()


def _keep(path: Path, before: dict[str, _File], is_current: Callable[[], bool]) -> None:
    try:
        files = _describe(path, before)
        if files != before and not is_current():
            shutil.rmtree(path)
        elif files != before or not files:
            write_atomically(path / _MANIFEST, json.dumps(_digests(files)).encode())
            cache.make_room(sum(file.size for file in files.values()), sparing=path)
    except OSError as error:
        cache.warn_unusable("compiled models", path.parent, error)
    except ModelError:  # a file is still being written, so there is nothing whole to list
        with suppress(OSError):
            (path / _MANIFEST).unlink()


def _names(path: Path) -> set[str]:
    files = (file for file in path.rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix() for file in files} - {_MANIFEST}


def _describe(path: Path, known: dict[str, _File]) -> dict[str, _File]:
    """Each file in the folder. Those that are as `known` has them are not read again."""
    files = {}
    for name in _names(path):
        status = (path / name).stat()
        version = status.st_size, status.st_mtime_ns
        if name in known and known[name][:2] == version:
            files[name] = known[name]
        else:
            files[name] = _File(*version, ModelSource(name, path / name).sha256())
    return files


def _digests(files: dict[str, _File]) -> dict[str, str]:
    return {name: file.digest for name, file in files.items()}
