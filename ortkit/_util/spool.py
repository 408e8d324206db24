"""A list whose items are kept in a file, so that memory does not grow with it."""

import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Spool(Generic[_T]):
    """For one thread. The file has no name, and only what this object wrote is read from it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: list[int] = []
        self.size = 0
        """In bytes."""

    def append(self, item: _T) -> int:
        """Returns its index."""
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        self.size = self._file.tell()
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> _T:
        self._file.seek(self._offsets[index])
        item: _T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[_T]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self._offsets)

    def close(self) -> None:
        self._file.close()
