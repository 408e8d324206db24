import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from graphs import model, node, tensor, unary
from ortkit.errors import InputError
from ortkit.samples import search

I64 = np.int64


def shapes(workload, items=None):
    return [np.shape(value) for value in workload.feeds(items).values()]


def test_text_inputs_suit_the_graph(workload, encoder):
    found = workload(encoder)
    feeds = found.feeds(40)
    assert feeds["ids"].shape == (40, 64)
    assert (feeds["ids"].min(), feeds["ids"].max()) == (0, 49)
    assert (feeds["mask"] == 1).all()
    assert (feeds["lengths"] == 64).all()
    assert (feeds["scales"] == 1).all()
    assert any(guess.startswith("sequence = 64: a text length") for guess in found.guesses)
    assert found.first_run_ms > 0


# Each case: (name, declared shape, dtype, the shape expected for three items) for each input.
SIGNATURES = {
    "unnamed text": [
        ("input_word_ids:0", ["unk__1", "unk__2"], np.int32, (3, 64)),
        ("input_mask:0", ["unk__3", "unk__4"], np.int32, (3, 64)),
    ],
    "placeholders": [("x", ["?", 3, "?", "?"], "f", (3, 3, 224, 224))],
    "minus one": [("x", [-1, -1, -1, 3], "f", (3, 224, 224, 3))],
    "bytes": [("image_tensor", [None] * 4, np.uint8, (3, 224, 224, 3))],
    "pixel mask": [
        ("pixel_values", [None] * 4, "f", (3, 3, 224, 224)),
        ("pixel_mask", [None] * 3, I64, (3, 224, 224)),
    ],
    "video": [("pixels", ["B", "frames", 3, "height", "width"], "f", (3, 16, 3, 224, 224))],
    "latents": [("sample", ["B", 4, "H", "W"], "f", (3, 4, 64, 64)), ("t", [None], I64, (3,))],
    "waveform": [
        ("input_values", ["batch_size", "sequence_length"], "f", (3, 48000)),
        ("attention_mask", ["batch_size", "sequence_length"], I64, (3, 48000)),
    ],
    "mel": [("mel", [None, 80, None], "f", (3, 80, 256)), ("length", [None], I64, (3,))],
    "streaming": [
        ("audio", [None, None], "f", (3, 512)),
        ("state", [2, None, 128], "f", (2, 3, 128)),
        ("sr", [], I64, ()),
    ],
    "sequence first": [("tokens", ["seq_len", "batch"], I64, (64, 3))],
    "two batches": [
        ("input_ids", ["text_batch_size", "sequence_length"], I64, (3, 64)),
        ("pixel_values", ["image_batch_size", 3, 32, 32], "f", (3, 3, 32, 32)),
    ],
    "formula": [
        ("image", ["N", 3, "height", "width"], "f", (3, 3, 224, 224)),
        ("hint", ["N", 1, "height // 8", "floor(width/4) + 1"], "f", (3, 1, 28, 57)),
    ],
    "columns": [("user", [None], I64, (3,)), ("price", [None], "f", (3,))],
    "cross attention": [
        ("input_ids", ["batch", 1], I64, (3, 1)),
        ("encoder_attention_mask", ["batch", "encoder_sequence_length"], I64, (3, 64)),
        ("past_key_values.0.decoder.key", ["batch", 2, "past_length", 4], "f", (3, 2, 64, 4)),
        ("past_key_values.0.encoder.key", ["batch", 2, "encoder_length", 4], "f", (3, 2, 64, 4)),
    ],
}


@pytest.mark.parametrize("inputs", SIGNATURES.values(), ids=SIGNATURES)
def test_sizes_from_the_signature_alone(workload, accepting, inputs):
    found = workload(accepting(*(tensor(*each[:3]) for each in inputs)))
    assert shapes(found, 3) == [each[3] for each in inputs]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "expected"),
    [
        ("sr", [], I64, 16000),
        ("sr", [], np.int8, 127),
        ("speed", [1], "f", [1]),
        ("token_type_ids", [1, 3], I64, [[0, 0, 0]]),
        ("position_ids", [1, 3], I64, [[0, 1, 2]]),
        ("src_key_padding_mask", [1, 2], bool, [[False, False]]),
        ("keep", [1, 2], bool, [[True, True]]),
        ("h0", [1, 1, 2], "f", [[[0, 0]]]),
        ("orig_target_sizes", [1, 2], I64, [[48, 80]]),
        ("score_threshold", [], "f", 0.5),
        ("num_beams", [1], np.int32, [1]),
    ],
)
def test_values_by_convention(workload, accepting, name, shape, dtype, expected):
    proto = accepting(tensor("images", [1, 3, 48, 80]), tensor(name, shape, dtype))
    assert workload(proto).feeds()[name].tolist() == expected


@pytest.mark.parametrize("mask_dim", ["past_sequence_length + 1", "sequence_length", None])
def test_a_decoders_mask_and_positions_take_the_past_into_account(workload, accepting, mask_dim):
    proto = accepting(
        tensor("input_ids", ["batch", "sequence_length"], I64),
        tensor("attention_mask", ["batch", mask_dim], I64),
        tensor("position_ids", ["batch", "sequence_length"], I64),
        tensor("past_key_values.0.key", ["batch", 2, "past_sequence_length", 4]),
        tensor("use_cache_branch", [1], bool),
    )
    found = workload(proto, dims=["past_sequence_length=10", "sequence_length=8"])
    feeds = found.feeds()
    assert feeds["attention_mask"].shape == (1, 18)
    assert feeds["position_ids"].tolist() == [list(range(10, 18))]
    assert feeds["use_cache_branch"].all()
    assert found.shorten(feeds)[0]["attention_mask"].shape == (1, 12)
    assert not workload(proto, dims=["past_sequence_length=0"]).feeds()["use_cache_branch"].any()
    assert shapes(workload(proto, shapes=["attention_mask=1x20"]))[3] == (1, 2, 19, 4)


def test_the_graph_outweighs_the_order_of_axes(workload):
    weights = {"w": np.zeros((1, 16, 5), "f"), "r": np.zeros((1, 16, 4), "f")}
    lstm = node("LSTM", ["x", "w", "r", "", "n", "a"], ["y"], hidden_size=4)
    inputs = [tensor("x", [None] * 3), tensor("n", [None], np.int32), tensor("a", [None] * 3)]
    found = workload(model([lstm], inputs, [tensor("y", None)], weights))
    assert shapes(found, 3) == [(256, 3, 5), (3,), (1, 3, 4)]
    assert found.batch_axes == {"x": 1, "n": 0, "a": 1}
    assert found.feeds()["n"] == 256


def test_a_guess_stays_within_the_positions(workload, encoder):
    encoder.graph.initializer[1].dims[:] = [20, 8]
    encoder.graph.initializer[1].raw_data = bytes(20 * 8 * 4)
    found = workload(encoder)
    assert shapes(found)[0] == (1, 20)
    assert not any("rejected" in guess for guess in found.guesses)


def reshaping(name, shape, target):
    """Accepts only inputs with as many elements as `target`, which no rule reads."""
    nodes = [node("Reshape", [name, "target"], ["y"])]
    return model(nodes, [tensor(name, shape)], [tensor("y", None)], {"target": target})


def test_a_rejected_guess_is_followed_by_others_and_reported(workload):
    found = workload(reshaping("x", [1, 3, "h", "w"], [3, 384 * 384]))
    assert shapes(found) == [(1, 3, 384, 384)]
    assert any(guess.startswith("rejected x [1, 3, 224, 224]: ") for guess in found.guesses)


def test_a_size_named_in_the_error_is_tried(workload):
    assert shapes(workload(reshaping("x", [1, "time"], [1, 173]))) == [(1, 173)]


def test_when_nothing_runs_the_input_and_flag_are_named(workload):
    proto = reshaping("a:0", [1, "time"], [173, 181])
    with pytest.raises(InputError, match=r"(?s)rejected a:0 \[1, 256\].*--shape a:0=1xN"):
        workload(proto)
    assert shapes(workload(proto, shapes=["a:0=1x31313"])) == [(1, 31313)]


def test_ids_into_a_table_that_is_an_input_shrink_until_they_fit(workload):
    inputs = [tensor("table", [5, 4]), tensor("rows", [1, 200], I64)]
    proto = model([node("Gather", ["table", "rows"], ["y"])], inputs, [tensor("y", None)])
    assert 0 < workload(proto).feeds()["rows"].max() < 5


def test_unknown_rank_is_settled_by_the_graph_or_else_not_a_scalar(workload):
    conv = [node("Conv", ["x", "w"], ["y"])]
    weights = {"w": np.zeros((2, 1, 3, 3), "f")}
    proto = model(conv, [tensor("x", None)], [tensor("y", None)], weights)
    assert shapes(workload(proto)) == [(1, 1, 224, 224)]
    assert shapes(workload(unary("Relu", None))) == [(1, 128)]
    assert shapes(workload(unary("Relu", None), shapes=["x=2x3x4"])) == [(2, 3, 4)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, "d", np.int8, bool, object])
def test_every_dtype_is_generated_as_itself(workload, dtype):
    assert workload(unary("Identity", dtype=dtype)).feeds(2)["x"].dtype == dtype


def test_a_sequence_an_optional_and_a_map(workload):
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n", 4])
    scalar = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    inputs = [
        helper.make_value_info("list", helper.make_sequence_type_proto(floats)),
        helper.make_value_info("maybe", helper.make_optional_type_proto(floats)),
        helper.make_value_info("map", helper.make_map_type_proto(TensorProto.STRING, scalar)),
    ]
    nodes = [
        node("ConcatFromSequence", ["list"], ["a"], axis=0),
        node("OptionalGetElement", ["maybe"], ["b"]),
        node("DictVectorizer", ["map"], ["c"], domain="ai.onnx.ml", string_vocabulary=["u", "v"]),
    ]
    outputs = [tensor(name, None) for name in "abc"]
    feeds = workload(model(nodes, inputs, outputs, domains=["ai.onnx.ml"])).feeds()
    assert [item.shape for item in feeds["list"]] == [(1, 4)] * 4
    assert feeds["maybe"].shape == (1, 4)
    assert list(feeds["map"]) == ["u", "v"]


def test_a_model_with_no_inputs(workload):
    proto = model([node("RandomNormal", [], ["y"], shape=[2])], [], [tensor("y", [2])])
    found = workload(proto)
    assert (found.feeds(), found.items, found.notes) == ({}, 1, ())


def test_an_ort_file_is_judged_by_its_signature(workload, encoder, tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(encoder.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = workload(tmp_path / "model.ort").feeds()
    assert feeds["ids"].shape == (1, 64)
    assert 1 < feeds["ids"].max() < 50


def test_a_heavy_model_gets_smaller_guesses_but_keeps_the_users(workload, encoder, monkeypatch):
    monkeypatch.setattr(search, "MOST_SECONDS_PER_ITEM", 0)
    found = workload(encoder)
    assert shapes(found)[0] == (1, 16)
    assert any("halved" in guess for guess in found.guesses)
    assert shapes(workload(encoder, dims=["sequence=64"]))[0] == (1, 64)


def test_a_divisor_is_never_zero(workload):
    inputs = [tensor(name, [40, 40], I64) for name in "ab"]
    proto = model([node("Div", ["a", "b"], ["y"])], inputs, [tensor("y", None, I64)])
    assert workload(proto).feeds()["b"].min() == 1


def test_a_strided_length_is_scaled_up_rather_than_broadcast_from_one(workload):
    nodes = [
        node("Slice", ["x", "zero", "end", "one", "two"], ["strided"]),
        node("Add", ["strided", "w"], ["y"]),
    ]
    weights = {"zero": [0], "end": [10**9], "one": [1], "two": [2], "w": np.zeros(333, "f")}
    proto = model(nodes, [tensor("x", [1, "time"])], [tensor("y", None)], weights)
    assert shapes(workload(proto)) == [(1, 666)]


def test_an_image_model_that_refuses_squares_gets_a_line_of_text(workload):
    nodes = [
        node("MaxPool", ["x"], ["row"], kernel_shape=[48, 1], strides=[48, 1]),
        node("Squeeze", ["row", "two"], ["y"]),
    ]
    proto = model(nodes, [tensor("x", [1, 3, None, None])], [tensor("y", None)], {"two": [2]})
    assert shapes(workload(proto)) == [(1, 3, 48, 320)]
