"""The records are complete, name real rules, and say only what real runs confirm."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnxruntime.capi._pybind_state import get_all_operator_schema

import graphs
from ortkit import ops
from ortkit.analysis.coupling import rules as batching_rules
from ortkit.lazy_model import Model
from ortkit.model import positions
from ortkit.model.names import CONVERSIONS, qualified_name
from ortkit.model.source import locate
from ortkit.ops import Trait
from ortkit.ops.unsupported import INTERNAL_DOMAINS, UNSUPPORTED
from ortkit.runtime.fatal import Checks
from ortkit.shapes import rules as shape_rules

LISTED = [qualified_name(d, name) for d, names in UNSUPPORTED.items() for name in names.split()]


def test_every_operator_of_the_runtime_is_described_or_listed_as_unsupported():
    installed = {
        qualified_name(schema.domain, schema.name)
        for schema in get_all_operator_schema()
        if schema.domain not in INTERNAL_DOMAINS
    }
    assert {"Relu", "com.microsoft.GroupQueryAttention"} <= installed
    assert not installed - {*ops.OPS, *LISTED}, "Give these a record in ortkit/ops, or list them."


def test_no_operator_is_described_twice():
    described = [qualified_name(op.domain, name) for op in ops.RECORDS for name in op.names.split()]
    assert [name for name, count in Counter(described + LISTED).items() if count > 1] == []


def test_every_rule_that_a_record_names_exists():
    for op in ops.RECORDS:
        assert not op.shape or callable(shape_rules.find_rule(op.shape))
        assert not op.batching or callable(batching_rules.find_rule(op))
        assert op.dtype is None or op.shape, op.names
        assert not (op.couples_rows and batching_rules.find_rule(op)), op.names


def test_every_operator_that_can_kill_its_kernel_is_a_real_one():
    assert Checks(indices=True).op_types() <= {n.rpartition(".")[2] for n in (*ops.OPS, *LISTED)}


def test_the_lists_that_a_load_reads_agree_with_the_records():
    for listed, trait in (
        (CONVERSIONS, Trait.CONVERTS),
        (positions.LOOKUPS, Trait.LOOKS_UP),
        (positions.EMBEDDINGS, Trait.EMBEDDING),
        (positions.PERMUTATIONS, Trait.PERMUTES),
    ):
        assert listed == {name.rpartition(".")[2] for name in ops.names(trait)}


def test_keeping_the_shape_gives_no_batching_rule():
    assert batching_rules.find_rule(ops.Op("New", Trait.SAME_SHAPE)) is None
    for name in ("Softmax", "CumSum", "LayerNormalization", "DynamicQuantizeLinear"):
        assert ops.OPS[name].has(Trait.SAME_SHAPE)
        assert not ops.OPS[name].has(Trait.ELEMENTWISE)


def test_an_operator_of_another_domain_has_no_traits():
    assert ops.of(graphs.node("Relu", ["x"], ["y"], domain="mine")) == ops.Op()


@pytest.mark.slow
def test_the_traits_hold_in_the_examples_of_the_standard():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # building the cases overflows on purpose
        cases = [each for each in load_model_tests(kind="node") if len(each.model.graph.node) == 1]
    checked = 0
    for case in cases:
        op, (inputs, (result, *_)) = ops.of(case.model.graph.node[0]), case.data_sets[0]
        if not inputs or not all(isinstance(each, np.ndarray) for each in (*inputs, result)):
            continue
        checked += bool(op.traits)
        if op.has(Trait.SAME_SHAPE):
            operands = inputs if op.has(Trait.BROADCASTS) else inputs[:1]
            assert result.shape == np.broadcast_shapes(*(x.shape for x in operands)), case.name
        if op.has(Trait.NOT_NEGATIVE):
            assert (result >= 0).all(), case.name
        if op.has(Trait.MOVES):
            assert np.isin(result, inputs[0]).all(), case.name
        if op.has(Trait.PERMUTES):
            assert sorted(result.flat) == sorted(inputs[0].flat), case.name
        if op.has(Trait.RESHAPES):
            assert list(result.flat) == list(inputs[0].flat), case.name
    assert checked > 500


@pytest.mark.parametrize("between", ["Relu", "Mish", "Softplus", "Selu", "Sin", "Softmax"])
def test_an_image_size_is_found_through_whatever_keeps_the_shape(between):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[n, 3, h, w] x) => (float[n, 2] y) {'
        f"a = Conv(x, kernel) b = {between}(a) c = Flatten(b) y = MatMul(c, dense) }}"
    )
    for name, shape in {"kernel": (4, 3, 3, 3), "dense": (4 * 37 * 37, 2)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    [port] = Model(locate(model)).analysis().ports
    assert port.usage.layout.sizes == {1: (3,), 2: (39,), 3: (39,)}
