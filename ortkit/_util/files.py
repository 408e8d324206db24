"""Writing files so that a crash never leaves half of one, and the folders that ortkit keeps."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from ortkit._util.scratch import scratch_path

CACHE_VARIABLE = "ORTKIT_CACHE_DIR"

_moved_cache: ContextVar[str | None] = ContextVar("moved_cache", default=None)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data` in one step, keeping its permissions and any link to it."""
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/stdout must be written to, not replaced.
        path.write_bytes(data)
        return
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    target = path.resolve()
    with scratch_path(target.parent) as draft:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def version_of(path: Path | None) -> tuple[int, int, int] | None:
    """A value that changes when the file is written to or replaced. None if there is no file."""
    with suppress(OSError, ValueError):
        if path is not None:
            status = path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def is_same_file(one: Path, other: Path) -> bool:
    with suppress(OSError, ValueError):
        return one.samefile(other)
    with suppress(ValueError):  # a model can give its weights a name that no file can have
        return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))
    return False


def why_unwritable(path: Path) -> str | None:
    try:
        return _why_unwritable(path)
    except (OSError, RuntimeError) as error:
        return getattr(error, "strerror", None) or str(error)


def _why_unwritable(path: Path) -> str | None:
    import tempfile

    if path.is_dir():
        return "it is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "it is read-only"
    if path.exists() and not path.is_file():
        return None  # a pipe or a device
    folder = path.resolve().parent
    if not folder.is_dir():
        return "its folder does not exist"
    tempfile.TemporaryFile(dir=folder).close()
    return None


def cache_folder(name: str) -> Path:
    """One of the folders in ortkit's cache. It may not exist yet."""
    if chosen := _moved_cache.get() or os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(chosen), name)  # noqa: PTH111 - Path's would raise
    import platformdirs

    return platformdirs.user_cache_path("ortkit", appauthor=False) / name


@contextmanager
def cache_moved_to(folder: str) -> Iterator[None]:
    """Give this thread another cache for a while."""
    token = _moved_cache.set(folder)
    try:
        yield
    finally:
        _moved_cache.reset(token)


def make_private(folder: Path) -> None:
    """A cache holds the user's weights, and whoever can write to it chooses what the user runs."""
    if sys.platform == "win32":
        return
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
