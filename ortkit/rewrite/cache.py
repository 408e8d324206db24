"""Fused graphs on disk, a file each.

A file is replaced in one step and checked as it is read, so writers and readers need no lock.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from ortkit._util.files import CACHE_VARIABLE, cache_folder, make_private, write_atomically
from ortkit._util.text import printable, warn_caller

Entry: TypeAlias = bytes | str
"""A fused model, or why there is none."""

MOST_BYTES = 4 * 2**30
MOST_ENTRIES = 1000

_MODEL, _REASON = b"M", b"R"
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_DRAFT_NAME = re.compile(r"\.ortkit-\w+\.tmp")
_ABANDONED_AFTER_S = 3600


def folder() -> Path:
    return cache_folder("fused")


def read(key: str) -> Entry | None:
    """None for an entry that is missing or damaged."""
    path = folder() / key
    try:
        make_private(path.parent)
        with path.open("rb", buffering=0) as file:
            digest, kind, payload = file.read(_DIGEST_BYTES), file.read(1), file.readall()
    except OSError:
        return None
    if digest != _digest(key, kind, payload):
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as used
    return payload if kind == _MODEL else payload.decode()


def write(key: str, entry: Entry) -> None:
    """Store an entry, or warn that it cannot be."""
    kind, payload = (_MODEL, entry) if isinstance(entry, bytes) else (_REASON, entry.encode())
    place = folder()
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        make_private(place)
        _make_room(place, len(payload))
        write_atomically(place / key, b"".join([_digest(key, kind, payload), kind, payload]))
    except OSError as error:
        if not _is_in_use(error) and read(key) is None:
            warn_caller(
                f"Cannot cache fused graphs in {printable(str(place))}: {error.strerror}. Each "
                f"load will fuse again. Set {CACHE_VARIABLE} to a folder that you can write to."
            )


def _is_in_use(error: OSError) -> bool:
    """Windows refuses to replace an entry that another writer has made, while it is open.

    Only the renaming names two files. Reading the entry to make sure could be refused as well.
    """
    return isinstance(error, PermissionError) and error.filename2 is not None


def _digest(key: str, kind: bytes, payload: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + kind)
    digest.update(payload)
    return digest.digest()


def _make_room(place: Path, incoming: int) -> None:
    """Remove the entries used longest ago, and the drafts of writers that were killed."""
    entries = []
    for path in place.iterdir():
        with suppress(OSError):  # another process may be clearing up too
            status = path.stat()
            if _ENTRY_NAME.fullmatch(path.name):
                entries.append((status.st_mtime, status.st_size, path))
            elif _DRAFT_NAME.fullmatch(path.name) and (
                time.time() - status.st_mtime > _ABANDONED_AFTER_S
            ):
                path.unlink()
    total = incoming
    for newer, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total += size
        if total > MOST_BYTES or newer >= MOST_ENTRIES:
            with suppress(OSError):
                path.unlink()
