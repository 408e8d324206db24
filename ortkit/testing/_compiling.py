"""Checks for the faults that only a provider with its own SDK can have."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from ortkit.device import provider_of
from ortkit.errors import LimitError
from ortkit.model.source import locate
from ortkit.session import Session
from ortkit.session.hook_context import HookContext
from ortkit.testing._expect import expect
from ortkit.testing._samples import affine, affine_model, doubling_model, rows

__tracebackhide__ = True

_BEYOND_32_BITS = {"int64": 2**40 + 1, "float64": 1 + 2**-40}


def check_all_bits_count(load: Callable[[bytes], Session]) -> None:
    """Many SDKs quietly compute in 32 bits."""
    for dtype, value in _BEYOND_32_BITS.items():
        x = np.full(rows().shape, value, dtype)
        with suppress(LimitError):  # which is as safe as refusing the node
            expect(
                np.array_equal(load(doubling_model(dtype)).run({"x": x})["y"], x + x),
                f"Lost bits: it does not add {dtype} in 64 bits. Refuse such nodes in "
                "ortkit_supports, or such feeds with a LimitError.",
            )


def check_overlapping_runs(session: Session) -> None:
    """A race would show a shared buffer only by chance, so this calls the SDK's own functions."""
    concurrency = provider_of(session.device).info.concurrency
    if concurrency == "process":
        return
    first = _compiled(session)
    others = {"another session": _compiled(session)}
    if concurrency == "shared":
        others["another thread"] = first
    for where, other in others.items():
        kept = first({"x": rows()})["y"]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(other, {"x": rows(seed=1)}).result()
        expect(
            np.array_equal(kept, affine(rows())),
            f"Shared buffer: a run in {where} overwrites a result, so concurrency={concurrency!r} "
            "promises too much.",
        )


def _compiled(session: Session) -> Callable[[dict[str, Any]], Any]:
    device, options = session.device, session.options.replace(dims={})
    with HookContext(locate(affine_model(count=len(rows()))), device, options, {}) as context:
        arguments = context.arguments(device, options)
        return provider_of(device).compile(device.info.device_id, options, arguments)
