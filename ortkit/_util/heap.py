"""The C library's heap."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """Return freed memory to the system. glibc keeps it otherwise; other C libraries do not."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
