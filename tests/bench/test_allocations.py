import numpy as np
import pytest

import graphs
from ortkit.bench.scenarios.scratchpad import allocated_bytes

MIB = 1 << 20
FEEDS = {"x": np.ones((MIB // 16, 4), np.float32)}


def about(count):
    return pytest.approx(count, abs=MIB // 16)


def test_the_runtimes_own_allocations_are_seen(engine):
    session = engine.session(graphs.double())
    assert allocated_bytes(lambda: session.run(FEEDS)) == about(MIB)


def test_a_warm_scratchpad_allocates_next_to_nothing(engine):
    pad = engine.session(graphs.double()).scratchpad()
    pad.run(FEEDS)
    assert allocated_bytes(lambda: pad.run(FEEDS)) == about(0)


def test_an_output_that_changes_shape_is_allocated_even_with_a_scratchpad(engine):
    x, y = graphs.tensor("x", ["n"]), graphs.tensor("y", [1, "found"], np.int64)
    pad = engine.session(
        graphs.model([graphs.node("NonZero", ["x"], ["y"])], [x], [y])
    ).scratchpad()
    feeds = iter([{"x": np.float32(np.arange(MIB // 8) >= zeros)} for zeros in range(3)])
    pad.run(next(feeds))
    assert allocated_bytes(lambda: pad.run(next(feeds))) == about(MIB)


def test_a_result_that_numpy_made_counts_once():
    assert allocated_bytes(lambda: {"y": np.ones(MIB, np.uint8)}) == about(MIB)


def test_copying_into_a_reused_buffer_does_not_hide_the_temporary():
    buffer = np.empty(MIB, np.uint8)

    def call():
        buffer[:] = np.ones(MIB, np.uint8)
        return {"y": buffer}

    assert allocated_bytes(call) == about(MIB)
