"""What runs wait for, on the mock."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import decoders
import graphs
import mock_cuda
from isolation import run_isolated
from mock_cuda import DEFAULT_STREAM, needs_capture, take_log
from mock_cuda.producers import DLPackProducer, InterfaceProducer
from ortkit.runtime import NativeBinding

VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
pytestmark = pytest.mark.cuda
gpus = mock_cuda.gpus
equal = np.testing.assert_array_equal

each_route = pytest.mark.parametrize(
    "run",
    [
        lambda session, feeds: session.run(feeds)["y"],
        lambda session, feeds: session.run_tensors(feeds)["y"].to_numpy(),
        lambda session, feeds: session.scratchpad().run(feeds)["y"],
    ],
    ids=["run", "run_tensors", "scratchpad"],
)


@pytest.fixture
def open_session(gpus, engine):
    def open_session(model=None, **options):
        return engine.session(model or graphs.double(), provider="cuda", **options)

    return open_session


@each_route
@pytest.mark.parametrize("producer", [DLPackProducer, InterfaceProducer])
def test_a_run_waits_for_a_producer(gpus, open_session, run, producer):
    equal(run(open_session(), {"x": producer(gpus, VALUES)}), 2 * VALUES)


@each_route
def test_a_run_waits_for_a_write_to_a_tensor(gpus, open_session, run):
    session, source = open_session(), DLPackProducer(gpus, VALUES)
    tensor = session.device.from_dlpack(source)
    gpus.queue(source.stream, lambda: source.array.fill(5))
    equal(run(session, {"x": tensor}), 10)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_binding_waits_for_each_rewrite(gpus, open_session, own_stream):
    x, y = DLPackProducer(gpus, VALUES), InterfaceProducer(gpus, VALUES)
    options = {"user_compute_stream": x.stream} if own_stream else {}
    binding = open_session(provider_options=options).bind({"x": x}, out={"y": y})
    for value in (1, 2, 3):
        gpus.queue(x.stream, lambda value=value: x.array.fill(value))
        binding.run()
        equal(y.array, 2 * value)


def test_a_session_with_its_own_stream_waits_for_no_other(gpus, open_session):
    x = DLPackProducer(gpus, VALUES)
    binding = open_session(provider_options={"user_compute_stream": x.stream}).bind({"x": x})
    unrelated = DLPackProducer(gpus, VALUES)
    binding.run()
    assert not unrelated.array.any()


@pytest.mark.parametrize(
    "use",
    [
        lambda session, x: session.run({"x": x})["y"] / 2,
        lambda session, x: session.run_tensors({"x": x})["y"].to_numpy() / 2,
        lambda session, x: session.scratchpad().run({"x": x})["y"] / 2,
        lambda session, x: (session.bind({"x": x}, {"y": (y := 0 * VALUES)}).run(), y / 2)[1],
        lambda session, x: session.device.from_dlpack(x, copy=True).to_numpy(),
        lambda session, x: (x.__dlpack__(stream=0x7000), session.run({"x": VALUES})["y"] / 2)[1],
    ],
)
def test_memory_that_only_ortkit_has_seen_waits_for_no_stream(gpus, open_session, use):
    session, unrelated = open_session(), DLPackProducer(gpus, VALUES)
    for _ in range(3):
        equal(use(session, session.device.from_host(VALUES)), VALUES)
    assert not unrelated.array.any()


@pytest.mark.parametrize("capture_graph", [False, pytest.param("all", marks=needs_capture)])
def test_only_a_replay_does_not_wait_for_the_default_stream(gpus, open_session, capture_graph):
    session, done = open_session(capture_graph=capture_graph), []
    for value in range(4):
        session.run({"x": VALUES + value})
    gpus.queue(DEFAULT_STREAM, lambda: done.append(True))
    equal(session.run({"x": VALUES})["y"], 2 * VALUES)
    assert bool(done) != bool(capture_graph)


@each_route
def test_a_producer_that_is_fed_waits_for_no_other_stream(gpus, open_session, run):
    session, unrelated = open_session(), DLPackProducer(gpus, VALUES)
    equal(run(session, {"x": DLPackProducer(gpus, VALUES)}), 2 * VALUES)
    assert not unrelated.array.any()


@pytest.mark.parametrize(
    "share",
    [
        lambda tensor: tensor.data_ptr,
        lambda tensor: tensor.ort_value,
        lambda tensor: tensor.__dlpack__(stream=-1),
        lambda tensor: tensor.__cuda_array_interface__,
    ],
)
def test_a_tensor_whose_address_was_given_out_is_waited_for(gpus, open_session, share):
    session = open_session()
    tensor = session.device.from_host(VALUES)
    share(tensor)
    memory = gpus.allocations[tensor._buffer.address].data.view(np.float32)
    gpus.queue(gpus.new_stream(), lambda: memory.fill(5))
    equal(session.run({"x": tensor})["y"], 10)


def test_no_finaliser_calls_the_driver_or_frees_a_session(gpus, open_session):
    session = open_session()
    held = [session.device.empty((2**29,), np.uint8), session.run_tensors({"x": VALUES})["y"]]
    held.append(held[-1].__dlpack__())
    device, core = session.device, weakref.ref(session._model.native._holder.core)
    take_log("calls")
    del session, held
    gc.collect()
    assert take_log("calls") == []
    assert core() is not None
    device.synchronize()
    assert core() is None
    assert all(kept.size < 1024 for kept in gpus.allocations.values())  # the feed's, for reuse


def test_closing_a_session_frees_it(gpus, open_session):
    session = open_session()
    core = weakref.ref(session._model.native._holder.core)
    session.close()
    assert core() is None


@needs_capture
def test_a_capture_keeps_other_threads_off_the_device(gpus, open_session):
    """Their calls would be violations."""
    capturing, other = open_session(capture_graph=True), open_session()
    gpus.settings.capture_ms = 50
    done = threading.Event()

    def keep_running():
        while not done.is_set():
            equal(other.run_tensors({"x": other.device.from_host(VALUES)})["y"], 2 * VALUES)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(keep_running)
        try:
            for _ in range(5):
                capturing.bind({"x": VALUES}).run()
        finally:
            done.set()
        running.result()


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("way", ["scratchpad", "run_tensors", "state"])
def test_a_host_input_has_arrived_before_its_run_starts(gpus, open_session, way, pinned):
    """The runtime would only queue its copy, on a stream that another thread's run may take."""
    if way == "state":
        run = open_session(decoders.cell(), pinned=pinned).stateful(decoders.CELL_LINKS).run
    else:
        session = open_session(pinned=pinned)
        run = session.scratchpad().run if way == "scratchpad" else session.run_tensors
    feeds = {"u" if way == "state" else "x": VALUES}
    run(feeds)
    take_log("calls")
    run(feeds)
    calls = take_log("calls")
    before = calls[: calls.index("cudaLaunchKernel")]
    assert "cudaMemcpyAsync" not in before
    assert "cuStreamSynchronize" in before[before.index("cuMemcpyHtoDAsync") :]


def test_pinned_staging_is_allocated_once(gpus, open_session):
    session = open_session(pinned=True)
    equal(session.run({"x": VALUES})["y"], 2 * VALUES)
    assert "cuMemHostAlloc" in take_log("calls")
    equal(session.run({"x": -VALUES})["y"], -2 * VALUES)
    assert "cuMemHostAlloc" not in take_log("calls")


@needs_capture
def test_outputs_leave_the_arena_that_a_captured_graph_writes_to(gpus, open_session):
    y = open_session(capture_graph=True).run_tensors({"x": VALUES})["y"]
    assert y.data_ptr in gpus.allocations
    equal(y.to_numpy(), 2 * VALUES)


def test_memory_lent_by_the_array_interface_survives_close(gpus, engine):
    source = InterfaceProducer(gpus, VALUES)
    tensor = engine.device("cuda").from_dlpack(source, copy=True)
    address = tensor.__cuda_array_interface__["data"][0]
    tensor.close()
    assert engine.device("cuda").empty(VALUES.shape, np.float32).data_ptr != address


@needs_capture
def test_a_serial_session_runs_one_call_at_a_time(gpus, open_session):
    session, order = open_session(capture_graph=True), []
    thread = threading.Thread(target=lambda: (session.run({"x": VALUES}), order.append("second")))
    with session._model.exclusive():
        thread.start()
        thread.join(0.05)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.parametrize(("capture_graph", "sessions"), [(False, 1), (True, 3), ("all", 3)])
@needs_capture
def test_workers_that_replay_have_a_session_each(open_session, engine, capture_graph, sessions):
    with engine.pool(
        graphs.double(), provider="cuda", pool_size=3, capture_graph=capture_graph
    ) as pool:
        assert len(set(pool.sessions)) == sessions
        for value in range(20):
            equal(pool.run({"x": VALUES + value})["y"], 2 * (VALUES + value))


@needs_capture
def test_one_thread_captures_and_replays_for_all_callers(open_session, monkeypatch):
    session, threads, run = open_session(capture_graph="all"), set(), NativeBinding.run
    monkeypatch.setattr(
        NativeBinding, "run", lambda *given: (threads.add(threading.current_thread()), run(*given))
    )
    for value in range(6):
        caller = threading.Thread(target=session.run, args=[{"x": VALUES + value}])
        caller.start()
        caller.join()
    assert len(threads) == 1
    session.close()
    (thread := threads.pop()).join(30)
    assert not thread.is_alive()


@needs_capture
@pytest.mark.parametrize("recurrent", [True, False])
def test_a_replayed_step_neither_allocates_nor_copies_its_state(gpus, open_session, recurrent):
    proto = decoders.cell() if recurrent else decoders.in_float16(decoders.grouped())
    session = open_session(proto, capture_graph=True)
    if recurrent:
        steps = [{"u": VALUES / n} for n in range(1, 17)]
    else:
        steps = list(decoders.text_steps(session, (5, *[1] * 15)))
    state = session.stateful(decoders.CELL_LINKS if recurrent else None, max_length=20)
    take_log("calls")
    for feeds in steps[:9]:
        state.run(feeds)
    assert take_log("calls").count("cudaStreamBeginCapture") == 1 + recurrent
    for feeds in steps[9:]:
        state.run(feeds)
    calls = take_log("calls")
    assert calls.count("cudaGraphLaunch") == len(steps[9:])
    assert {"cuMemAlloc", "cuMemcpyDtoDAsync", "cudaLaunchKernel"}.isdisjoint(calls)


def test_a_cache_is_reordered_and_copied_on_the_device(gpus, open_session):
    state = open_session(decoders.in_float16(decoders.grouped())).stateful()
    state.run({"input_ids": np.int64([[1, 2, 3]])})
    state.reorder([0, 0])
    twin = state.copy()
    twin.run({"input_ids": np.int64([[4], [5]])})
    assert {each.shape for each in twin.tensors.values()} == {(2, 2, 4, 16)}
    assert not any(graph.native.cpu_nodes for graph in state._state.store.mover._graphs.values())


def test_no_replay_uploads_the_pointers_of_another_run(gpus, engine):
    """An uneven Split does before runtime 1.30, which the mock would report as a violation."""
    split = graphs.node("Split", ["x", "sizes"], ["p", "q"], axis=1)
    outputs = [graphs.tensor("p", ["n", 1]), graphs.tensor("q", ["n", 3])]
    proto = graphs.model([split], [graphs.tensor("x", ["n", 4])], outputs, {"sizes": [1, 3]})
    session = engine.session(proto, provider=["cuda"], capture_graph=True)
    take_log("calls")
    first, second = (session.bind({"x": VALUES[:rows]}) for rows in (2, 3))
    for binding in [*[first] * 3, *[second] * 3, first]:
        binding.run()
    assert take_log("violations") == []
    is_replayed = "cudaGraphLaunch" in take_log("calls")
    assert is_replayed != ("1.30" in session.unapplied.get("capture_graph", ""))


@needs_capture
def test_ctrl_c_never_leaves_a_session_of_one_stream_locked(gpus):
    run_isolated("""
        import contextlib, signal
        session = engine.session(graphs.double(), provider="cuda", capture_graph=True)
        feeds = {"x": np.ones((1, 4), np.float32)}
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(1000):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, (100 + attempt % 97) / 1e6)
                while True:
                    session.run(feeds)
        other = threading.Thread(target=session.run, args=(feeds,), daemon=True)
        other.start()
        other.join(30)
        assert not other.is_alive()
    """)
