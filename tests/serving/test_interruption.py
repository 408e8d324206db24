"""Closing from awkward places: a cancelled future's callback, and after Ctrl-C."""

import asyncio
import os
import sys
import threading
from concurrent.futures import Future

import pytest

import graphs
import ortkit
from graphs import FOREVER, steps
from isolation import run_isolated
from pools import held, wait_until

needs_signals = pytest.mark.skipif(os.name == "nt", reason="Ctrl-C cannot be sent to one thread")

CTRL_C_ONCE_CLOSING = """
import atexit, signal, threading, time
import graphs, ortkit
from pools import held, wait_until

def interrupt_once_closing(*pools):
    def interrupt():
        wait_until(lambda: any(pool.closed for pool in pools))
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
"""


@pytest.mark.parametrize("cancel", [False, True])
def test_the_callbacks_of_cancelled_futures_may_close_too(engine, cancel):
    pool = engine.pool(graphs.countdown())
    running, *waiting = (pool.submit(steps(FOREVER)) for _ in range(500))
    wait_until(running.running)
    returned = []
    for future in waiting:
        future.add_done_callback(lambda _: returned.append(pool.close(cancel=cancel)))
    closing = threading.Thread(target=lambda: pool.close(cancel=True))
    closing.start()
    closing.join(10)
    in_time = len(returned)
    pool.close(cancel=True)
    assert in_time == len(waiting)


def test_a_callback_cannot_await_its_own_pool(engine):
    pool, refusal = engine.pool(graphs.countdown()), Future()

    def call_again(_):
        try:
            asyncio.run(pool.run_async(steps(1), timeout=1))
        except ortkit.OrtkitError as error:
            refusal.set_result(error)

    with held(pool, steps(1)):
        pool.submit(steps(1)).add_done_callback(call_again)
    assert "wait for itself" in str(refusal.result(60))


@needs_signals
def test_closing_again_after_ctrl_c_still_waits():
    code = """
        pool = ortkit.Engine().pool(graphs.countdown())
        release, finished = threading.Event(), threading.Event()
        with held(pool, graphs.steps(1)):
            future = pool.submit(graphs.steps(1))
            future.add_done_callback(lambda _: (release.wait(), time.sleep(0.1), finished.set()))
        interrupt_once_closing(pool)
        try:
            pool.close()
        except KeyboardInterrupt:
            release.set()
        pool.close()
        assert finished.is_set()
    """
    run_isolated(code, prelude=CTRL_C_ONCE_CLOSING)


@needs_signals
def test_ctrl_c_during_exit_stops_every_pool():
    code = """
        atexit.register(lambda: print([future.done() for future in futures]))
        pools = [ortkit.Engine().pool(graphs.countdown()) for _ in range(2)]
        futures = [pool.submit(graphs.steps(graphs.FOREVER)) for pool in pools]
        interrupt_once_closing(*pools)
    """
    assert "[True, True]" in run_isolated(code, prelude=CTRL_C_ONCE_CLOSING)


@pytest.mark.parametrize("cancel", [False, True])
def test_a_signal_handler_may_close_in_the_middle_of_a_call(cancel):
    code = f"""
        import faulthandler, itertools, signal, sys
        import graphs, ortkit

        faulthandler.dump_traceback_later(60, exit=True)
        signal.signal(signal.SIGTERM, lambda *_: pool.close(cancel={cancel}))
        engine, proto = ortkit.Engine(), graphs.countdown()

        def signal_at_line(frame, event, _):
            if event == "line" and next(lines) == chosen:
                signal.raise_signal(signal.SIGTERM)
            return signal_at_line

        for chosen in itertools.count(step=3):
            pool, lines = engine.pool(proto, queue_size=1), itertools.count()
            futures = [pool.submit(graphs.steps(300))]
            sys.settrace(signal_at_line)
            try:
                futures.append(pool.submit(graphs.steps(1), timeout=60))
                futures[0].done(), pool.stats(), pool.close()
            except ortkit.ClosedError:
                pass
            sys.settrace(None)
            pool.close()
            assert pool.sessions[0].closed
            for future in futures:
                assert {cancel} or future.result(0)
            if next(lines) <= chosen:
                break
        assert chosen > 100
    """
    run_isolated(code)


@needs_signals
@pytest.mark.parametrize("receiver", ["main_thread", "current_thread"])
def test_a_signal_handler_cancels_the_run_that_it_interrupted(receiver):
    """A signal that another thread receives does not wake the main one, which must handle it."""
    code = f"""
        pool = ortkit.Engine().pool(graphs.countdown())
        signal.signal(signal.SIGTERM, lambda *_: pool.close(cancel=True))

        def terminate():
            wait_until(lambda: pool.stats().running)
            signal.pthread_kill(threading.{receiver}().ident, signal.SIGTERM)

        threading.Thread(target=terminate).start()
        try:
            pool.run(graphs.steps(graphs.FOREVER))
        except ortkit.ClosedError:
            print("cancelled")
    """
    assert "cancelled" in run_isolated(code, prelude=CTRL_C_ONCE_CLOSING)


CALLS = {
    "run": "pool.run(steps(1), timeout=0.02)",
    "submit": "pool.submit(steps(1), timeout=0.02)",
    "map": "list(pool.map([steps(1)] * 2, timeout=0.02))",
    "result": "waiting.result(0.001)",
    "callback": "waiting.add_done_callback(print), waiting.running(), pool.stats()",
    "cancel": "waiting.cancel()",
    "close": "pool.close(cancel=True)",
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_ctrl_c_at_any_point_of_a_call_leaves_no_request_hanging(call):
    """Python handles a signal on entering a function, or after a call."""
    code = f"""
        import contextlib, faulthandler, itertools, sys, threading
        from concurrent.futures import CancelledError
        import graphs, ortkit
        from graphs import FOREVER, steps
        from pools import wait_until

        faulthandler.dump_traceback_later(100, exit=True)
        engine, proto = ortkit.Engine(), graphs.countdown()

        def interrupt(frame, event, _):
            if event != "c_call" and next(points) == chosen:
                raise KeyboardInterrupt

        def wait_for(future):
            with contextlib.suppress(CancelledError):
                future.exception()

        for chosen in itertools.count():
            pool, points = engine.pool(proto, queue_size=1, intra_threads=1), itertools.count()
            running = pool.submit(steps(FOREVER))
            wait_until(running.running)
            waiting = pool.submit(steps(1))
            others = [threading.Thread(target=wait_for, args=[f]) for f in (running, waiting)]
            for thread in others:
                thread.start()
            try:
                sys.setprofile(interrupt)
                {CALLS[call]}
            except (KeyboardInterrupt, TimeoutError):
                pass
            finally:
                sys.setprofile(None)
            pool.close(cancel=True)
            for thread in others:
                thread.join()
            assert running.done() and waiting.done()
            assert (pool.stats().running, pool.stats().waiting) == (0, 0)
            if next(points) <= chosen:
                break
        assert chosen > 5
    """
    run_isolated(code)


def test_a_callback_that_exits_does_not_stop_the_cancelling(engine):
    pool = engine.pool(graphs.countdown(), pool_size=2)
    futures = [pool.submit(steps(FOREVER), timeout=60) for _ in range(2)]
    for future in futures:
        wait_until(future.running)
        future.add_done_callback(lambda _: sys.exit())
    pool.close(cancel=True)
    assert [type(future.exception(0)) for future in futures] == [ortkit.ClosedError] * 2
