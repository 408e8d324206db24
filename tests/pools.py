"""Ways to put a pool in a known state, so that tests of it need no timing."""

import threading
import time
from contextlib import contextmanager

import numpy as np

from ortkit.analysis.coupling import Proof
from ortkit.session.loaded import LoadedModel
from ortkit.shapes.algebra import for_real_sizes


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextmanager
def held(pool, feeds):
    """Keeps a pool's only worker in a callback of a request for `feeds`, so that others queue."""
    caller, holding, release = threading.current_thread(), threading.Event(), threading.Event()
    too_late = []

    def hold(_):
        if threading.current_thread() is caller:
            too_late.append(True)
        else:
            holding.set()
            release.wait(60)

    while not holding.is_set():
        too_late.clear()
        pool.submit(feeds).add_done_callback(hold)
        assert too_late or holding.wait(60)
    try:
        yield
    finally:
        release.set()


def together(pool, requests, outputs=None):
    """The finished futures of requests that were all waiting at once. The first must be valid."""
    with held(pool, requests[0]):
        wanted = outputs or [None] * len(requests)
        futures = [pool.submit(*request) for request in zip(requests, wanted, strict=True)]
    for future in futures:
        future.exception(60)
    return futures


def assert_as_if_alone(pool, requests, outputs=None):
    wanted = outputs or [None] * len(requests)
    for feeds, names, future in zip(
        requests, wanted, together(pool, requests, outputs), strict=True
    ):
        got, alone = future.result(), pool.sessions[0].run(feeds, names)
        assert list(got) == list(alone)
        for name, expected in alone.items():
            if isinstance(expected, list) or expected.dtype.kind != "f":
                np.testing.assert_equal(got[name], expected)
            else:
                assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(got[name], expected, rtol=1e-5, atol=1e-5)


def record_runs(monkeypatch):
    """The shape of the first feed of every run from now on, in a list that grows."""
    shapes, run = [], LoadedModel.run

    def recording(self, feeds, *arguments):
        shapes.append(np.shape(next(iter(feeds.values()))))
        return run(self, feeds, *arguments)

    monkeypatch.setattr(LoadedModel, "run", recording)
    return shapes


def clear_every_graph(monkeypatch):
    """Replaces the proof with one that finds no fault, so that only the spot checks are left."""

    def prove(analysis, _, padding):
        dims = {dim for axes in padding.values() for dim, _ in axes.values()}
        axes = {name: {0: None} for name in analysis.graph.outputs}
        for name, found in axes.items():
            for axis, size in enumerate(analysis.shapes[name].shape or ()):
                if size is not None and (dim := str(for_real_sizes(size))) in dims:
                    found[axis] = dim
        return Proof(axes=axes)

    monkeypatch.setattr("ortkit.serving.batching.plans.prove", prove)


def largest_batch(pool):
    return max(pool.stats().batch_sizes)
