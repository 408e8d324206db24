"""What a pass needs to know of the device that will run its result."""

from collections.abc import Callable
from typing import NamedTuple

from ortkit.runtime import NativeSession


class Target(NamedTuple):
    runtime_name: str
    identity: object
    """JSON values that differ between any two devices or settings that may compute differently."""
    open: Callable[[bytes], NativeSession]
    """Loads a small model there, for a trial."""
