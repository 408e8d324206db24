"""What crashes or hangs the bare runtime, each in a process of its own."""

import os
import signal
import sys

import pytest

from isolation import finish, run_isolated, start

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="measures Linux processes")
needs_signals = pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")


def test_temporaries_are_held_while_anything_uses_them():
    run_isolated("""
        import ctypes
        cpu, size = engine.device("cpu"), 1 << 20  # large enough to be unmapped when freed
        ones = lambda: np.ones((size, 4), np.float32)

        def borrowed():
            owner = (ctypes.c_float * (4 * size))()
            np.frombuffer(owner, np.float32)[:] = 1
            return cpu.from_pointer(ctypes.addressof(owner), (size, 4), np.float32, owner)

        session = lambda: engine.session(graphs.double())
        x = graphs.tensor("x", None)
        echo = lambda: engine.session(graphs.model([], [x], [x]))
        binding = session().bind({"x": borrowed()})
        gc.collect()
        binding.run()
        views = [
            cpu.from_host(ones()).view(),
            borrowed().view(),
            np.from_dlpack(cpu.from_dlpack(ones().__dlpack__())),
            *(route(echo(), {"x": ones()})["x"] for route in routes.ALL),
        ]
        doubled = [binding.outputs["y"].view(), session().run_tensors({"x": ones()})["y"].view()]
        value = borrowed().ort_value
        del binding
        engine.close()
        gc.collect()
        assert all((view == 1).all() for view in views) and (value.numpy() == 1).all()
        assert all((view == 2).all() for view in doubled)
    """)


def test_false_capsules_and_pointers_are_refused():
    run_isolated("""
        import datetime
        from producers import handmade
        cpu, x = engine.device("cpu"), np.ones((1, 4), np.float32)
        session = engine.session(graphs.double())
        used = x.__dlpack__()
        cpu.from_dlpack(used)
        for source in (used, datetime.datetime_CAPI, handmade(x, (1, 4), data=None)):
            refused(cpu.from_dlpack, source)
            for route in routes.ALL:
                refused(route, session, {"x": source})
        refused(cpu.from_pointer, 0, (4,), np.float32)
        assert routes.bind(session, {"x": handmade(x, (1, 4))})["y"].sum() == 8  # NULL deleter
    """)


def test_memory_mapped_read_only_is_never_written(tmp_path):
    run_isolated(f"""
        import mmap
        np.ones(4, np.float32).tofile({str(tmp_path / "x")!r})
        with open({str(tmp_path / "x")!r}, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        array = np.frombuffer(mapped, np.float32).reshape(1, 4)
        cpu, session = engine.device("cpu"), engine.session(graphs.unary("Neg"))
        by_pointer = cpu.from_pointer(array.ctypes.data, (1, 4), np.float32, mapped)
        for x in (array, cpu.from_host(array), cpu.from_dlpack(array), by_pointer):
            assert all(route(session, dict(x=x))["y"].sum() == -4 for route in routes.ALL)
            refused(session.bind, dict(x=array.copy()), dict(y=x))
        refused(by_pointer.copy_from, array)
        refused(session.bind, dict(x=array.copy()), dict(y=by_pointer.ort_value))
        refused(cpu.from_pointer(array.ctypes.data, (1, 4), "f4", array[:, ::2]).copy_from, array)
        refused(by_pointer.to_numpy, out=array)
    """)


def test_exports_may_outlive_the_interpreter_or_die_in_an_exception():
    run_isolated("""
        cpu = engine.device("cpu")
        tensor = lambda: cpu.from_dlpack(np.ones(4).__dlpack__())
        try:
            [tensor().__dlpack__(), tensor(), np.from_dlpack(tensor()), 1 / 0]
        except ZeroDivisionError:
            pass
        sys.kept = [tensor().__dlpack__(), tensor(), tensor().ort_value, np.from_dlpack(tensor())]
        sys.kept += [sys.kept, engine.session(graphs.double()).bind({"x": np.ones((1, 4), "f")})]
    """)


def test_closing_under_running_threads():
    run_isolated("""
        x = np.ones((2000, 4), np.float32)
        def hammer(route, session, outcomes):
            try:
                while (route(session, {"x": x})["y"] == 2).all():
                    pass
            except ortkit.ClosedError:
                outcomes.append("closed")
        for round in range(30):
            session, outcomes = engine.session(graphs.double()), []
            jobs = [(route, session, outcomes) for route in routes.ALL]
            threads = [threading.Thread(target=hammer, args=jobs.pop()) for _ in routes.ALL]
            [thread.start() for thread in threads]
            time.sleep(round / 5000)
            session.close()
            del session
            [thread.join() for thread in threads]
            assert outcomes == ["closed"] * 4
    """)


@pytest.mark.parametrize("count", ["100", "graphs.FOREVER"])
def test_exit_while_daemon_threads_run(count):
    run_isolated(f"""
        session = engine.session(graphs.countdown())
        def forever(route):
            while True:
                route(session, graphs.steps({count}))
        for route in routes.ALL:
            threading.Thread(target=forever, args=(route,), daemon=True).start()
        time.sleep(0.2)
    """)


def test_exit_while_a_daemon_thread_loads():
    run_isolated("""
        model = graphs.countdown().SerializeToString()
        engine.session(model)
        def forever():
            while True:
                engine.session(model)
        for _ in range(4):
            threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
    """)


def test_exit_handlers_that_run_later_can_still_use_a_session():
    early = "import atexit; atexit.register(lambda: print(session.run(graphs.steps(1))['y']))\n"
    code = "import graphs, ortkit; session = ortkit.Engine().session(graphs.countdown())"
    assert "[1.]" in run_isolated(code, prelude=early)


def test_pools_drain_at_exit():
    out = run_isolated("""
        pool = engine.pool(graphs.countdown(), pool_size=2)
        for _ in range(6):
            future = pool.submit(graphs.steps(20_000))
            future.add_done_callback(lambda done: os.write(1, b"%d!" % done.result()["y"][0]))
    """)
    assert out.count("1!") == 6


@needs_signals
@pytest.mark.parametrize(
    "wait",
    [
        "pool.run(feeds)",
        "pool.submit(feeds).result()",
        "list(pool.map([feeds] * 5))",
        "pool.submit(feeds); pool.close()",
        "with engine: pool.submit(feeds).result()",
    ],
)
def test_ctrl_c_ends_a_pool_run_that_would_not(wait):
    child = start(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool, feeds = engine.pool(graphs.countdown()), graphs.steps(graphs.FOREVER)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        {wait}
    """)
    _, err = finish(child)
    assert child.returncode == -signal.SIGINT
    assert err.rstrip().endswith("KeyboardInterrupt")


@needs_signals
def test_ctrl_c_never_leaves_a_provider_locked():
    run_isolated("""
        import signal
        from plugins import plugin
        engine = ortkit.Engine({"serial": plugin(concurrency="process")})
        session = engine.session(graphs.double(), provider="serial")
        feeds = {"x": np.ones((1, 4), np.float32)}
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, (100 + attempt % 97) / 1e6)
                while True:
                    session.run(feeds)
            except KeyboardInterrupt:
                pass
        other = threading.Thread(target=session.run, args=(feeds,))
        other.start()
        other.join()
    """)


@needs_fork
def test_a_fork_while_another_thread_is_in_a_binding():
    run_isolated("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        session, endless = engine.session(graphs.countdown()), graphs.steps(graphs.FOREVER)
        pad = session.scratchpad()
        runs = [session.bind(endless).run, lambda: pad.run(endless)]
        for run in runs:
            threading.Thread(target=run, daemon=True).start()
        time.sleep(0.2)
        if not (child := os.fork()):
            assert all("forked" in refused(run) for run in runs)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


@needs_fork
def test_a_forked_child_works_or_raises_and_exits():
    run_isolated("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        feeds = {"x": np.ones((50_000, 4), np.float32)}
        single, threaded = (engine.session(graphs.double(), intra_threads=n) for n in (1, 4))
        binding, pad = threaded.bind(feeds), threaded.scratchpad()
        binding.run()

        if not (child := os.fork()):
            assert all(route(single, feeds)["y"].min() == 2 for route in routes.ALL)
            assert all("forked" in refused(route, threaded, feeds) for route in routes.ALL)
            assert "forked" in refused(binding.run) and "forked" in refused(pad.run, feeds)
            assert engine.session(graphs.double(), intra_threads=2).run(feeds)["y"].min() == 2
            del threaded, binding, pad
            gc.collect()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0

        pool = engine.pool(graphs.double(), intra_threads=2)
        if not (child := os.fork()):
            assert "forked" in refused(pool.run, feeds)
            engine.close()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert pool.run(feeds)["y"].min() == threaded.run(feeds)["y"].min() == 2
    """)


@needs_linux
def test_arena_memory_comes_back():
    run_isolated("""
        import psutil
        from graphs import node, tensor
        resident = lambda: psutil.Process().memory_info().rss >> 20
        nodes = [node("Expand", ["x", "size"], ["big"]), node("ReduceMax", ["big"], ["y"])]
        inputs = [tensor("x", [1]), tensor("size", [1], np.int64)]
        proto = graphs.model(nodes, inputs, [tensor("y", None)])
        feeds = {"x": np.float32([3]), "size": np.int64([64 << 20])}  # 256 MiB in between
        engine.session(proto, mem_arena=False).shrink_memory()
        before = resident()

        session = engine.session(proto)
        if ortkit.runtime.load().__version__ < "1.30":  # these keep an arena's first region
            session.run({**feeds, "size": np.int64([1])})
        kept = [session.run(feeds), session.run_tensors(feeds)]
        assert resident() > before + 200
        session.shrink_memory()
        assert resident() < before + 50

        binding, pad = session.bind(feeds), session.scratchpad()
        binding.run()
        kept += [binding.outputs, pad.run(feeds)]
        assert resident() > before + 200
        session.close()
        assert resident() < before + 50
        assert [np.asarray(result["y"]).item() for result in kept] == [3] * 4

        # A result that is too large to be copied out, from a session that is merely dropped.
        nodes += [node("Expand", ["x", "length"], ["long"])]
        inputs += [tensor("length", [1], np.int64)]
        proto = graphs.model(nodes, inputs, [tensor(name, None) for name in ("y", "long")])
        session, small = engine.session(proto), {**feeds, "size": np.int64([1])}
        session.run({**small, "length": np.int64([1])})
        session.run({**feeds, "length": np.int64([1])})
        kept = session.run({**small, "length": np.int64([200_000])})
        assert resident() > before + 200
        del session
        assert resident() < before + 50 and kept["long"].min() == 3
    """)


@needs_linux
def test_threads_stay_within_the_affinity_mask():
    run_isolated("""
        only = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, only)
        ortkit.runtime.load()
        before = set(os.listdir("/proc/self/task"))
        session = engine.session(graphs.double())
        assert session.options.intra_threads == 1 and set(os.listdir("/proc/self/task")) == before
        session = engine.session(graphs.double(), intra_threads=3)
        started = set(os.listdir("/proc/self/task")) - before
        assert [os.sched_getaffinity(int(thread)) for thread in started] == [only] * 2
    """)


@needs_fork
def test_a_forked_child_may_drop_the_drop_in_session():
    run_isolated("""
        import os, signal, time
        from ortkit.compat import InferenceSession

        model = graphs.double().SerializeToString()
        session = InferenceSession(model, options=ortkit.Options(intra_threads=3))
        time.sleep(0.3)  # until its threads sleep
        if not (pid := os.fork()):
            signal.alarm(20)
            del session
            gc.collect()
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
    """)
