"""Noticing when PyTorch takes back memory that it has lent.

`resize_`, `share_memory_` and sending a tensor to another process all free its memory, even while
a DLPack export or a numpy array points to it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkit.errors import TensorError
from ortkit.memory.buffer import Buffer


def watch(buffer: Buffer, source: Any) -> None:
    """Set `buffer.check_owner`, if it borrows from a PyTorch tensor or from its `numpy()`."""
    while isinstance(source, np.ndarray):
        source = source.base
    if not hasattr(source, "untyped_storage"):
        return
    storage = source.untyped_storage()

    def layout() -> tuple[int, int, int, bool]:
        return source.data_ptr(), storage.nbytes(), source.numel(), source.is_contiguous()

    def check(what: str) -> None:
        if layout() != borrowed:
            raise TensorError(
                f"{what} borrows the memory of a PyTorch tensor that has since been moved or "
                "resized, as by share_memory_, resize_ or sending it to another process. Bind or "
                "import that tensor again, and give it new values with copy_."
            )

    borrowed = layout()
    if 0 <= buffer.address - storage.data_ptr() < storage.nbytes():  # or else it is a copy
        buffer.check_owner = check
