"""What every object that holds native resources has in common."""

from abc import ABC, abstractmethod
from typing import NoReturn, Self

from ortkit.errors import ClosedError, InputError


class Closeable(ABC):
    """A context manager that closes on exit, and that cannot be pickled or copied."""

    __slots__ = ("__weakref__",)

    @abstractmethod
    def close(self) -> None:
        """Let go of what this holds. Calling it again does nothing."""

    @property
    @abstractmethod
    def closed(self) -> bool:
        """Whether it is closed, so that using it raises ClosedError."""

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            f"A {type(self).__name__} cannot be pickled or copied. Send numpy arrays, Options "
            "and the model's path instead, and build it again where it is needed."
        )

    def _check_open(self) -> None:
        if self.closed:
            raise self._closed_error()

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"This {type(self).__name__} is closed. Make a new one.")
