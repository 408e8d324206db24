"""Guesses for graphs that say a plain thing in an exporter's roundabout way."""

import numpy as np
import pytest
from onnx import TensorProto

from graphs import model, node, tensor

I64 = np.int64


def shapes(workload, items=None):
    return [np.shape(value) for value in workload.feeds(items).values()]


def test_sound_is_known_through_a_convolution_written_in_two_dims(workload):
    nodes = [
        node("Unsqueeze", ["x", "one"], ["row"]),
        node("Transpose", ["row"], ["image"], perm=[0, 3, 1, 2]),
        node("Conv", ["image", "w"], ["y"]),
    ]
    weights = {"one": [1], "w": np.ones((2, 1, 1, 16), "f")}
    proto = model(nodes, [tensor("x", [None, None, 1])], [tensor("y", None)], weights)
    assert shapes(workload(proto)) == [(1, 48000, 1)]


@pytest.mark.parametrize(
    ("declared", "target", "expected"),
    [([None], "constant", (48000,)), ([None, None], "computed", (1, 48000))],
)
def test_sound_is_known_through_a_reshape(workload, declared, target, expected):
    nodes = [
        node("Shape", ["x"], ["batch"], end=1),
        node("Concat", ["batch", "rest"], ["computed"], axis=0),
        node("Reshape", ["x", target], ["sound"]),
        node("Conv", ["sound", "w"], ["y"]),
    ]
    weights = {"constant": [1, 1, -1], "rest": [1, -1], "w": np.ones((2, 1, 16), "f")}
    proto = model(nodes, [tensor("x", declared)], [tensor("y", None)], weights)
    assert shapes(workload(proto)) == [expected]


def test_a_spectrogram_has_frames(workload):
    inputs, weights = [tensor("x", ["n", 4, 8, "time"])], {"w": np.ones((2, 4, 3, 3), "f")}
    proto = model([node("Conv", ["x", "w"], ["y"])], inputs, [tensor("y", None)], weights)
    assert shapes(workload(proto)) == [(1, 4, 8, 256)]


def test_an_item_has_few_parts(workload, accepting):
    ids = tensor("input_ids", ["batch", "num_choices", "sequence"], I64)
    pixels = tensor("pixel_values", ["num_images", 3, 8, 8])
    assert shapes(workload(accepting(ids, pixels)), 3) == [(3, 4, 64), (3, 3, 8, 8)]


def test_a_cache_of_five_dims_starts_empty(workload, accepting):
    found = workload(accepting(tensor("conv_cache", [2, 1, 4, 4, 5])))
    assert not found.feeds()["conv_cache"].any()


def test_clipped_ids_fill_their_table(workload):
    nodes = [node("Clip", ["x", "low"], ["ids"]), node("Gather", ["table", "ids"], ["y"])]
    weights = {"low": I64(0), "table": np.ones((500, 2), "f")}
    proto = model(nodes, [tensor("x", ["n", "t"], I64)], [tensor("y", None)], weights)
    assert 400 < workload(proto).feeds(8)["x"].max() < 500


def test_a_length_that_multiplies_a_dim_is_a_fraction(workload):
    nodes = [
        node("Shape", ["wav"], ["samples"], start=1),
        node("Cast", ["samples"], ["whole"], to=TensorProto.FLOAT),
        node("Mul", ["wav_lens", "whole"], ["y"]),
    ]
    inputs = [tensor("wav", ["batch", "time"]), tensor("wav_lens", ["batch"])]
    found = workload(model(nodes, inputs, [tensor("y", None)]))
    assert found.feeds(2)["wav_lens"].tolist() == [1, 1]


def test_offsets_share_out_the_tokens(workload, accepting):
    found = workload(accepting(tensor("input_ids", [None], I64), tensor("offsets", [None], I64)))
    assert found.feeds(4)["offsets"].tolist() == [0, 16, 32, 48]
    assert found.shorten(found.feeds(4))[0]["offsets"].tolist() == [0, 4, 8, 12]


def test_ids_and_features_get_one_length_if_they_must(workload):
    nodes = [node("Gather", ["table", "pitch"], ["tones"]), node("Add", ["tones", "x"], ["y"])]
    inputs = [tensor("x", [1, None, 4]), tensor("pitch", [1, None], I64)]
    found = workload(model(nodes, inputs, [tensor("y", None)], {"table": np.ones((9, 4), "f")}))
    assert shapes(found) == [(1, 64, 4), (1, 64)]
    assert not any(guess.startswith("rejected") for guess in found.guesses)


def test_a_number_for_each_token_gets_their_length(workload):
    nodes = [node("Gather", ["table", "ids"], ["tones"]), node("Add", ["tones", "f0"], ["y"])]
    inputs = [tensor("ids", [1, None], I64), tensor("f0", [1, None])]
    found = workload(model(nodes, inputs, [tensor("y", None)], {"table": np.ones(9, "f")}))
    assert shapes(found) == [(1, 64), (1, 64)]
    assert any("the same as ids[1]" in guess for guess in found.guesses)


def test_an_input_that_is_only_broadcast_is_one_zero(workload):
    nodes = [
        node("Conv", ["src", "w"], ["small"], strides=[2, 2]),
        node("Shape", ["small"], ["shape"]),
        node("Expand", ["r", "shape"], ["y"]),
    ]
    inputs = [tensor("src", ["n", 3, "h", "w"]), tensor("r", ["n", "c", "h", "w"])]
    found = workload(model(nodes, inputs, [tensor("y", None)], {"w": np.ones((5, 3, 2, 2), "f")}))
    assert shapes(found, 2) == [(2, 3, 224, 224), (2, 1, 1, 1)]
    assert not found.feeds()["r"].any()


def test_given_shapes_may_differ_where_dims_share_a_name(workload, accepting, tmp_path):
    proto = accepting(tensor("image", ["n", 3, "h", "w"]), tensor("guide", ["n", 3, "h", "w"]))
    found = workload(proto, shapes=["image=1x3x32x32", "guide=1x3x8x8"])
    assert shapes(found, 2) == [(2, 3, 32, 32), (2, 3, 8, 8)]
    found.save(tmp_path / "inputs.npz")
    assert shapes(workload(proto, path=tmp_path / "inputs.npz")) == shapes(found)
