"""Writing files so that a crash never leaves half of one, and the folders that ortkit keeps."""

import os
import sys
from pathlib import Path

CACHE_VARIABLE = "ORTKIT_CACHE_DIR"


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data` in one step, keeping its permissions and any link to it."""
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/stdout must be written to, not replaced.
        path.write_bytes(data)
        return
    target = path.resolve()
    draft = target.with_name(f".ortkit-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """One of the folders in ortkit's cache. It may not exist yet."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(chosen), name)  # noqa: PTH111 - Path's would raise
    import platformdirs

    return platformdirs.user_cache_path("ortkit", appauthor=False) / name


def make_private(folder: Path) -> None:
    """A cache holds the user's weights, and whoever can write to it chooses what the user runs."""
    if sys.platform == "win32":
        return
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
