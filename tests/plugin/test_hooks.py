import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pluggy
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
import routes
from ortkit.plugin import Buffer, SessionConfig, TensorSpec
from ortkit.runtime import SerialLock
from plugins import PINNED, plugin

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def device_of(*hooks, **info):
    return ortkit.Engine({"test": plugin(*hooks, **info)}).device("test")


def test_the_cpu_does_everything_through_its_hooks(engine, monkeypatch):
    called, call = set(), pluggy.HookCaller.__call__
    monkeypatch.setattr(
        pluggy.HookCaller,
        "__call__",
        lambda hook, **given: called.add(hook.name) or call(hook, **given),
    )
    device = engine.session(graphs.double(), provider="cpu").device
    device.from_host(X).to_numpy()
    device.from_dlpack(X)
    device.from_pointer(X.ctypes.data, X.shape, X.dtype, X)
    device.empty(X.shape, X.dtype)
    assert {name.removeprefix("ortkit_") for name in called} == {
        *("provider_info", "probe", "memory_info", "session_config", "allocate"),
        *("import_host", "import_dlpack", "import_pointer", "export_host"),
    }


def test_a_hook_that_raises_is_named():
    def ortkit_allocate():
        raise KeyError("oops")

    with pytest.raises(ortkit.ProviderError, match=r"ortkit_allocate of provider 'test'.*oops"):
        device_of(ortkit_allocate).empty([1], np.float32)


@pytest.mark.parametrize(
    "result",
    [
        X,
        Buffer.from_array(X[:1]),
        Buffer.from_array(X.view(np.int32)),
        Buffer.from_array(X, PINNED),
    ],
)
def test_a_buffer_that_is_not_what_was_asked_for_is_refused(result):
    def ortkit_allocate():
        return result

    with pytest.raises(ortkit.ProviderError, match=r"ortkit_allocate .* returned"):
        device_of(ortkit_allocate).empty(X.shape, X.dtype)


def test_provider_options_are_checked_against_the_declared_keys():
    engine = ortkit.Engine({"test": plugin(option_keys=["device_type"])})
    with pytest.raises(ortkit.ProviderError, match="Did you mean 'device_type'"):
        engine.session(graphs.double(), provider="test", provider_options={"device_typ": "CPU"})


@pytest.mark.parametrize("route", routes.UNBOUND[::2])
def test_pinned_transfers_reuse_their_staging_buffers(route):
    allocated = []

    def ortkit_memory_info(pinned):
        return PINNED if pinned else None

    def ortkit_session_config(options):
        return SessionConfig.from_options(options, honours=["pinned"])

    def ortkit_allocate(spec, pinned):
        allocated.append(Buffer.allocate(spec, PINNED) if pinned else None)
        return allocated[-1]

    engine = ortkit.Engine(
        {"test": plugin(ortkit_memory_info, ortkit_session_config, ortkit_allocate)}
    )
    session = engine.session(graphs.double(), provider="test", pinned=True)
    run = session.run if route is routes.run else session.scratchpad().run
    first = run({"x": X + 1})["y"]
    assert_array_equal(run({"x": X})["y"], 2 * X)
    assert [buffer.read().tobytes() for buffer in allocated] == [X.tobytes(), (2 * X).tobytes()]
    if route is routes.run:
        assert_array_equal(first, 2 * X + 2)


def test_a_process_wide_rule_covers_every_engine():
    inside, most = [], []

    def ortkit_allocate(spec):
        inside.append(spec)
        time.sleep(0.002)
        most.append(len(inside))
        inside.pop()

    devices = [device_of(ortkit_allocate, concurrency="process") for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda device: device.empty([1], np.float32), devices * 5))
    assert most == [1] * 20


def test_memory_dropped_while_the_lock_is_held_is_freed_after_it():
    class Holder:
        pass

    class Memory:
        def __del__(self):
            freed.append(threading.current_thread())

    lock, freed = SerialLock(), []
    holders = [lock.guard_release(Holder())]
    holders[0].memory = Memory()
    with lock, ThreadPoolExecutor(1) as other:
        other.submit(holders.clear).result()
        lock.sweep()
        assert freed == []
    lock.sweep()
    assert freed == [threading.current_thread()]


def test_spec_equality_ignores_spelling():
    assert TensorSpec([2, "n"], "float32") == TensorSpec((2, "n"), np.float32)
