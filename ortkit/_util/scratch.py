"""Folders for working files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def working_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ortkit-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
