"""An odd request, or a merged run that goes wrong, holds back only what is at fault."""

import numpy as np
import pytest

import encoders
import graphs
from graphs import model, node, tensor
from ortkit import Batching, RunError
from ortkit.serving.batching import batcher
from pools import assert_as_if_alone, clear_every_graph, together

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rng = np.random.default_rng(0)


def runs_for(pool, requests):
    """The sizes of the runs that served these requests."""
    before = dict(pool.stats().batch_sizes)
    assert_as_if_alone(pool, requests)
    after = pool.stats().batch_sizes.items()
    return [size for size, runs in after for _ in range(runs - before.get(size, 0)) if size > 1]


def values(lengths, low=1):
    return [{"x": rng.uniform(low, low + 1, (1, n)).astype(np.float32)} for n in lengths]


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("fill", [encoders.LOWEST, -10000])
def test_a_mask_of_zeros_holds_back_only_its_request(engine, fill, fuse):
    batching = Batching(pad={"tokens": 0})
    pool = engine.pool(encoders.encoder(fill=fill), batching=batching, fuse=fuse)
    requests = [encoders.tokens(1, length) for length in [30, 31] * 4]
    assert (runs_for(pool, requests), pool.stats().solo_reason) == ([8], None)
    requests[2]["attention_mask"] *= 0
    assert runs_for(pool, requests) == [7]
    assert "given their masks" in pool.stats().solo_reason


def test_a_size_that_fails_limits_only_large_runs_and_only_for_a_while(engine, monkeypatch):
    run_for = batcher.run_for

    def with_little_memory(requests, session, feeds, names):
        if feeds["x"].size > 4000:
            return RunError("out of memory")
        return run_for(requests, session, feeds, names)

    pool = engine.pool(graphs.double(["n", "length"]), batching=Batching())
    with monkeypatch.context() as patch:
        patch.setattr(batcher, "run_for", with_little_memory)
        assert runs_for(pool, values([1000] * 8)) == []
        assert "out of memory" in pool.stats().solo_reason
        assert runs_for(pool, values([1000] * 8)) == [4, 4]
        assert runs_for(pool, values([10] * 320)) == [8] * 40
    assert (runs_for(pool, values([1000] * 8)), pool.stats().solo_reason) == ([8], None)


def test_padding_that_fails_is_paused_and_equal_lengths_still_merge(engine):
    nodes = [node("Gather", ["table", "x"], ["y"])]
    inputs, outputs = [tensor("x", ["n", "length"], np.int64)], [tensor("y", ["n", "length"])]
    proto = model(nodes, inputs, outputs, {"table": np.float32([5, 6, 7])})
    pool = engine.pool(proto, batching=Batching(pad={"length": 9}))  # which the table lacks
    requests = [{"x": rng.integers(0, 3, (1, length))} for length in [30, 31] * 4]
    assert [runs_for(pool, requests) for _ in range(2)] == [[], [4, 4]]
    assert "only equal lengths merge for now" in pool.stats().solo_reason


def test_merging_recovers_from_mismatches_once_solo_runs_agree_again(engine, monkeypatch):
    clear_every_graph(monkeypatch)
    nodes = [node("ReduceMin", ["x"], ["least"]), node("Min", ["least", "zero"], ["spill"])]
    nodes.append(node("Add", ["x", "spill"], ["y"]))
    inputs, outputs = [tensor("x", ["n", 4])], [tensor("y", ["n", 4])]
    pool = engine.pool(model(nodes, inputs, outputs, {"zero": np.float32(0)}), batching=Batching())
    spoiled = [*values([4] * 7), *values([4], low=-9)]
    assert runs_for(pool, spoiled) == []
    assert "one at a time for now" in pool.stats().solo_reason
    assert runs_for(pool, values([4] * 240)) == []
    together(pool, values([4] * 100))
    verified = pool.stats().verified
    assert (runs_for(pool, values([4] * 8)), pool.stats().solo_reason) == ([8], None)
    assert pool.stats().verified == verified + 8  # though such batches are familiar by now
    assert runs_for(pool, spoiled) == []
    assert runs_for(pool, values([4] * 500)) == []  # the second pause is twice as long
    together(pool, values([4] * 400))
    verified = pool.stats().verified
    assert (runs_for(pool, values([4] * 8)), pool.stats().solo_reason) == ([8], None)
    assert pool.stats().verified <= verified + 1


def test_a_nan_that_padding_makes_is_not_delivered(engine):
    nodes = [
        node("MatMul", ["x", "weights"], ["hidden"]),
        node("Div", ["hidden", "hidden"], ["ratio"]),
        node("Mul", ["ratio", "x"], ["kept"]),
        node("ReduceSum", ["kept", "one"], ["y"]),
    ]
    weights = {"weights": np.float32([[2]]), "one": [1]}
    proto = model(nodes, [tensor("x", ["n", "length", 1])], [tensor("y", ["n", 1, 1])], weights)
    pool = engine.pool(proto, batching=Batching(pad={"length": 0}))
    for _ in range(6):
        assert_as_if_alone(pool, [{"x": each["x"][..., None]} for each in values([30, 31] * 4)])
