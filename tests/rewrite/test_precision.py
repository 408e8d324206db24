"""The float16 and int8 passes, each with every layer lowered."""

import numpy as np
import onnx
import pytest

import decoders
import encoders
import networks
import ortkit
from graphs import model, node, tensor
from ortkit.accuracy import metrics
from ortkit.model.source import locate
from ortkit.rewrite.int8 import kernels, scales
from ortkit.rewrite.int8.channels import Layout
from ortkit.rewrite.passes.float16 import Float16
from ortkit.rewrite.working import WorkingModel

IMAGES = networks.samples(40, (1, 3, 8, 8))


@pytest.fixture
def cosine(engine):
    def cosine(proto, lowered, feeds, provider="cpu"):
        [old] = engine.session(proto, provider="cpu").run(feeds).values()
        [new] = engine.session(lowered.source, provider=provider).run(feeds).values()
        assert old.dtype == new.dtype
        return metrics.cosine(old, new)

    return cosine


def operators(version):
    return [each.op_type for each in version.proto.graph.node]


@pytest.mark.parametrize("opset", [9, 11, 18, 21])
@pytest.mark.parametrize("count", [3, 300], ids=["per row", "fixed scales"])
def test_products_after_a_lookup_in_any_opset(lower, cosine, opset, count):
    proto, random = networks.mlp(opset=opset), np.random.default_rng(0)
    table = random.normal(size=(500, 64)).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    proto.graph.node.insert(0, node("Gather", ["table", "ids"], ["x"]))
    proto.graph.input[0].CopyFrom(tensor("ids", ["n"], np.int64))
    _, lowered = lower(proto, [{"ids": random.integers(500, size=1)} for _ in range(count)])
    assert "MatMul" not in operators(lowered)
    assert ("ReduceMax" in operators(lowered)) == (count == 3)
    assert cosine(proto, lowered, {"ids": random.integers(500, size=9)}) > 0.999


def test_large_offsets_in_the_input_do_not_cost_its_precision(lower, cosine):
    offsets = np.random.default_rng(0).normal(0, 300, 64).astype(np.float32)
    proto = networks.mlp((64, 64))
    proto.graph.node.insert(0, node("Add", ["x", "offsets"], ["moved"]))
    proto.graph.node[1].input[0] = "moved"
    weight = onnx.numpy_helper.to_array(proto.graph.initializer[0])
    proto.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(-offsets @ weight, "b0"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(offsets, "offsets"))
    _, lowered = lower(proto, networks.samples(30, (10, 64)))
    assert cosine(proto, lowered, *networks.samples(1, (9, 64), seed=2)) > 0.999


def test_a_gemm_keeps_its_factors_and_its_transposed_weight(lower, cosine):
    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(80, 64)), "b": random.normal(0, 9, (1, 80))}
    gemm = node("Gemm", ["x", "w", "b"], ["y"], transB=1, alpha=-2.0, beta=3.0)
    weights = {name: each.astype(np.float32) for name, each in weights.items()}
    proto = model([gemm], [tensor("x", ["n", 64])], [tensor("y", ["n", 80])], weights)
    _, lowered = lower(proto, networks.samples(20))
    assert "Gemm" not in operators(lowered)
    assert cosine(proto, lowered, *networks.samples(1, seed=2)) > 0.999


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_convolutions_stay_in_bytes_from_end_to_end(lower, cosine, opset):
    proto = networks.convnet(opset)
    _, lowered = lower(proto, IMAGES)
    assert not {"Conv", "Add", "Relu", "BatchNormalization"} & set(operators(lowered))
    assert operators(lowered).count("QuantizeLinear") == (1 if opset > 11 else 2)
    assert cosine(proto, lowered, *networks.samples(1, (4, 3, 8, 8), seed=2)) > 0.999


def test_any_choice_of_convolutions_can_be_lowered(lower, cosine):
    lowering, _ = lower(networks.convnet(), IMAGES)
    for chosen in (["stem"], ["inner"], ["stem", "depthwise"], []):
        lowered = lowering.apply(dict.fromkeys(chosen, 0))
        assert operators(lowered).count("QLinearConv") == len(chosen)
        assert cosine(networks.convnet(), lowered, IMAGES[0]) > 0.999


def test_the_first_convolution_can_stay_in_float32_without_the_block_after_it(lower):
    lowering, _ = lower(networks.convnet(), IMAGES)
    assert lowering.blocks == [["inner"]]


def test_a_pool_merges_int8_convolutions_without_changing_a_bit(lower, engine):
    _, lowered = lower(networks.convnet(), IMAGES)
    pool = engine.pool(lowered.source, provider="cpu", batching=ortkit.Batching())
    merged, alone = list(pool.map(IMAGES)), engine.session(lowered.source, provider="cpu")
    assert pool.stats().solo_reason is None
    for feeds, outputs in zip(IMAGES, merged, strict=True):
        np.testing.assert_array_equal(outputs["features"], alone.run(feeds)["features"])


@pytest.mark.parametrize("with_covariance", [False, True])
def test_no_pair_of_weights_can_saturate_sixteen_bits(with_covariance):
    random = np.random.default_rng(0)
    matrix = random.uniform(0.5, 1, (33, 500)).astype(np.float32) * random.choice([-1, 1], 500)
    covariance = np.cov(random.normal(size=(33, 9))) if with_covariance else None
    weights = scales.round_columns(matrix, covariance=covariance).weights.astype(int)
    assert np.abs(weights[:-1:2] + weights[1::2]).max() <= 128


@pytest.mark.parametrize("width", [4, 160, 161])
def test_a_kernel_of_any_width_is_rounded_closely_and_cannot_saturate(width):
    random = np.random.default_rng(0)
    kernel = random.uniform(0.5, 1, (8, width, 3, 3)).astype(np.float32)
    given, made = (Layout.divided(scales.WHOLE, np.ones(n, np.float32)) for n in (width, 8))
    rows = random.normal(size=(500, width)).astype(np.float32)
    weights, steps, _ = kernels.store(kernel, np.zeros(8, np.float32), rows, given, made)
    in_order = np.moveaxis(weights, 1, -1).reshape(8, -1).astype(int)
    assert np.abs(in_order[:, :-1:2] + in_order[:, 1::2]).max() <= 128
    errors = weights - kernel / steps[:, None, None, None]
    assert errors.std() < 0.5
    # Nine errors that are independent add up to 0.87 of a step.
    assert (errors.sum((2, 3)).std() < 0.6) == (width % 2 == 0)


@pytest.mark.parametrize("likeness", [0, 10])
def test_the_estimate_of_a_kernels_error_allows_for_errors_that_cancel(likeness):
    random = np.random.default_rng(0)
    kernel = random.normal(size=(200, 32, 1)).astype(np.float32)
    whole = random.integers(9, size=(4000, 32)) + likeness * random.integers(9, size=(4000, 1))
    given, made = (Layout.divided(scales.WHOLE, np.ones(n, np.float32)) for n in (32, 200))
    rows = whole.astype(np.float32)
    weights, steps, _ = kernels.store(kernel, np.zeros(200, np.float32), rows, given, made)
    errors = rows @ (weights[..., 0] * steps[:, None] - kernel[..., 0]).T
    found = errors.var(0).sum() / np.square(kernel).sum() / np.square(rows).mean()
    assert 1 / 3 < kernels.noise(kernel, rows, given, 0) / found < 3


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("calibration", [None, networks.sentences(30)], ids=["float16", "int8"])
def test_masks_keep_their_meaning(lower, cosine, calibration, fused):
    proto = encoders.encoder([{}, {"masking": "causal"}], width=64)
    _, lowered = lower(proto, calibration, fused=fused)
    feeds = encoders.tokens(4, 9) | {"attention_mask": encoders.awkward_mask(9)[:4]}
    assert cosine(proto, lowered, feeds) > 0.99


def test_float16_runs_on_each_provider_with_a_row_that_is_all_padding(lower, engine, provider):
    _, lowered = lower(encoders.encoder())
    feeds = encoders.tokens(5, 9) | {"attention_mask": encoders.awkward_mask(9)[:5]}
    assert np.isfinite(engine.session(lowered.source, provider=provider).run(feeds)["hidden"]).all()


@pytest.mark.parametrize(
    ("proto", "feeds"),
    [(networks.convnet(), IMAGES[0]), (networks.mlp(opset=9), *networks.samples(1))],
    ids=["convolutions", "products"],
)
def test_float16_is_cast_only_at_the_edges(lower, cosine, provider, proto, feeds):
    _, lowered = lower(proto)
    assert operators(lowered).count("Cast") == 2
    assert {each.data_type for each in lowered.proto.graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }
    assert cosine(proto, lowered, feeds, provider) > 0.9999


@pytest.mark.parametrize("fused", [False, True])
def test_a_pool_pads_a_float16_encoder(lower, engine, fused):
    _, lowered = lower(encoders.encoder(), fused=fused)
    batching = ortkit.Batching(pad={"tokens": 0})
    pool = engine.pool(lowered.source, provider="cpu", batching=batching)
    list(pool.map(networks.sentences(48)))
    assert (pool.stats().solo_reason, pool.stats().padded_cells > 0) == (None, True)


def test_layers_that_cannot_change_are_named_with_why(lower):
    proto = networks.mlp((64, 96, 96, 2))
    proto.graph.input.append(tensor("w0", [64, 96]))
    large = np.full((96, 96), 1e5, np.float32)
    proto.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(large, "w1"))
    in_half, in_bytes = lower(proto)[0].skipped, lower(proto, networks.samples(3))[0].skipped
    assert "a feed may replace it" in in_half["product0"] == in_bytes["product0"]
    assert "too large for float16" in in_half["product1"]
    assert "too small to gain" in in_bytes["product2"]


@pytest.mark.parametrize("calibration", [None, networks.samples(20)], ids=["float16", "int8"])
def test_a_weight_that_is_a_constant_in_a_function_is_lowered(lower, calibration):
    weight = onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32))
    body = [node("Constant", [], ["w"], value=weight), node("MatMul", ["a", "w"], ["b"])]
    proto = networks.mlp()
    proto.graph.node[0].input[0] = "mapped"
    proto.graph.node.insert(0, node("Layer", ["x"], ["mapped"], domain="local"))
    function = onnx.helper.make_function("local", "Layer", ["a"], ["b"], body, proto.opset_import)
    proto.functions.append(function)
    proto.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert "mapped" in lower(proto, calibration)[0].layers


def test_a_scale_for_each_row_is_finer_and_needs_no_new_calibration(lower, cosine):
    proto, feeds = encoders.encoder(width=64), encoders.tokens(8, 20)
    lowering, fixed = lower(proto, networks.sentences(30))
    by_row = lowering.apply({each: len(lowering.forms(each)) - 1 for each in lowering.layers})
    assert cosine(proto, by_row, feeds) > cosine(proto, fixed, feeds)
    assert lowering.apply(dict.fromkeys(lowering.layers, 0)).proto == fixed.proto


def with_branches(proto, value, width):
    """As in a merged decoder, each branch names its output as the If does."""
    result = tensor("chosen", None)
    branches = {
        f"{side}_branch": onnx.helper.make_graph(
            [node(op_type, [value], ["inner"]), node("MatMul", ["inner", "shared"], ["chosen"])],
            side,
            [],
            [result],
        )
        for side, op_type in {"then": "Relu", "else": "Abs"}.items()
    }
    shared = np.random.default_rng(0).normal(size=(width, width)).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(shared, "shared"))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, [1]))
    proto.graph.node.append(node("If", ["flag"], ["chosen"], **branches))
    proto.graph.output[0].CopyFrom(result)
    return proto


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("is_int8", [False, True], ids=["float16", "int8"])
def test_branches_may_reuse_the_names_around_them(lower, cosine, is_int8, fused):
    proto = with_branches(encoders.encoder(width=64), "hidden", 64)
    samples = [
        each | {"flag": np.array([i % 2 > 0])} for i, each in enumerate(networks.sentences(20))
    ]
    lowering, lowered = lower(proto, samples if is_int8 else None, fused=fused)
    assert {"chosen_", "chosen__"} <= lowering.layers.keys()
    assert min(cosine(proto, lowered, feeds) for feeds in samples[:2]) > 0.99


@pytest.mark.parametrize("only_attention", [False, True])
def test_float16_lowers_grouped_attention_and_its_state_still_works(
    engine, tmp_path, only_attention
):
    lowering = Float16(WorkingModel.copy_of(locate(decoders.grouped()), tmp_path))
    lowered = lowering.apply(["0.attended", "1.attended"] if only_attention else lowering.layers)
    shapes = engine.infer_shapes(lowered.source)
    attention = [n for n in lowered.proto.graph.node if n.op_type == "GroupQueryAttention"]
    assert [shapes[each.output[0]].dtype for each in attention] == [np.float16] * 2
    plain = engine.session(decoders.grouped(), provider="cpu")
    state = engine.session(lowered.source, provider="cpu").stateful()
    decoders.check(state, plain, decoders.text_steps(plain), decoders.empty_cache(plain), 0.2)


def test_float16_leaves_attention_that_is_short_already(lower):
    assert not lower(decoders.in_float16(decoders.grouped()))[0].layers
