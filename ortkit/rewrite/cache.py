"""The disk cache of what loads have made: its keys, its size limit, and its fused graphs.

A fused graph is a file that is replaced in one step and checked as it is read, so its writers and
readers need no lock. `compiled` keeps the providers' folders.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TypeAlias

from ortkit import runtime
from ortkit._util.files import CACHE_VARIABLE, cache_folder, make_private, write_atomically
from ortkit._util.text import printable, warn_caller

Entry: TypeAlias = bytes | str
"""A fused model, or why there is none."""

FUSED, COMPILED = "fused", "compiled"
MOST_BYTES = 4 * 2**30
MOST_ENTRIES = 1000

_MODEL, _REASON = b"M", b"R"
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_LOCK_NAME = re.compile(r"[0-9a-f]{64}\.lock")
_ABANDONED_AFTER_S = 3600

_log = logging.getLogger(__name__)
lookups: Counter[str] = Counter()
"""This process's "hit" and "miss" counts."""


def folder(kind: str = FUSED) -> Path:
    return cache_folder(kind)


def key(*facts: object) -> str:
    """The name of the entry for these JSON values, under this version of the runtime."""
    text = json.dumps([runtime.load().__version__, *facts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def note_lookup(what: str, key: str, *, hit: bool) -> None:
    outcome = "hit" if hit else "miss"
    lookups[outcome] += 1
    _log.info("Cache %s for a %s (%.12s)", outcome, what, key)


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
    mark_used(path)
    return payload if kind == _MODEL else payload.decode()


def write(key: str, entry: Entry) -> None:
    """Store an entry, or warn that it cannot be."""
    kind, payload = (_MODEL, entry) if isinstance(entry, bytes) else (_REASON, entry.encode())
    place = folder()
    try:
        create(place)
        make_room(len(payload), sparing=place / key)
        write_atomically(place / key, b"".join([_digest(key, kind, payload), kind, payload]))
    except OSError as error:
        if not _is_in_use(error) and read(key) is None:
            warn_unusable("fused graphs", place, error)


def create(place: Path) -> None:
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    make_private(place)


def warn_unusable(what: str, place: Path, error: OSError) -> None:
    warn_caller(
        f"Cannot cache {what} in {printable(str(place))}: {error.strerror or error}. Each load "
        f"will make them again. Set {CACHE_VARIABLE} to a folder that you can write to."
    )


def mark_used(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)


def lock_of(entry: Path, *, wait: bool = True) -> AbstractContextManager[object]:
    """The lock of an entry that is a folder. The system releases it if its holder is killed."""
    import filelock

    return filelock.FileLock(entry.with_suffix(".lock"), blocking=wait)


def remove(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink()


def make_room(incoming: int, sparing: Path) -> None:
    """Remove the entries used longest ago, and the locks of entries that have gone."""
    entries = []
    for path in (path for kind in (FUSED, COMPILED) for path in folder(kind).glob("*")):
        with suppress(OSError):  # another process may be clearing up too
            used = path.stat().st_mtime
            if _ENTRY_NAME.fullmatch(path.name) and path != sparing:
                entries.append((used, _size(path), path))
            elif _LOCK_NAME.fullmatch(path.name) and time.time() - used > _ABANDONED_AFTER_S:
                _remove_unused_lock(path)
    total = incoming
    for newer, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total += size
        if total > MOST_BYTES or newer >= MOST_ENTRIES:
            with suppress(OSError), lock_of(path, wait=False) if path.is_dir() else nullcontext():
                remove(path)


def _remove_unused_lock(path: Path) -> None:
    if not path.with_suffix("").exists():
        with lock_of(path, wait=False):
            path.unlink()


def _size(entry: Path) -> int:
    files = entry.rglob("*") if entry.is_dir() else [entry]
    return sum(file.stat().st_size for file in files if file.is_file())


def _is_in_use(error: OSError) -> bool:
    """Windows refuses to replace an entry that another writer has made, while it is open.

    Only the renaming names two files. Reading the entry to make sure could be refused as well.
    """
    return isinstance(error, PermissionError) and error.filename2 is not None


def _digest(key: str, kind: bytes, payload: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + kind)
    digest.update(payload)
    return digest.digest()
