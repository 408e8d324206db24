import numpy as np
import pytest

from graphs import double, model, node, tensor
from ortkit.errors import InputError
from ortkit.samples import NotApplicable


def test_rows_are_distinct_and_follow_the_seed(workload, encoder):
    ids = workload(encoder).feeds(77)["ids"]
    assert len(np.unique(ids, axis=0)) == 77
    assert np.array_equal(ids, workload(encoder).feeds(77)["ids"])
    assert not np.array_equal(ids, workload(encoder, seed=1).feeds(77)["ids"])


@pytest.mark.parametrize(("shape", "items"), [([8, 4], 8), ([1, "n"], 1), ([100], 1), ([], 1)])
def test_a_fixed_batch_is_counted_and_cannot_change(workload, shape, items):
    found = workload(double(shape))
    assert (found.items, found.batch_axes) == (items, {})
    with pytest.raises(NotApplicable, match="no free batch dim"):
        found.feeds(4)


def test_a_lone_image_is_one_item(workload, accepting):
    assert workload(accepting(tensor("image", [3, None, None]))).items == 1


def test_shortening_keeps_the_rows_and_lengths_follow(workload, encoder):
    found = workload(encoder)
    feeds = found.feeds(5)
    short, description = found.shorten(feeds)
    assert description == "sequence 64 -> 16"
    assert np.array_equal(short["ids"], feeds["ids"][:, :16])
    assert short["mask"].shape == (5, 16)
    assert short["lengths"].tolist() == [16] * 5
    assert feeds["lengths"].tolist() == [64] * 5


def test_shortening_needs_a_free_dim_that_the_model_lets_go(workload):
    found = workload(double())
    with pytest.raises(NotApplicable, match="no free dim"):
        found.shorten(found.feeds())
    nodes, weights = [node("Add", ["x", "w"], ["y"])], {"w": np.zeros((40, 2), "f")}
    found = workload(model(nodes, [tensor("x", ["b", "time", 2])], [tensor("y", None)], weights))
    with pytest.raises(NotApplicable, match="rejects shortened"):
        found.shorten(found.feeds())


def test_too_many_items_are_refused_with_the_limit(workload, encoder):
    with pytest.raises(InputError, match=r"memory is needed .* the limit is the \d"):
        workload(encoder).feeds(10**12)


def test_small_inputs_that_would_swell_in_the_model_are_refused(workload):
    nodes = [node("Transpose", ["x"], ["t"]), node("MatMul", ["t", "x"], ["y"])]
    proto = model(nodes, [tensor("x", [1, "n"])], [tensor("y", None)])
    with pytest.raises(InputError, match=r"needed for a run on x \[1, 5000000\]"):
        workload(proto, dims=["n=5000000"])
