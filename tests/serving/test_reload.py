"""A reload loses no request, answers each from one model, and frees the old one."""

import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import encoders
import graphs
import ortkit
from graphs import model, node, tensor
from isolation import run_isolated
from ortkit import Batching
from pools import held, wait_until

ONES = {"x": np.ones((1, 4), np.float32)}


def times(factor, shape=("n", 4), x="x", y="y"):
    nodes, weights = [node("Mul", [x, "k"], [y])], {"k": np.float32(factor)}
    return model(nodes, [tensor(x, shape)], [tensor(y, shape)], weights)


@pytest.mark.parametrize("batching", [None, Batching(max_batch=4, split=True)])
def test_under_load_each_answer_is_wholly_from_one_model(engine, batching):
    pool = engine.pool(times(1), pool_size=2, queue_size=4, batching=batching)
    sessions, finished = [], threading.Event()

    def call(rows):
        x, factors = np.full((rows, 4), rows, np.float32), []
        while not finished.is_set() or factors[-1:] != [5]:
            (factor,) = np.unique(pool.run({"x": x}, timeout=60)["y"] / rows)
            factors.append(factor)
        assert factors == sorted(factors)
        return len(factors)

    with ThreadPoolExecutor(6) as callers:
        counts = callers.map(call, (1, 1, 1, 2, 3, 30))
        try:
            for factor in range(2, 6):
                sessions += pool.sessions
                pool.reload(times(factor), [ONES])
        finally:
            finished.set()
        assert sum(counts) == pool.stats().completed
    wait_until(lambda: all(session.closed for session in sessions))


def test_the_old_model_answers_what_was_queued_and_is_then_freed(engine):
    pool = engine.pool(times(2), batching=Batching(), queue_size=2)
    old = weakref.ref(pool.sessions[0])
    with held(pool, ONES):
        early = pool.submit(ONES)
        pool.reload(times(3))
        late = pool.submit(ONES)
        assert not old().closed
    assert [future.result()["y"][0, 0] for future in (early, late)] == [2, 3]
    wait_until(lambda: old() is None or gc.collect() < 0)


def test_a_request_prepared_during_the_swap_goes_to_the_new_model(engine):
    pool = engine.pool(times(2), batching=Batching())
    pool._workers.model.prepare = lambda _: pool.reload(times(3))
    assert pool.run(ONES)["y"][0, 0] == 3


def test_a_file_is_read_again_and_the_counters_stay(engine, tmp_path, caplog):
    pool = engine.pool(path := graphs.save(times(2), tmp_path / "model.onnx"))
    pool.run(ONES)
    old, before = pool.sessions[0], pool.stats()
    graphs.save(times(3), path)
    with caplog.at_level(logging.INFO, "ortkit"):
        pool.reload(path)
    assert (old.closed, pool.stats()) == (True, before)
    assert pool.run(ONES)["y"][0, 0] == 3
    assert "Reloaded" in caplog.text
    pool.close()
    assert pool.sessions[0].closed
    with pytest.raises(ortkit.ClosedError):
        pool.reload(path)


@pytest.mark.parametrize("kind", ["pool", "session"])
def test_limits_are_still_named_once_the_file_is_replaced(engine, tmp_path, kind):
    path = graphs.save(encoders.encoder(), tmp_path / "model.onnx")
    loaded = getattr(engine, kind)(path)
    graphs.save(times(2), path)
    with pytest.raises(ortkit.LimitError, match="64"):
        loaded.run(encoders.tokens(1, 100))


def giving(body, declared="float[n, width]"):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> g (float[n, 4] x) => ({declared} y) {{ {body} }}'
    )


SAME = "y = Neg(x)"
# The runtime cannot tell how wide these are, so the outputs' declarations stay open.
RESHAPED = "s = Shape(x)  m = Mul(s, s)  d = Div(m, s)  r = Reshape(x, d)"
COUNTED = "b = Cast<to = 9>(x)  i = NonZero(b)  f = Cast<to = 1>(i)"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (giving(SAME), giving("y = Cast<to = 7>(x)", "int64[n, 4]")),
        (giving(SAME), giving("y = Cast<to = 10>(x)", "float16[n, 4]")),
        (giving(SAME), giving("y = Concat<axis = 1>(x, x)")),
        (giving(SAME), giving("y = ReduceMax<axes = [1], keepdims = 0>(x)", "float[n]")),
        (giving(SAME), giving("y = ReduceMax<axes = [0]>(x)", "float[1, 4]")),
        (giving(SAME), giving("y = SequenceConstruct(x)", "seq(float[n, 4])")),
        (giving(f"{RESHAPED} y = Neg(r)"), giving(f"{RESHAPED} y = Concat<axis = 1>(r, r)")),
        (giving(SAME), giving(f"{COUNTED} y = Neg(f)", "float[rows, width]")),
    ],
    ids=["int", "half", "wider", "rank", "rows", "sequence", "undeclared", "not inferred"],
)
def test_an_output_of_another_type_or_shape_is_refused(engine, tmp_path, old, new):
    path = graphs.save(old, tmp_path / "model.onnx")
    pool = engine.pool(path)
    graphs.save(new, path)
    with pytest.raises(ortkit.ModelError, match=r"cannot replace .* its output 'y'"):
        pool.reload(path)
    assert pool.run(ONES)["y"].tolist() == (-ONES["x"]).tolist()


def test_a_map_of_other_classes_is_refused(engine):
    def classifier(labels):
        return onnx.parser.parse_model(
            f"""<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
            g (float[n, 4] x) => (seq(map(int64, float)) y)
            {{ y = ai.onnx.ml.ZipMap<classlabels_int64s = {labels}>(x) }}"""
        )

    pool = engine.pool(classifier([0, 1, 2, 3]))
    pool.reload(classifier([3, 2, 1, 0]))
    with pytest.raises(ortkit.ModelError, match="its output 'y' differs in the classes '3', '7'"):
        pool.reload(classifier([0, 1, 2, 7]))
    assert set(pool.run(ONES)["y"][0]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (giving(SAME), giving(f"{RESHAPED} y = Neg(r)", "float[rows, other]")),
        (giving(f"{RESHAPED} y = Neg(r)"), giving(SAME, "float[n, 4]")),
        (
            giving(f"{COUNTED} y = Neg(f)", "float[2, found]"),
            giving(f"{COUNTED} y = Concat<axis = 1>(f, f)", "float[2, found]"),
        ),
    ],
    ids=["declared less", "declared more", "another count"],
)
def test_outputs_may_differ_in_what_callers_cannot_rely_on(engine, old, new):
    pool = engine.pool(old)
    pool.reload(new, [ONES])
    assert pool.run(ONES)["y"].tolist() == engine.session(new).run(ONES)["y"].tolist()


def always_fails():
    return giving("seven = Constant<value_ints = [7, -1]>()  r = Reshape(x, seven)  y = Add(x, r)")


@pytest.mark.parametrize(
    ("new", "samples", "message"),
    [
        ("absent.onnx", None, "absent.onnx"),
        (b"not a model", None, "<bytes>"),
        (times(3, x="z"), None, "also needs 'z'"),
        (times(3, y="z"), None, "does not give 'y'"),
        (times(3, ("n", 5)), None, r"is float32 \[n, 5\], not float32 \[n, 4\]"),
        (always_fails(), None, "Pass samples"),
        (always_fails(), [ONES], "cannot be reshaped"),
    ],
    ids=range(7),
)
def test_a_failure_leaves_the_old_model_serving(engine, new, samples, message):
    pool = engine.pool(times(2))
    with pytest.raises(ortkit.OrtkitError, match=message):
        pool.reload(new, samples)
    assert pool.run(ONES)["y"][0, 0] == 2


def test_it_does_not_move_to_another_device(monkeypatch):
    import ortkit_cpu

    with ortkit.Engine({"other": ortkit_cpu}) as engine:
        pool, load = engine.pool(times(2), provider=["other", "cpu"]), ortkit.engine.variants.load

        def full(plan, operators):
            if plan.provider.name == "other":
                raise ortkit.ProviderError("It is out of memory.")
            return load(plan, operators)

        monkeypatch.setattr(ortkit.engine.variants, "load", full)
        with pytest.raises(ortkit.ProviderError, match=r"would run on cpu.*out of memory"):
            pool.reload(times(3))
        assert pool.run(ONES)["y"][0, 0] == 2


@pytest.mark.slow
def test_ctrl_c_at_any_point_leaves_the_pool_serving():
    code = """
        import faulthandler, itertools, sys, threading
        import numpy as np, graphs, ortkit

        faulthandler.dump_traceback_later(100, exit=True)
        proto, feeds = graphs.double(), {"x": np.ones((1, 4), np.float32)}
        pool = ortkit.Engine().pool(proto, intra_threads=1)
        pool.reload(proto, [feeds])

        def interrupt(frame, event, _):
            is_the_pools = frame.f_globals["__name__"].startswith("ortkit.serving")
            if is_the_pools and event != "c_call" and next(points) == chosen:
                raise KeyboardInterrupt

        for chosen in itertools.count():
            points = itertools.count()
            try:
                sys.setprofile(interrupt)
                pool.reload(proto, [feeds])
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            other = threading.Thread(target=pool.warmup, args=[[feeds]])
            other.start(), other.join()
            assert pool.run(feeds)["y"].sum() == 8
            if next(points) <= chosen:
                break
        assert chosen > 50
        pool.close()
    """
    run_isolated(code)
