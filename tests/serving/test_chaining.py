"""Pools whose callbacks use other pools."""

import threading
from concurrent.futures import Future
from queue import SimpleQueue

import numpy as np
import pytest

import graphs
import ortkit
from graphs import steps
from pools import held, wait_until

X = {"x": np.ones((1, 4), np.float32)}


@pytest.mark.parametrize(("pools", "workers"), [(2, 1), (3, 1), (2, 2)])
def test_a_cycle_of_full_pools_goes_on(engine, pools, workers):
    ring = [engine.pool(graphs.double(), queue_size=1, pool_size=workers) for _ in range(pools)]
    hops, answers = 2 * pools + 1, SimpleQueue()

    def send(feeds, hop):
        if hop == hops:
            answers.put(feeds["x"][0, 0])
        else:
            future = ring[hop % pools].submit(feeds)
            future.add_done_callback(lambda done: send({"x": done.result()["y"]}, hop + 1))

    threading.Thread(target=lambda: [send(X, 0) for _ in range(300)], daemon=True).start()
    assert {answers.get(timeout=60) for _ in range(300)} == {2**hops}


def test_a_full_pool_still_holds_back_the_one_before_it(engine):
    first, second = (engine.pool(graphs.countdown(), queue_size=1) for _ in range(2))
    entered, passed = threading.Event(), threading.Event()

    def onward(_):
        entered.set()
        second.submit(steps(1))
        passed.set()

    with held(second, steps(1)):
        second.submit(steps(1))
        with held(first, steps(1)):
            first.submit(steps(1)).add_done_callback(onward)
        assert entered.wait(60)
        assert not passed.wait(0.2)
    assert passed.wait(60)


@pytest.mark.parametrize(
    "wait",
    [lambda pool: pool.run(steps(1)), lambda pool: pool.submit(steps(1)).result()],
    ids=["run", "result"],
)
def test_callbacks_that_wait_for_each_others_answers_get_an_error(engine, wait):
    pools = [engine.pool(graphs.countdown()) for _ in range(2)]
    both_in_callbacks, outcomes = threading.Barrier(2), [Future(), Future()]

    def ask_the_other(index):
        both_in_callbacks.wait()
        try:
            outcomes[index].set_result(wait(pools[1 - index]))
        except ortkit.InputError as error:
            outcomes[index].set_result(error)

    for index, pool in enumerate(pools):
        with held(pool, steps(1)):
            pool.submit(steps(1)).add_done_callback(lambda _, index=index: ask_the_other(index))
    assert any("are waiting for it" in str(each) for each in [f.result(60) for f in outcomes])


def test_callbacks_may_close_each_others_pools(engine):
    pools = [engine.pool(graphs.countdown()) for _ in range(2)]
    both_in_callbacks = threading.Barrier(2)
    for pool, other in zip(pools, pools[::-1], strict=True):
        with held(pool, steps(1)):
            future = pool.submit(steps(1))
            future.add_done_callback(lambda _, o=other: (both_in_callbacks.wait(), o.close()))
    wait_until(lambda: all(pool.sessions[0].closed for pool in pools))


def test_a_cycle_in_which_one_request_has_a_timeout_is_left_to_that(engine):
    pools = [engine.pool(graphs.countdown()) for _ in range(2)]
    both_in_callbacks, outcomes = threading.Barrier(2), [Future(), Future()]

    def ask_the_other(index):
        both_in_callbacks.wait()
        try:
            outcomes[index].set_result(pools[1 - index].run(steps(1), timeout=[0.2, None][index]))
        except ortkit.OrtkitError as error:
            outcomes[index].set_result(error)

    for index, pool in enumerate(pools):
        with held(pool, steps(1)):
            pool.submit(steps(1)).add_done_callback(lambda _, index=index: ask_the_other(index))
    assert [type(outcome.result(60)) for outcome in outcomes] == [ortkit.DeadlineError, dict]


def test_a_pool_may_be_closed_by_one_that_its_timer_waits_for(engine):
    first, second = (engine.pool(graphs.countdown()) for _ in range(2))
    both_in_callbacks, answer = threading.Barrier(2), Future()
    with held(second, steps(1)):
        second.submit(steps(1)).add_done_callback(
            lambda _: (both_in_callbacks.wait(), first.close())
        )
    first.submit(steps(graphs.FOREVER), timeout=0.3).add_done_callback(
        lambda _: (both_in_callbacks.wait(), answer.set_result(second.run(steps(1))))
    )
    assert answer.result(60)
