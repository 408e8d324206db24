import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphs import model, node, save, tensor
from ortkit.analysis.signature import InputSignature
from ortkit.analysis.usage import AxisUse, ValueUse
from ortkit.lazy_model import Model
from ortkit.model.graph import read_graph
from ortkit.model.reading import skim_model
from ortkit.model.source import locate
from ortkit.samples.trial import largest_step_bytes


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def ints(*values):
    return np.array(values, np.int64)


def analysis_of(nodes, weights, shape=("b", "n"), dtype=np.int64):
    """That of nodes that lead from the input x to the output y."""
    proto = model(nodes, [tensor("x", shape, dtype)], [tensor("y", None)], weights)
    return Model(locate(proto)).analysis()


def graph_of(*arguments, **keywords):
    return analysis_of(*arguments, **keywords).graph


def contents(nodes, **weights):
    return analysis_of(nodes, weights).ports[0].usage.contents


def layout(nodes, rank, **weights):
    return analysis_of(nodes, weights, rank and [None] * rank, np.float32).ports[0].usage.layout


def body(nodes, inputs=()):
    return helper.make_graph(nodes, "body", list(inputs), [tensor(nodes[-1].output[0], None)])


LOOKUP = node("Gather", ["table", "ids"], ["y"])


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Gather", ["table", "x"], ["y"])],
        [node("Cast", ["x"], ["c"], to=TensorProto.INT32), node("Flatten", ["c"], ["ids"]), LOOKUP],
        [node("Concat", ["start", "x"], ["ids"], axis=1), LOOKUP],
        [node("DequantizeLinear", ["table", "s"], ["t"]), node("Gather", ["t", "x"], ["y"])],
        [node("Transpose", ["table"], ["t"]), node("Gather", ["t", "x"], ["y"], axis=1)],
        [node("GatherBlockQuantized", ["table", "x", "s"], ["y"], domain="com.microsoft")],
        [node("EmbedLayerNormalization", ["x", "", "table"], ["y"], domain="com.microsoft")],
        [node("If", ["c"], ["y"], then_branch=body([node("Gather", ["table", "x"], ["t"])]))],
        [node("Scan", ["x"], ["y"], body=body([LOOKUP], [tensor("ids", None, np.int64)]))],
        [node("OneHot", ["x", "depth", "values"], ["y"])],
        [node("Equal", ["x", "counting"], ["y"])],
    ],
    ids=lambda nodes: nodes[0].op_type,
)
def test_indices_are_bounded_by_the_table_that_they_reach(nodes):
    found = contents(nodes, table=zeros(700, 32), depth=np.int64(700), counting=np.arange(700))
    assert found.indices == range(700)


def test_the_smallest_table_wins_and_offsets_count():
    nodes = [node("Gather", ["large", "x"], ["z"]), node("Sub", ["x", "two"], ["ids"]), LOOKUP]
    found = contents(nodes, large=zeros(90, 2), table=zeros(10, 2), two=np.int64(2))
    assert found.indices == range(2, 12)


def test_values_that_were_changed_are_not_bounded():
    nodes = [node("Mod", ["x", "ten"], ["ids"]), LOOKUP]
    assert contents(nodes, table=zeros(10, 2), ten=np.int64(10)).indices is None


def test_a_table_inside_a_function_is_found():
    inner = [node("Gather", ["t", "i"], ["o"])]
    opsets = [helper.make_opsetid("", 17)]
    call = node("Embed", ["table", "x"], ["y"], domain="local")
    x, y = tensor("x", ["n"], np.int64), tensor("y", None)
    proto = model([call], [x], [y], {"table": zeros(900, 8)}, domains=["local"])
    proto.functions.append(helper.make_function("local", "Embed", ["t", "i"], ["o"], inner, opsets))
    assert Model(locate(proto)).analysis().ports[0].usage.contents.indices == range(900)


@pytest.mark.parametrize(
    ("nodes", "use"),
    [
        ([node("Sub", ["one", "x"], ["y"])], ValueUse.MASK),
        ([node("Div", ["one", "x"], ["y"])], ValueUse.POSITIVE),
        ([node("LSTM", ["a", "w", "r", "", "x"], ["y"])], ValueUse.LENGTH),
        (
            [node("Range", ["a", "b", "one"], ["r"]), node("Less", ["r", "x"], ["y"])],
            ValueUse.LENGTH,
        ),
        ([node("Reshape", ["a", "x"], ["y"])], ValueUse.SHAPE),
    ],
)
def test_what_values_are_used_for(nodes, use):
    assert contents(nodes, one=np.int64(1)).uses == {use}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("Range", ["zero", "n", "one"], ["ids"]), LOOKUP], 50),
        ([node("CumSum", ["x", "one"], ["c"]), node("Add", ["c", "one"], ["ids"]), LOOKUP], 48),
        ([node("Slice", ["table", "zero", "n", "zero"], ["y"])], 50),
        ([node("Slice", ["table", "zero", "one", "zero"], ["y"])], None),
        ([node("Slice", ["window", "zero", "n", "zero"], ["y"])], None),
        ([node("Gather", ["table", "x"], ["y"])], None),
    ],
    ids=["range", "cumsum", "slice", "constant slice", "window", "vocabulary"],
)
def test_the_longest_sequence(nodes, expected):
    weights = {"table": zeros(50, 4), "zero": ints(0), "one": ints(1), "window": np.hanning(20)}
    assert analysis_of(nodes, weights).max_length == expected


def test_branches_that_use_one_name_for_different_values():
    def branch(first, indices):
        start = node("Constant", [], ["start"], value=numpy_helper.from_array(np.int64(first)))
        count = node("Range", ["start", "n", "one"], ["count"])
        return body([start, count, node("Gather", ["table", indices], ["out"])])

    for pair in ((branch(0, "count"), branch(2, "x")), (branch(2, "x"), branch(0, "count"))):
        choice = node("If", ["c"], ["y"], then_branch=pair[0], else_branch=pair[1])
        assert analysis_of([choice], {"table": zeros(50, 4), "one": ints(1)}).max_length == 50


def test_channels_last_is_seen_through_a_transpose():
    nodes = [node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2]), node("Conv", ["t", "w"], ["y"])]
    found = layout(nodes, None, w=zeros(8, 3, 3, 3))
    assert found.rank == 4
    assert found.uses == {0: AxisUse.BATCH, 1: AxisUse.SPACE, 2: AxisUse.SPACE, 3: AxisUse.FEATURES}
    assert found.sizes == {3: (3,)}


def test_channels_are_found_after_a_mean_is_subtracted_from_each():
    nodes = [
        node("Sub", ["x", "mean"], ["centred"]),
        node("Transpose", ["centred"], ["planes"], perm=[0, 3, 1, 2]),
        node("Conv", ["planes", "w"], ["y"]),
    ]
    found = layout(nodes, 4, mean=zeros(3), w=zeros(8, 3, 1, 1))
    assert (found.uses[3], found.sizes) == (AxisUse.FEATURES, {3: (3,)})


def test_time_is_followed_through_a_branch_that_a_fixed_size_decides():
    squeezed = body([node("Squeeze", ["x", "two"], ["out"])])
    kept = body([node("Identity", ["x"], ["out"])])
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "two"], ["size"]),
        node("Equal", ["size", "one"], ["is_one"]),
        node("If", ["is_one"], ["steps"], then_branch=squeezed, else_branch=kept),
        node("GRU", ["steps", "w", "r"], ["y"], hidden_size=4),
    ]
    weights = {"one": ints(1), "two": ints(2), "w": zeros(1, 12, 5), "r": zeros(1, 12, 4)}
    (port,) = analysis_of(nodes, weights, ("n", 1, 1, 5), np.float32).ports
    assert port.usage.layout.time_axes == {0}


def test_a_one_channel_convolution_takes_sound():
    nodes = [node("Unsqueeze", ["x", "one"], ["u"]), node("Conv", ["u", "w"], ["y"])]
    assert layout(nodes, 2, w=zeros(8, 1, 10), one=ints(1)).uses[1] is AxisUse.SAMPLES


def test_a_recurrent_layer_puts_time_first():
    gru = node("GRU", ["x", "w", "r"], ["y"], hidden_size=4)
    found = layout([gru], 3, w=zeros(1, 12, 5), r=zeros(1, 12, 4))
    assert found.uses == {0: AxisUse.TIME, 1: AxisUse.BATCH, 2: AxisUse.FEATURES}
    assert found.sizes == {2: (5,)}


def test_a_table_of_positions_settles_the_image_size():
    nodes = [
        node("Conv", ["x", "w"], ["patches"], strides=[16, 16]),
        node("Reshape", ["patches", "shape"], ["flat"]),
        node("Transpose", ["flat"], ["cells"], perm=[0, 2, 1]),
        node("Concat", ["first", "cells"], ["tokens"], axis=1),
        node("Add", ["tokens", "positions"], ["y"]),
    ]
    weights = {"w": zeros(8, 3, 16, 16), "shape": ints(0, 8, -1), "first": zeros(1, 1, 8)}
    found = layout(nodes, 4, **weights, positions=zeros(1, 13 * 13 + 1, 8))
    assert found.sizes[2] == found.sizes[3] == (208,)


@pytest.mark.parametrize(("rows", "sizes"), [(8 * 7 * 7, {2: (28,), 3: (28,)}), (8, {})])
def test_a_reshape_into_rows_settles_the_size_unless_a_row_is_one_cell(rows, sizes):
    nodes = [
        node("Conv", ["x", "w"], ["c"], strides=[4, 4]),
        node("ReduceMax", ["c"], ["side branch"]),
        node("Reshape", ["c", "rows"], ["y"]),
    ]
    found = layout(nodes, 4, w=zeros(8, 1, 4, 4), rows=ints(-1, rows))
    assert found.sizes == {1: (1,), **sizes}


def test_a_quantised_lstm_has_its_weights_transposed():
    operands = ["x", "w", "r", "", "", "", "", "", "s", "z", "s", "z"]
    lstm = node("DynamicQuantizeLSTM", operands, ["y"], domain="com.microsoft", hidden_size=3)
    assert layout([lstm], 3, w=zeros(1, 5, 12), r=zeros(1, 3, 12)).sizes == {2: (5,)}


def test_a_dense_layer_over_each_row_leaves_the_length_free():
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Reshape", ["c", "rows"], ["r"]),
        node("MatMul", ["r", "dense"], ["y"]),
    ]
    found = layout(nodes, 4, w=zeros(8, 1, 3, 3), rows=ints(0, -1, 128), dense=zeros(128, 2))
    assert found.sizes == {1: (1,)}


def test_an_optional_input_does_not_hide_what_the_others_need():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n", 4])
    maybe = helper.make_value_info("maybe", helper.make_optional_type_proto(floats))
    nodes, inputs = [node("MatMul", ["x", "w"], ["y"])], [tensor("x", ["n", "k"]), maybe]
    analysis = Model(
        locate(model(nodes, inputs, [tensor("y", None)], {"w": zeros(5, 2)}))
    ).analysis()
    assert analysis.signature.dims["k"].demanded == (5,)
    assert InputSignature(analysis.ports, None, analysis.graph).equations == ["k - 5"]


def test_the_footprint_counts_what_a_node_reads_and_writes():
    graph = graph_of([node("Gather", ["table", "x"], ["y"])], {"table": zeros(500, 32)})
    assert largest_step_bytes(graph, {"x": (1000, 10)}) == 10_000 * (8 + 32 * 4)


def test_external_weights_are_not_opened(tmp_path):
    x, y = tensor("x", ["n"], np.int64), tensor("y", None)
    proto = model([node("Gather", ["table", "x"], ["y"])], [x], [y], {"table": zeros(900, 8)})
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert read_graph(locate(tmp_path / "m.onnx")).constant_shape("table") == (900, 8)


def test_skimming_drops_large_tensors_and_nothing_else():
    large = node("Constant", [], ["c"], value=numpy_helper.from_array(zeros(300, 300)))
    proto = model([large], [], [tensor("c", None)], {"w": zeros(200, 200), "axes": ints(1, -2)})
    skimmed = skim_model(locate(proto))
    for weight in (proto.graph.node[0].attribute[0].t, proto.graph.initializer[0]):
        weight.ClearField("raw_data")
        weight.data_location = TensorProto.EXTERNAL
    assert skimmed == proto


def test_a_truncated_file_has_no_graph(tmp_path):
    path = save(model([], [], [], {"w": zeros(200, 200)}), tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes()[:-500])
    assert read_graph(locate(path)) is None


def test_the_footprint_survives_a_reshape_that_inference_cannot_follow():
    nodes = [
        node("RandomUniform", [], ["random"], shape=[2]),
        node("Cast", ["random"], ["shape"], to=TensorProto.INT64),
        node("Reshape", ["x", "shape"], ["flat"]),
        node("MatMul", ["flat", "wide"], ["y"]),
    ]
    graph = graph_of(nodes, {"wide": zeros(10, 990)}, dtype=np.float32)
    assert largest_step_bytes(graph, {"x": (7, 10)}) == 7 * (10 + 990) * 4
