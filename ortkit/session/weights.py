"""Making a session independent of the files that hold its external weights.

The runtime maps those files. So copying new weights over them would change the session's answers,
or end the process with SIGBUS.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ortkit import runtime
from ortkit._util.text import printable
from ortkit.errors import ModelError
from ortkit.model.external import WEIGHTS_FOLDER, UnreachableError, external_names, reachable
from ortkit.model.source import ModelSource, unchanged
from ortkit.runtime import unlocked_after_fork

# A load finds its own mappings by listing the process's before and after. It must not take another
# load's for its own, and copy them while that load unmaps them. So one load at a time maps a file.
_locks: dict[Path, threading.RLock] = {}


@contextmanager
def own_weights(
    source: ModelSource, settings: Any, *, leave_mapped: bool, may_lend: bool = True
) -> Iterator[None]:
    """Enter it around opening `source` with these SessionOptions, before any provider's lock.

    Unless they are used for this one load, `may_lend` must be False. Raises ModelError if a file
    changes meanwhile, since the session could then hold parts of two models.
    """
    if not (names := external_names(source)):
        yield
        return
    from ortkit._util import mappings  # slow to import, and most models never need it

    named = runtime.config_entry(settings, WEIGHTS_FOLDER)
    # Runtimes differ in which of the two they read. For bytes, the last is the working folder.
    folders = [*([Path(named)] if named else []), source.path.parent if source.path else Path()]
    paths = {folder / name for folder in folders for name in names}
    files = sorted({path.resolve() for path in paths if os.path.isfile(path)})  # noqa: PTH113
    with ExitStack() as stack:
        for file in files:
            stack.enter_context(_locks.setdefault(file, unlocked_after_fork(threading.RLock())))
        if mappings.can_list() and not leave_mapped:
            stack.enter_context(_detaching(files, source.label))
        elif may_lend and not leave_mapped:
            _lend(settings, _files_to_lend(names, folders[0], source), stack)
        with unchanged(source.label, [source.path, *paths]):
            yield


@contextmanager
def _detaching(files: Sequence[Path], label: str) -> Iterator[None]:
    """Copy only what stays mapped: most weights have been repacked, or sent to a device."""
    from ortkit._util import mappings

    before = mappings.private_mappings(files)
    yield
    try:
        for mapping in mappings.private_mappings(files) - before:
            mappings.detach(mapping)
    except OSError as error:
        raise ModelError(
            f"Cannot read the weights of {printable(label)} into memory: {error.strerror}. "
            "With map_weights=True, they stay in their files."
        ) from error


def _files_to_lend(names: Sequence[str], folder: Path, source: ModelSource) -> dict[str, Path]:
    try:
        weights = reachable(names, folder, source.path)
    except UnreachableError:
        return {}  # the runtime will refuse them, and say why
    files = {name: weights.folder / place for name, place in weights.locations.items()}
    return files if all(file.stat().st_size for file in files.values()) else {}  # as mmap needs


def _lend(settings: Any, files: Mapping[str, Path], stack: ExitStack) -> None:
    """The runtime copies the weights out of files that it is given in memory."""
    import mmap

    views = []
    for path in files.values():
        with path.open("rb") as file:
            views.append(stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    if files:
        sizes = list(map(len, views))
        settings.add_external_initializers_from_files_in_memory(list(files), views, sizes)
