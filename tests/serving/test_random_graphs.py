"""Random small graphs under mixed traffic: every caller gets what a solo run gives.

Solo checks are switched off here, so that the proof alone has to keep the answers right.
"""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from ortkit import Batching, RunError
from ortkit.serving.batching.spot_checks import Check, SpotChecks
from pools import together

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BATCHINGS = [
    Batching(pad={"length": 0}),
    Batching(pad={"length": 0}, buckets={"length": (4, 8, 16), "batch": (2, 8)}),
    Batching(pad={"length": 0}, buckets={"length": (7, 20)}),
    Batching(pad={"length": 0}, max_batch=1, split=True, buckets={"length": (10,)}),
]
PRELUDE = """h0 = Gather(words, ids)  keep = Cast<to=1>(mask)  m = Unsqueeze(keep, i2)
    gone = Sub(one, keep)  far = Mul(gone, lowest)  keys = Unsqueeze(far, i1)
    queries = Unsqueeze(far, i2)  n = Shape<start=1>(ids)  last = Squeeze(n)
    p = Range(s0, last, s1)  column = Unsqueeze(p, i1)  later = Greater(p, column)"""
SCORES = "$t = Transpose<perm=[0, 2, 1]>(IN) $s = MatMul(IN, $t) "
MIX = " $p = Softmax($m) OUT = MatMul($p, IN)"
ROWS = """$all = Shape<end=1>(IN) $count = Squeeze($all) $b = Range(s0, $count, s1)
    $r = Unsqueeze($b, i1) $f = Flatten<axis=2>(IN) """
CHANNELS = "$t = Transpose<perm=[0, 2, 1]>(IN) "
BACK = " OUT = Transpose<perm=[0, 2, 1]>($c)"
# Each layer maps [batch, length, 4] to the same shape. $ starts a name of the layer's own.
HARMLESS = [
    "OUT = Tanh(IN)",
    "OUT = Relu(IN)",
    "OUT = Cos(IN)",
    "OUT = Mul(IN, m)",
    "OUT = MatMul(IN, dense)",
    "OUT = LayerNormalization(IN, gain, gain)",
    "OUT = CumSum(IN, s1)",
    "$e = Gather(words, p) OUT = Add(IN, $e)",
    "$e = Slice(words, i0, n) OUT = Add(IN, $e)",
    "$s = Shape(IN) $f = Flatten<axis=2>(IN) $g = Gemm($f, dense, gain) OUT = Reshape($g, $s)",
    ROWS + "$k = Mul($r, n) $at = Add($k, p) OUT = Gather($f, $at)",
    "$f = Slice(IN, i0, i1, i1) OUT = Add(IN, $f)",
    "$f = Gather<axis=1>(IN, i2) OUT = Sub(IN, $f)",
    "$k = Mul(IN, m) $s = ReduceSum($k, i1) OUT = Add(IN, $s)",
    "$k = Add(IN, queries) $s = ReduceMax($k, i1) $t = Tanh($s) OUT = Add(IN, $t)",
    SCORES + "$m = Add($s, keys)" + MIX,
    SCORES + "$m = Where(later, lowest, $s)" + MIX,
    "$k = Mul(IN, m) $t = Transpose<perm=[0, 2, 1]>($k) $c = Conv<pads=[1, 1]>($t, kernel)" + BACK,
    CHANNELS + "$c = Conv<pads=[2, 0]>($t, kernel)" + BACK,
]
RISKY = [
    *(f"$s = Reduce{how}(IN, i1) OUT = Add(IN, $s)" for how in ("Sum", "Max", "Min", "Mean", "L2")),
    "$s = ReduceMax(IN, i0) OUT = Add(IN, $s)",
    "$s = Shape(IN) $f = Flatten(IN) $g = Hardmax($f) OUT = Reshape($g, $s)",
    "$s = Shape(IN) $t = Transpose<perm=[1, 0, 2]>(IN) OUT = Reshape($t, $s)",
    "$s = Shape(IN) " + CHANNELS + "OUT = Reshape($t, $s)",
    ROWS + "$at = Add($r, p) OUT = Gather($f, $at)",
    "OUT = Softmax<axis=1>(IN)",
    "OUT = CumSum<reverse=1>(IN, s1)",
    "OUT = Slice(IN, back, start, i1, back)",
    "OUT = Trilu(IN)",
    "$f = Gather<axis=1>(IN, back) OUT = Add(IN, $f)",
    "$f = Slice(IN, i0, i9, i1) $s = ReduceMean($f, i1) OUT = Add(IN, $s)",
    "$f = Slice(IN, i0, back, i1) $s = ReduceSum($f, i1) OUT = Add(IN, $s)",
    "$f = Slice(IN, i1, i99, i1) $s = ReduceSum($f, i1) OUT = Add(IN, $s)",
    "$c = Concat<axis=1>(IN, IN) $f = Gather<axis=1>($c, i9) OUT = Add(IN, $f)",
    "$g = Greater(n, i9) $n = Neg(IN) OUT = Where($g, IN, $n)",
    "$k = Min(n, i9) $e = Gather(words, $k) OUT = Add(IN, $e)",
    "$k = Sub(last, p) $e = Gather(words, $k) OUT = Add(IN, $e)",
    "$g = Pad(IN, shift) OUT = Slice($g, i1, i99, i1)",
    SCORES + "$m = Identity($s)" + MIX,
    SCORES + "$m = Add($s, queries)" + MIX,
    SCORES + "$k = Transpose<perm=[0, 2, 1]>(m) $m = Mul($s, $k)" + MIX,
    SCORES + "$m = Where(later, $s, lowest)" + MIX,
    CHANNELS + "$c = Conv<pads=[1, 1]>($t, kernel)" + BACK,
    CHANNELS + "$c = MaxPool<kernel_shape=[3], pads=[1, 1]>($t)" + BACK,
    CHANNELS + "$c = AveragePool<kernel_shape=[3], pads=[0, 2]>($t)" + BACK,
]


def random_graph(rng):
    kinds = [RISKY if rng.random() < 0.3 else HARMLESS for _ in range(rng.integers(1, 5))]
    body = "\n".join(
        str(rng.choice(kind))
        .replace("IN", f"h{i}")
        .replace("OUT", f"h{i + 1}")
        .replace("$", f"v{i}")
        for i, kind in enumerate(kinds)
    )
    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>'
        "g (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 4] y)"
        f"{{ {PRELUDE} {body} y = Identity(h{len(kinds)}) }}"
    )
    shapes = {"words": (20, 4), "dense": (4, 4), "gain": (4,), "kernel": (4, 4, 3)}
    weights = {
        **{name: rng.uniform(-0.5, 0.5, shape).astype("f4") for name, shape in shapes.items()},
        **{f"i{n}": np.int64([n]) for n in (0, 1, 2, 9, 99)},
        "s0": np.int64(0),
        "s1": np.int64(1),
        "back": np.int64([-1]),
        "start": np.int64([-99]),
        "shift": np.int64([0, 0, 0, 0, 1, 0]),
        "one": np.float32(1),
        "lowest": np.float32(rng.choice([-1e4, -1e9, -3e38])),
    }
    weights["words"][0] *= rng.integers(2)  # the pad token's vector is often zero
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return proto, body


def random_request(rng):
    shape = rng.choice([1, 1, 2]), rng.choice([1, 2, *range(6, 13)])
    kept = rng.choice([1, 1, 1, 0.7, 0])
    return {
        "ids": rng.integers(0, 20, shape, np.int64),
        "mask": (rng.random(shape) < kept).astype(np.int64),
    }


def check(engine, seed):
    """Returns whether the pool padded anything."""
    rng = np.random.default_rng(seed)
    proto, body = random_graph(rng)
    requests = [random_request(rng) for _ in range(40)]
    requests[0] = {name: np.ones((1, 10), np.int64) for name in ("ids", "mask")}
    with engine.pool(proto, batching=BATCHINGS[seed % len(BATCHINGS)], intra_threads=1) as pool:
        for feeds, future in zip(requests, together(pool, requests), strict=True):
            try:
                alone = pool.sessions[0].run(feeds)["y"]
            except RunError:
                assert isinstance(future.exception(), RunError), body
            else:
                limit = 1e-3 * max(1, np.abs(alone).max())
                np.testing.assert_allclose(future.result()["y"], alone, 0, limit, err_msg=body)
        return pool.stats().padding_waste > 0


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_answers_are_those_of_solo_runs(engine, monkeypatch, seeds):
    monkeypatch.setattr(SpotChecks, "choose", lambda *_: Check())
    monkeypatch.setattr("ortkit.serving.batching.chunks.difference", lambda *_: None)
    padded = [check(engine, seed) for seed in seeds]
    assert 0.3 < np.mean(padded) < 0.9
