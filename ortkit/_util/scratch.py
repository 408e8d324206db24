"""Temporary files and folders that do not pile up, even when their process is killed.

Each has a lock file beside it, which the system unlocks when its holder dies. Making a new one
first removes those in the same folder whose locks are free.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_NAMES = f".ortkit-{'[0-9a-f]' * 12}.tmp"
_REMOVAL_ATTEMPTS = 3  # abandoned work may add a file while its folder is being emptied


@contextmanager
def working_folder() -> Iterator[Path]:
    """An empty, private folder within the system's temporary one."""
    import tempfile

    with scratch_path(Path(tempfile.gettempdir())) as folder:
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def scratch_path(folder: Path) -> Iterator[Path]:
    """An unused path in `folder`. Whatever is made there is removed afterwards."""
    folder.stat()  # raises if there is none, where the lock would make it
    _remove_abandoned(folder)
    path = folder / f".ortkit-{os.urandom(6).hex()}.tmp"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # some file systems have no locks
            stack.enter_context(_locked(path))
        stack.callback(_remove, path)
        yield path


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(_NAMES):
        with suppress(OSError, NotImplementedError):  # as while its lock is held
            if sys.platform == "win32" or path.lstat().st_uid == os.geteuid():
                with _locked(path):
                    _remove(path)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    import filelock

    file = path.with_suffix(".lock")
    try:
        with filelock.FileLock(file, mode=0o600, blocking=False, thread_local=False):
            yield
    finally:
        if not os.path.lexists(path):
            with suppress(OSError):
                file.unlink()


def _remove(path: Path) -> None:
    import shutil

    for _ in range(_REMOVAL_ATTEMPTS if path.is_dir() else 0):
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
