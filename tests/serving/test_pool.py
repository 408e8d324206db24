import array
import asyncio
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import ortkit
from graphs import FOREVER, steps
from pools import held, wait_until


def request(value):
    return {"x": np.full((1, 4), value, np.float32)}


def answer(outputs):
    return outputs["y"][0, 0] / 2


@pytest.fixture(params=[None, ortkit.Batching()], ids=["alone", "batched"])
def pool(engine, provider, request):
    return engine.pool(graphs.double(), provider=provider, pool_size=2, batching=request.param)


def test_each_caller_gets_its_own_answer(pool):
    async def gather():
        return await asyncio.gather(*(pool.run_async(request(i)) for i in range(50)))

    with ThreadPoolExecutor(8) as threads:
        threaded = list(threads.map(pool.run, map(request, range(50))))
    futures = [pool.submit(request(i)) for i in range(50)]
    for results in (threaded, [future.result() for future in futures], asyncio.run(gather())):
        assert [answer(outputs) for outputs in results] == list(range(50))


def test_workers_really_run_at_once(engine):
    pool = engine.pool(graphs.countdown(), pool_size=2)
    endless = pool.submit(steps(FOREVER))
    assert pool.run(steps(3))["y"] == 1
    assert endless.running()
    pool.close(cancel=True)


def test_map_is_lazy_ordered_and_safe_with_a_reused_buffer(pool):
    feeds, taken = request(0), []

    def requests():
        for value in itertools.count():
            feeds["x"][...] = value
            taken.append(value)
            yield feeds

    results = pool.map(requests())
    assert taken == []
    assert [answer(outputs) for outputs in itertools.islice(results, 20)] == list(range(20))
    assert len(taken) <= (52 if pool.options.batching else 24)


def test_a_bad_request_fails_alone(pool):
    bad, good = pool.submit({"x": np.ones(3)}), pool.submit(request(1))
    assert isinstance(bad.exception(), ortkit.InputError)
    assert answer(good.result()) == 1


def test_every_kind_of_host_feed_is_copied(engine, cpu):
    class Lender:
        def __array__(self, dtype=None, copy=None):
            return x

    x, plain = np.float32([1, 1]), array.array("f", [1, 1])
    pool, tensor = engine.pool(graphs.double(["n"])), cpu.from_host(x)
    feeds = [x, tensor, tensor.ort_value, memoryview(x), Lender(), (x[:1].reshape(()),) * 2, plain]
    with held(pool, {"x": x}):
        futures = [pool.submit({"x": feed}) for feed in feeds]
        x[:] = plain[0] = 7
    assert [future.result()["y"].tolist() for future in futures] == [[2, 2]] * len(feeds)


def test_what_cannot_be_a_request_is_refused(pool):
    huge = np.broadcast_to(request(1)["x"], (10**14, 4))
    assert isinstance(pool.submit({"x": huge}).exception(), ortkit.OrtkitError)
    for requests in (5, request(1)):
        with pytest.raises(ortkit.InputError, match="iterable of feeds"):
            pool.map(requests)


def test_a_callback_may_close_its_pool_but_not_wait_for_it(engine):
    def callback(_):
        for wait in (pool.run, lambda feeds: next(pool.map([feeds]))):
            with pytest.raises(ortkit.InputError, match="callback"):
                wait(steps(1))
        pool.close()

    pool = engine.pool(graphs.countdown())
    with held(pool, steps(1)):
        pool.submit(steps(1)).add_done_callback(callback)
        last = pool.submit(steps(1))
    assert last.result()["y"] == 1
    wait_until(lambda: pool.sessions[0].closed)


def test_close_drains(engine):
    with engine.pool(graphs.countdown()) as pool:
        futures = [pool.submit(steps(2000)) for _ in range(10)]
    assert all(future.done() and future.result()["y"] == 1 for future in futures)
    for use in (pool.run, pool.submit, pool.map, pool.sessions[0].run):
        with pytest.raises(ortkit.ClosedError):
            use(steps(1))


def test_close_can_cancel(engine):
    pool = engine.pool(graphs.countdown())
    running, waiting = pool.submit(steps(FOREVER)), pool.submit(steps(FOREVER))
    with ThreadPoolExecutor(1) as threads:
        blocked = threads.submit(pool.run, steps(1))
        wait_until(lambda: running.running() and pool.stats().waiting == 2)
        pool.close(cancel=True)
    assert waiting.cancelled()
    assert all(isinstance(f.exception(), ortkit.ClosedError) for f in (running, blocked))


def test_a_cancelled_task_frees_its_worker(engine):
    async def give_up_then_ask():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.run_async(steps(FOREVER)), 0.05)
        return await pool.run_async(steps(1))

    pool = engine.pool(graphs.countdown())
    assert asyncio.run(give_up_then_ask())["y"] == 1


def test_a_dropped_pool_finishes_its_work_and_ends_its_threads():
    before = set(threading.enumerate())
    future = ortkit.Engine().pool(graphs.countdown(), pool_size=3).submit(steps(2000))
    gc.collect()
    assert future.result()["y"] == 1
    wait_until(lambda: set(threading.enumerate()) <= before)
