"""`single` and `batch`: the time of one call, from host arrays and from device buffers."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from ortkit.bench.scenarios.base import COMPUTE, Case, Context, Outcome, or_not_applicable
from ortkit.bench.settings import DEFAULT_BATCH_SIZES
from ortkit.bench.target import BenchTarget, Feeds, on_a_free_worker
from ortkit.report.formats.bench import Skip
from ortkit.samples import NotApplicable
from ortkit.session import Session
from ortkit.timing.rounds import Call

_PATHS = 2


def run_single(context: Context) -> Outcome:
    return _time_both_paths(context, {context.workload.items: context.workload.feeds()}, [])


def run_batch(context: Context) -> Outcome:
    asked_for = context.settings.batch_sizes
    sizes = sorted(set(asked_for or DEFAULT_BATCH_SIZES))
    batches: dict[int, Feeds] = {}
    skipped: list[Skip] = []
    for size in sizes:
        try:
            context.admit(
                size,
                _PATHS * (size + sum(batches)),
                asked_for=bool(asked_for),
                flag="--batch-sizes",
            )
            batches[size] = context.feeds(size)
        except NotApplicable as reason:
            skipped.append(Skip(context.scenario, str(reason), _case_name(size)))
    if not batches:
        raise NotApplicable(skipped[0].reason)
    return _time_both_paths(context, batches, skipped)


def _time_both_paths(
    context: Context, batches: Mapping[int, Feeds], skipped: list[Skip]
) -> Outcome:
    target = context.target
    cases, unbound = [], None
    with ExitStack() as cleanup:
        for items, feeds in batches.items():
            cases.append(Case(_case_name(items), items, partial(target.run, feeds)))
            try:
                cases.append(Case(_case_name(items), items, _bind(target, feeds, cleanup), COMPUTE))
            except NotApplicable as reason:
                unbound = unbound or Skip(context.scenario, str(reason), COMPUTE)
        results = context.measure(cases)
    return Outcome(results, skipped=[*skipped, unbound] if unbound else skipped)


def _bind(target: BenchTarget, feeds: Feeds, cleanup: ExitStack) -> Call:
    """A call that runs on buffers which are already on the device."""
    runs = []
    for session in target.sessions:
        _require_buffers(session, feeds)
        with or_not_applicable("the model cannot run on fixed buffers"):
            tensors = {
                name: cleanup.enter_context(session.device.from_host(array))
                for name, array in feeds.items()
            }
            binding = cleanup.enter_context(session.bind(tensors))
            binding.run()
        runs.append(binding.run)
    return on_a_free_worker(runs, target.callers)


def _require_buffers(session: Session, feeds: Feeds) -> None:
    fed = [(name, spec) for name, spec in session.inputs.items() if name in feeds]
    for name, spec in (*fed, *session.outputs.items()):
        if spec.kind != "tensor":
            raise NotApplicable(f"{name!r} is a {spec.kind}, which no device buffer can hold")
        if spec.dtype == np.dtype(object):
            raise NotApplicable(f"{name!r} is text, which no device buffer can hold")


def _case_name(items: int) -> str:
    return f"batch={items}"
