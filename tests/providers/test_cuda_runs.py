"""What runs wait for, over a fake driver. The CPU computes, as the fake's memory is the host's."""

import gc
import threading
import weakref

import numpy as np
import pytest

import decoders
import fake_cuda
import graphs
import ortkit
from fake_cuda import DLPackProducer, InterfaceProducer
from isolation import run_isolated
from ortkit.runtime import NativeBinding
from ortkit.session import replayed_runs

VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
fake = fake_cuda.driver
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
def open_session(fake, engine, monkeypatch):
    monkeypatch.setattr("ortkit_cuda._RUNTIME_NAME", "CPUExecutionProvider")
    monkeypatch.setattr(ortkit.plugin.MemoryInfo, "place", ortkit.plugin.HOST_MEMORY.place)
    fake.checks_copies = False  # the runtime's own outputs are unknown to it

    def open_session(model=None, **options):
        session = engine.session(model or graphs.double(), provider="cuda", **options)
        session._model.native.only_on_cpu = False
        return session

    return open_session


@each_route
@pytest.mark.parametrize("producer", [DLPackProducer, InterfaceProducer])
def test_a_run_waits_for_a_producer(fake, open_session, run, producer):
    equal(run(open_session(), {"x": producer(fake, VALUES)}), 2 * VALUES)


@each_route
def test_a_run_waits_for_a_write_to_a_tensor(fake, open_session, run):
    session, source = open_session(), DLPackProducer(fake, VALUES)
    tensor = session.device.from_dlpack(source)
    fake.queue(source.stream, lambda: source.array.fill(5))
    equal(run(session, {"x": tensor}), 10)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_binding_waits_for_each_rewrite(fake, open_session, own_stream):
    x, y = DLPackProducer(fake, VALUES), InterfaceProducer(fake, VALUES)
    options = {"user_compute_stream": x.stream} if own_stream else {}
    binding = open_session(provider_options=options).bind({"x": x}, out={"y": y})
    for value in (1, 2, 3):
        fake.queue(x.stream, lambda value=value: x.array.fill(value))
        binding.run()
        equal(y.array, 2 * value)


def test_a_session_with_its_own_stream_waits_for_no_other(fake, open_session):
    x = DLPackProducer(fake, VALUES)
    binding = open_session(provider_options={"user_compute_stream": x.stream}).bind({"x": x})
    unrelated = DLPackProducer(fake, VALUES)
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
def test_memory_that_only_ortkit_has_seen_waits_for_no_stream(fake, open_session, use):
    session, unrelated = open_session(), DLPackProducer(fake, VALUES)
    for _ in range(3):
        equal(use(session, session.device.from_host(VALUES)), VALUES)
    assert not unrelated.array.any()


@each_route
def test_a_producer_that_is_fed_waits_for_no_other_stream(fake, open_session, run):
    session, unrelated = open_session(), DLPackProducer(fake, VALUES)
    equal(run(session, {"x": DLPackProducer(fake, VALUES)}), 2 * VALUES)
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
def test_a_tensor_whose_address_was_given_out_is_waited_for(fake, open_session, share):
    session = open_session()
    tensor = session.device.from_host(VALUES)
    share(tensor)
    memory = fake.allocations[tensor._buffer.address].data.view(np.float32)
    fake.queue(fake.new_stream(), lambda: memory.fill(5))
    equal(session.run({"x": tensor})["y"], 10)


def test_no_finaliser_calls_the_driver_or_frees_a_session(fake, open_session):
    session = open_session()
    held = [session.device.empty((2**29,), np.uint8), session.run_tensors({"x": VALUES})["y"]]
    held.append(held[-1].__dlpack__())
    device, core = session.device, weakref.ref(session._model.native._holder.core)
    fake.calls.clear()
    del session, held
    gc.collect()
    assert fake.calls == []
    assert core() is not None
    device.synchronize()
    assert core() is None
    assert fake.allocations == {}


def test_closing_a_session_frees_it(fake, open_session):
    session = open_session()
    core = weakref.ref(session._model.native._holder.core)
    session.close()
    assert core() is None


def test_a_capture_keeps_other_threads_off_the_device(fake, open_session, monkeypatch):
    capturing, other = open_session(capture_graph=True), open_session()
    binding, answers = capturing.bind({"x": VALUES}), []
    thread = threading.Thread(target=lambda: answers.append(other.device.from_host(VALUES)))
    run = NativeBinding.run

    def capture(*arguments):
        fake.capturing = threading.get_ident()
        thread.start()
        thread.join(0.1)
        fake.capturing = None
        run(*arguments)

    monkeypatch.setattr(NativeBinding, "run", capture)
    binding.run()
    thread.join()
    equal(answers[0].to_numpy(), VALUES)


def test_pinned_staging_is_allocated_once(fake, open_session):
    session = open_session(pinned=True)
    equal(session.run({"x": VALUES})["y"], 2 * VALUES)
    held = {address: found.kind for address, found in fake.allocations.items()}
    assert set(held.values()) == {"pinned"}
    equal(session.run({"x": -VALUES})["y"], -2 * VALUES)
    assert fake.allocations.keys() == held.keys()


def test_outputs_leave_the_arena_that_a_captured_graph_writes_to(fake, open_session):
    y = open_session(capture_graph=True).run_tensors({"x": VALUES})["y"]
    assert y.data_ptr in fake.allocations
    equal(y.to_numpy(), 2 * VALUES)


def test_memory_lent_by_the_array_interface_survives_close(fake, engine):
    source = InterfaceProducer(fake, VALUES)
    tensor = engine.device("cuda").from_dlpack(source, copy=True)
    address = tensor.__cuda_array_interface__["data"][0]
    tensor.close()
    assert engine.device("cuda").empty(VALUES.shape, np.float32).data_ptr != address


def test_a_serial_session_runs_one_call_at_a_time(fake, open_session):
    session, order = open_session(capture_graph=True), []
    thread = threading.Thread(target=lambda: (session.run({"x": VALUES}), order.append("second")))
    with session._model.exclusive():
        thread.start()
        thread.join(0.05)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.parametrize(("capture_graph", "sessions"), [(False, 1), (True, 3), ("all", 3)])
def test_workers_that_replay_have_a_session_each(open_session, engine, capture_graph, sessions):
    with engine.pool(
        graphs.double(), provider="cuda", pool_size=3, capture_graph=capture_graph
    ) as pool:
        assert len(set(pool.sessions)) == sessions
        for value in range(20):
            equal(pool.run({"x": VALUES + value})["y"], 2 * (VALUES + value))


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


@pytest.mark.parametrize("recurrent", [True, False])
def test_a_capture_does_not_advance_a_state(fake, open_session, engine, monkeypatch, recurrent):
    captured, run = [], NativeBinding.run

    def run_as_cuda_does(binding, control=None):
        graph = control and control.get_run_config_entry("gpu_graph_id")
        for _ in range(3 if graph and graph not in captured else 1):
            run(binding, control)
        captured.extend({graph} - {None, *captured})

    monkeypatch.setattr(NativeBinding, "run", run_as_cuda_does)
    proto = decoders.cell() if recurrent else decoders.grouped()
    session, plain = open_session(proto, capture_graph=True), engine.session(proto, provider="cpu")
    if recurrent:
        steps, empty = [{"u": VALUES / n} for n in range(1, 17)], {"a": np.zeros((3, 8), "f")}
    else:
        steps, empty = list(decoders.text_steps(plain, (5, *[1] * 15))), decoders.empty_cache(plain)
    state = session.stateful(max_length=20)
    expected = decoders.plain_loop(plain, steps, empty, state.links)
    for number, (feeds, wanted) in enumerate(zip(steps, expected, strict=True)):
        fake.calls.clear()
        for name, actual in state.run(feeds).items():
            np.testing.assert_allclose(actual, wanted[name], 1e-4, 1e-5)
        if number > 8:
            assert {"cuMemAlloc", "cuMemcpyDtoDAsync"}.isdisjoint(fake.calls)
    assert len(captured) == 1 + recurrent
    assert replayed_runs(session) >= 8


def test_ctrl_c_never_leaves_a_session_of_one_stream_locked(fake):
    run_isolated("""
        import contextlib, signal, fake_cuda, ortkit_cuda
        fake_cuda.install().reset(devices=1)
        ortkit_cuda._RUNTIME_NAME = "CPUExecutionProvider"
        ortkit.runtime.load().cuda_version = ""
        # The fake is Python called from C, where an interrupt would be lost.
        from ortkit_cuda.driver import PrimaryContext
        PrimaryContext.__enter__ = PrimaryContext.__exit__ = lambda *arguments: None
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
