"""Refusing sizes that cannot fit in memory, before anything is allocated."""

import psutil

from ortkit._util.machine import memory_limit
from ortkit._util.text import format_bytes
from ortkit.errors import InputError


class TooLarge(InputError):
    """Inputs, or a run on them, would need more memory than there is."""


def require_memory(needed: int, what: str, fix: str = "") -> None:
    free = psutil.virtual_memory().available
    limit = min(free, memory_limit() or free)
    if needed > limit:
        raise TooLarge(
            f"At least {format_bytes(min(needed, 10**300))} of memory is needed for {what}, and "
            f"the limit is the {format_bytes(limit)} that is available. {fix}".rstrip()
        )
