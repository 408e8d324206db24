"""The types and values of the columns that come out of a real local Ray."""

import datetime
from decimal import Decimal

import numpy as np
import pytest

import graphs
from graphs import node, tensor
from loopback import require_ray
from ortkit.ray import Predictor, put

pytestmark = pytest.mark.ray

BIG = 2**62 + 1
X = np.arange(24, dtype=np.float32).reshape(6, 4)


@pytest.fixture(scope="module")
def ray():
    ray = require_ray()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True
        yield ray
        ray.shutdown()


@pytest.fixture
def pa(ray):
    import pyarrow

    return pyarrow


@pytest.fixture
def table(pa):
    """In batches of two, each column has no null, then one, then only nulls."""
    samples = [
        (BIG, pa.int64()),
        (2**64 - 1, pa.uint64()),
        (7, pa.int8()),
        (True, pa.bool_()),
        (1.5, pa.float32()),
        (BIG, pa.timestamp("ns", "Asia/Tokyo")),
        (datetime.date(2020, 2, 29), pa.date32()),
        (5, pa.duration("ms")),
        (Decimal("1.50"), pa.decimal128(20, 2)),
        ("text", pa.large_string()),
        ("red", pa.dictionary(pa.int8(), pa.string())),
        (b"a\0", pa.binary()),
        ([BIG, None], pa.list_(pa.int64())),
        ([("k", 1)], pa.map_(pa.string(), pa.int16())),
        ({"n": BIG, "m": None}, pa.struct({"n": pa.int64(), "m": pa.int32()})),
    ]
    columns = {str(kind): pa.array([value] * 3 + [None] * 3, kind) for value, kind in samples}
    columns["nan"] = pa.array([np.nan, None, 1, 2, 3, 4])
    return pa.table(columns | {"x": pa.array(X.tolist(), pa.list_(pa.float32()))})


def blocks(ray, dataset, model, predictor=Predictor, **how):
    """The result of each block of `dataset`, with the type that it was given on its own."""
    compute = ray.data.ActorPoolStrategy(size=1)
    arguments = {"fn_constructor_args": (put(model),), "batch_size": 2, "compute": compute}
    found = ray.get(dataset.map_batches(predictor, **arguments, **how).to_arrow_refs())
    assert len(found) == 3
    return found


def in_pairs(ray, table):
    return ray.data.from_arrow([table.slice(start, 2) for start in (0, 2, 4)])


def assert_kept(found, table):
    for start, block in zip((0, 2, 4), found, strict=True):
        for name in table.column_names:
            expected = table[name].slice(start, 2)
            assert block[name].type == expected.type
            assert repr(block[name].to_pylist()) == repr(expected.to_pylist()), name


@pytest.mark.parametrize(
    "how",
    [{"zero_copy_batch": True}, {"zero_copy_batch": False}, {"batch_format": "pyarrow"}],
    ids=str,
)
def test_kept_columns_are_unchanged(ray, table, how):
    found = blocks(ray, in_pairs(ray, table), graphs.double(), **how)
    assert_kept(found, table.drop_columns("x"))
    rows = [row["y"] for row in ray.data.from_arrow(found).take_all()]
    np.testing.assert_array_equal(rows, 2 * X)


def test_a_subclass_sees_arrays_and_its_edits_count(ray, table):
    struct = table.column_names[-3]

    class Editing(Predictor):
        def __call__(self, batch):
            results = super().__call__(batch)
            assert all(type(column) is np.ndarray for column in results.values())
            results["int8"][:] = 9
            for cell in filter(None, results[struct]):
                cell["m"] = 3
            return {**batch, **results, "renamed": batch["int64"]}

    found = blocks(ray, in_pairs(ray, table), graphs.double(), Editing, zero_copy_batch=False)
    assert_kept(found, table.drop_columns(["int8", struct]))
    assert found[1]["int8"].to_pylist() == [9, 9]
    assert found[1][struct][0]["m"].as_py() == 3
    assert found[1]["renamed"].to_pylist() == [BIG, None]


def test_columns_from_pandas_are_unchanged(ray, pa):
    import pandas

    times = pandas.to_datetime([BIG, None], utc=True).tz_convert("Asia/Tokyo")
    frame = pandas.DataFrame({"n": pandas.array([BIG, None], "Int64"), "at": times, "x": [*X[:2]]})
    for block in blocks(ray, ray.data.from_pandas([frame] * 3), graphs.double()):
        assert block["n"].to_pylist() == [BIG, None]
        assert block["at"].type == pa.timestamp("ns", "Asia/Tokyo")


@pytest.mark.parametrize(("dtype", "kind"), [(np.int64, "int64"), (str, "string")])
def test_lists_give_one_type_of_output_whatever_their_lengths(ray, pa, dtype, kind):
    rows = [[dtype(n)] * n for n in (2, 2, 3, 3, 1, 4)]
    table = pa.table({"x": pa.array(rows, pa.list_(pa.type_for_alias(kind)))})
    found = blocks(ray, in_pairs(ray, table), graphs.unary("Identity", ["n", "length"], dtype))
    assert len({str(block.schema) for block in found}) == 1
    assert [list(row["y"]) for row in ray.data.from_arrow(found).take_all()] == rows


def test_tensors_stay_dense_unless_a_shape_depends_on_values(ray):
    nodes = [
        node("Identity", ["x"], ["copy"]),
        node("ReduceMin", ["x"], ["least"], axes=[0], keepdims=0),
        node("Cast", ["least"], ["chosen"], to=9),
        node("Compress", ["x", "chosen"], ["some"], axis=1),
    ]
    outputs = [tensor("copy", ["n", "width"]), tensor("some", ["n", "count"])]
    model = graphs.model(nodes, [tensor("x", ["n", "width"])], outputs)
    found = blocks(ray, ray.data.from_items([{"x": x} for x in X], override_num_blocks=3), model)
    assert len({str(block.schema) for block in found}) == 1
    dataset = ray.data.from_arrow(found)
    assert dataset.take_batch(6)["copy"].shape == (6, 4)
    assert [len(row["some"]) for row in dataset.take_all()] == [3, 4, 4, 4, 4, 4]


def test_arrow_batches_give_one_type_of_output_though_the_inputs_have_several(ray):
    dataset = ray.data.from_numpy([X[:2], X[:2, :3], X[:2, :1]]).rename_columns({"data": "x"})
    model = graphs.unary("Identity", ["n", "length"])
    found = blocks(ray, dataset.materialize(), model, batch_format="pyarrow")
    assert len({str(block.schema) for block in found}) == 1
