"""`scratchpad`: Session.run against Scratchpad.run, in time, in bytes and in what they return."""

import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit._util.text import format_bytes, format_names
from ortkit.accuracy.tolerance import differing
from ortkit.bench.scenarios.base import Case, Context, Outcome
from ortkit.bench.stats import speedup
from ortkit.bench.target import Feeds, on_a_free_worker
from ortkit.report.formats.bench import Finding, Result
from ortkit.samples import NotApplicable
from ortkit.timing.rounds import Call

_ITEMS = 8
_COST_IN_CASES = 4  # the two cases, and as much again for the bytes and the check
_TRIES_FOR_RANDOMNESS = 16


def run_scratchpad(context: Context) -> Outcome:
    items, warnings = _ITEMS, []
    try:
        feeds = _affordable_feeds(context, items)
    except NotApplicable as reason:
        items = context.workload.items
        feeds = _affordable_feeds(context, items)
        warnings.append(
            f"scratchpad ran at batch={items}, not {_ITEMS}: {reason}".rstrip(".") + "."
        )

    sessions, callers = context.target.sessions, context.target.callers
    with ExitStack() as cleanup:
        pads = [cleanup.enter_context(session.scratchpad()) for session in sessions]
        # Both sides skip the pool's queue, so that reuse is all that sets them apart.
        sides = {
            "run": [partial(session.run, feeds) for session in sessions],
            "scratchpad": [partial(pad.run, feeds) for pad in pads],
        }
        cases = [Case(name, items, on_a_free_worker(sides[name], callers)) for name in sides]
        timed = context.measure(cases)
        # Run other rows first, so that a stale buffer cannot hold the right answer.
        pads[0].run(_rows_reversed(feeds, context.workload.batch_axes))
        check = _check_outputs(sides["run"][0], pads[0].run(feeds))
        plain, padded = (
            replace(result, allocated_bytes=allocated_bytes(sides[result.case][0]))
            for result in timed
        )
    return Outcome([plain, padded], [_finding(plain, padded, *check)], warnings=warnings)


def _affordable_feeds(context: Context, items: int) -> Feeds:
    context.admit(items, _COST_IN_CASES * items, asked_for=False, flag="--scenario scratchpad")
    return context.feeds(items)


def _rows_reversed(feeds: Feeds, batch_axes: Mapping[str, int]) -> Feeds:
    return {
        name: np.flip(value, batch_axes[name]).copy() if name in batch_axes else value
        for name, value in feeds.items()
    }


def _check_outputs(
    run: Callable[[], Mapping[str, Any]], actual: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The outputs that are wrong, and those that differ even between plain runs."""
    expected = run()
    suspects = differing(expected, actual)
    random: set[str] = set()
    # An output with few possible values can repeat itself by chance.
    for _ in range(_TRIES_FOR_RANDOMNESS):
        if random.issuperset(suspects):
            break
        random.update(differing(expected, run()))
    return [name for name in suspects if name not in random], sorted(random)


def _finding(plain: Result, padded: Result, wrong: list[str], random: list[str]) -> Finding:
    if wrong:
        outputs, verdict = "mismatch", f"Its outputs DIFFER from run's: {format_names(wrong)}."
    elif random:
        outputs = "random"
        verdict = f"The model is random, so {format_names(random)} cannot be checked."
    else:
        outputs, verdict = "match", "The outputs match."
    speed, values = speedup(plain, padded, "the scratchpad")
    summary = (
        f"{speed}. It allocates "
        f"{format_bytes(padded.allocated_bytes or 0)} per call against "
        f"{format_bytes(plain.allocated_bytes or 0)}. {verdict}"
    )
    return Finding(plain.scenario, summary, values | {"outputs": outputs}, failed=bool(wrong))


def allocated_bytes(call: Call) -> int:
    """The host bytes that a warm call allocates for its results and its Python temporaries.

    tracemalloc cannot see the runtime's allocations, so results are judged by address: while the
    last call's are still held, an array that lies anywhere else must be new memory. So must one
    whose shape has changed: no buffer could be ready for it, so the runtime allocated it first.
    """
    held = call()
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        result = call()
        after, peak = tracemalloc.get_traced_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    earlier = list(_arrays(held))
    new = sum(
        array.nbytes
        for array in _arrays(result)
        if not any(array.shape == old.shape and np.may_share_memory(array, old) for old in earlier)
    )
    # Arrays that numpy itself allocated show in both counts.
    return max(new, after - before) + peak - after


def _arrays(value: object) -> Iterator[NDArray[Any]]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
