"""The bound on a pool's queue, timeouts, cancelling and statistics."""

import asyncio
import concurrent.futures
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import ortkit
from graphs import FOREVER, steps
from pools import held, wait_until

ONE = steps(1)


@pytest.fixture
def make(engine):
    return lambda **options: engine.pool(graphs.countdown(), **options)


def test_a_full_queue_can_refuse(make):
    pool = make(queue_size=2, overload="error")
    with held(pool, ONE):
        first, second = pool.submit(ONE), pool.submit(ONE)
        for call in (pool.submit, pool.run, lambda feeds: asyncio.run(pool.run_async(feeds))):
            with pytest.raises(ortkit.OverloadedError, match="queue_size"):
                call(ONE)
        assert first.cancel()
        third = pool.submit(ONE)  # in the place that was given up
        assert concurrent.futures.wait([first], 0).done
    assert second.result()["y"] == third.result()["y"] == 1
    assert len(list(pool.map([ONE] * 20))) == 20
    assert (pool.stats().rejected, pool.stats().cancelled) == (3, 1)


def test_a_full_queue_can_make_callers_wait(make):
    pool = make(queue_size=1)
    with ThreadPoolExecutor(1) as threads:
        with held(pool, ONE):
            pool.submit(ONE)
            assert isinstance(pool.submit(ONE, timeout=0.01).exception(0.5), ortkit.DeadlineError)
            submitting = threads.submit(pool.submit, ONE)
            assert not concurrent.futures.wait([submitting], 0.05).done
            assert pool.stats().waiting == 1
        assert submitting.result().result()["y"] == 1


def test_waiting_for_room_does_not_block_an_event_loop(make):
    async def crowd():
        with held(pool, ONE):
            tasks = [asyncio.create_task(pool.run_async(ONE)) for _ in range(10)]
            await asyncio.sleep(0)
            assert pool.stats().waiting == 2
        return await asyncio.gather(*tasks)

    pool = make(queue_size=2)
    assert len(asyncio.run(crowd())) == 10


def test_a_callback_may_submit_to_a_full_queue(make):
    pool, chained = make(queue_size=1), []
    with held(pool, ONE):
        pool.submit(ONE).add_done_callback(
            lambda _: chained.extend([pool.submit(ONE) for _ in range(3)])
        )
    wait_until(lambda: chained)
    assert [future.result()["y"] for future in chained] == [1] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda pool, feeds: pool.run(feeds, timeout=0.02),
        lambda pool, feeds: pool.submit(feeds, timeout=0.02).result(),
        lambda pool, feeds: asyncio.run(pool.run_async(feeds, timeout=0.02)),
        lambda pool, feeds: next(pool.map([feeds], timeout=0.02)),
    ],
)
def test_a_timeout_ends_a_request_that_runs_or_waits(make, call):
    pool = make()
    with pytest.raises(ortkit.DeadlineError, match=r"0\.02 s"):
        call(pool, steps(FOREVER))
    with held(pool, ONE), pytest.raises(TimeoutError):
        call(pool, ONE)
    assert pool.run(ONE, timeout=np.inf)["y"] == 1
    assert pool.stats().timed_out == 2


@pytest.mark.parametrize("timeout", [-1, np.nan, "1", True])
def test_a_bad_timeout_is_refused(make, timeout):
    with pytest.raises(ortkit.InputError, match="timeout must be"):
        make().submit(ONE, timeout=timeout)


def test_timeouts_hold_while_a_pool_drains_and_leave_no_thread(make):
    before = set(threading.enumerate())
    with make() as pool:
        futures = [pool.submit(steps(FOREVER), timeout=0.02) for _ in range(3)]
    assert all(isinstance(future.exception(0), ortkit.DeadlineError) for future in futures)
    assert set(threading.enumerate()) <= before


def test_answered_requests_are_not_kept_for_their_timeouts(make):
    pool, feeds = make(), steps(1)
    alive = weakref.ref(feeds["x"])
    for _ in range(1000):
        pool.run(feeds, timeout=3600)
    del feeds
    wait_until(lambda: alive() is None)
    assert len(pool._workers._deadlines._heap) < 300


def test_closing_with_cancel_frees_every_kind_of_waiter(make):
    pool = make(queue_size=1)
    endless = pool.submit(steps(FOREVER))
    wait_until(endless.running)
    calls = [pool.run, lambda f: asyncio.run(pool.run_async(f)), lambda f: list(pool.map([f]))]
    with ThreadPoolExecutor(4) as threads:
        waiters = [threads.submit(call, ONE) for call in calls]
        wait_until(lambda: len(pool._workers._queue.unfinished()) == 4)
        submitting = threads.submit(pool.submit, ONE)
        wait_until(lambda: len(pool._workers._queue.unfinished()) == 5)
        pool.close(cancel=True)
    assert all(isinstance(waiter.exception(), ortkit.ClosedError) for waiter in waiters)
    assert submitting.result().cancelled()
    assert pool.stats().cancelled == 5


def test_an_abandoned_map_stops_its_requests(make):
    pool = make()
    results = pool.map([ONE, steps(FOREVER), steps(FOREVER)])
    next(results)
    del results
    gc.collect()
    assert pool.run(ONE)["y"] == 1


def test_a_callback_that_exits_does_not_end_its_worker(make):
    pool = make()
    with held(pool, ONE):
        pool.submit(ONE).add_done_callback(lambda _: sys.exit())
    assert pool.run(ONE)["y"] == 1


def test_stats_add_up(make):
    with make() as pool:
        futures = [pool.submit(steps(500)) for _ in range(5)]
        pool.submit({})
    stats = pool.stats()
    assert (stats.completed, stats.failed, stats.waiting, stats.running) == (5, 1, 0, 0)
    assert (stats.batch_sizes, stats.padding_waste, stats.solo_reason) == ({1: 5}, 0, None)
    assert stats.mean_queue_ms == pytest.approx(np.mean([each.queue_ms for each in futures]))
    assert stats.mean_compute_ms == pytest.approx(np.mean([each.compute_ms for each in futures]))
    assert all(future.queue_ms > 0 and future.compute_ms > 0 for future in futures)
