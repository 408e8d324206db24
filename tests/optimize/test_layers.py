"""Ranking the layers, and closing in on a version that passes."""

import math

import numpy as np
import onnx
import pytest

import networks
import ortkit
from ortkit.model.source import locate
from ortkit.optimize import layer_times, layers, sensitivity
from ortkit.optimize.layer_times import Times, measure
from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.passes.float16 import Float16
from ortkit.rewrite.precision import Form
from ortkit.rewrite.working import WorkingModel


def test_blocks_that_overlap_are_joined():
    assert layers.in_blocks("abcde", ["bcx", "ce"]) == [("a",), ("b", "c", "e"), ("d",)]


def test_a_finer_form_comes_before_float32_unless_it_is_a_poor_bargain():
    forms = {
        "a": [Form("fixed", 10), Form("by row", 2, cost=0.2)],
        "b": [Form("fixed", 5), Form("by row", 4.9, cost=0.5)],
        "c": [Form("fixed", 100)],
    }
    matter, savings = {"a": 1, "b": 1, "c": 0.01}, dict.fromkeys("abc", 1 / 3)
    steps = layers.rank(["a", "b", "c"], forms, matter, savings)
    assert [each.forms for each in steps] == [{"a": 1}, {"b": None}, {"a": None}, {"c": None}]
    assert layers.after("abc", steps[:2]) == {"a": 1, "c": 0}


def trials(estimated, true, allowed):
    """The counts of steps that were tried, each with whether it passed."""
    steps, tried = [layers.Step({}, each, 1 / len(true)) for each in estimated], {}

    def excess_after(count):
        tried[count] = sum(true[count:]) <= allowed
        return sum(true[count:]) / allowed

    assert layers.close_in(steps, sum(true) / allowed, excess_after, lambda _: True)
    return tried


@pytest.mark.parametrize("share", [0.9, 0.5, 0.2, 0.05])
def test_good_estimates_find_nearly_the_fewest_steps_in_two_trials(share):
    errors = [0.9**each for each in range(60)]
    tried = trials(errors, errors, sum(errors) * share)
    assert len(tried) <= 2
    assert min(n for n, passes in tried.items() if passes) <= math.log(share, 0.9) + 3


@pytest.mark.parametrize("culprit", [0, 10, 30, 50])
def test_a_harmful_layer_that_the_estimates_miss_is_still_left(culprit):
    true = [0.001] * culprit + [1.2] + [0.001] * (59 - culprit)
    assert any(trials([0.9**each for each in range(60)], true, 1).values())


def test_a_version_that_passes_by_far_is_not_where_the_search_ends():
    """The estimates are too low for the first layers, as they are where errors feed each other."""
    estimated = [0.9**each for each in range(60)]
    true = [each * 30 if number < 12 else each for number, each in enumerate(estimated)]
    tried = trials(estimated, true, sum(true[12:]) * 1.2)
    assert min(n for n, passes in tried.items() if passes) <= 15


def test_a_near_miss_tries_the_cheap_finer_forms_before_float32():
    steps = [layers.Step({"a": 1}, 1, 0.02), *(layers.Step({n: None}, 2, 0.3) for n in "bcd")]
    tried = []
    layers.close_in(steps, 2, lambda count: tried.append(count) or 0.9, lambda _: True)
    assert tried == [1]


def test_a_second_near_miss_tries_the_other_cheap_steps_before_a_costly_one():
    steps = [layers.Step({"a": 1}, 1, 0.02), layers.Step({"b": None}, 0.5, 0.01)]
    steps += [layers.Step({name: None}, 2, 0.3) for name in "cde"]
    tried = []
    layers.close_in(steps, 2, lambda n: tried.append(n) or (1.2 if n < 2 else 0.9), lambda _: True)
    assert tried == [1, 2]


def test_refusals_do_not_send_the_search_far_beyond_the_layers_that_cause_them():
    errors = [10.0**-each for each in range(7)] + [1e-9] * 70
    steps, tried = [layers.Step({}, each, 1 / 77) for each in errors], []

    def excess_after(count):
        tried.append(count)
        return math.inf if count < 7 else 0.9

    layers.close_in(steps, math.inf, excess_after, lambda _: True)
    assert tried == list(range(1, 8))


def test_sensitivity_sees_through_a_stream_and_into_a_branch(engine, tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1, 64] x, bool on) => (float[1, 64] y) {
            faint = MatMul(x, small)  stream = Add(x, faint)
            y = If(on) <then_branch = t () => (float[1, 64] taken) { taken = MatMul(stream, w) },
                        else_branch = e () => (float[1, 64] other) { other = MatMul(x, w) }> }""")
    matrix = np.random.default_rng(0).normal(0, 1 / 8, (64, 64)).astype(np.float32)
    for name, array in {"small": matrix / 10, "w": matrix}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    names = {"faint": 1e-4, "taken": 1e-5, "other": 1e-4}
    model = WorkingModel.copy_of(locate(proto), tmp_path)
    session = engine.session(sensitivity.with_noise(model, names).source, provider="cpu")
    requests = [each | {"on": np.array(True)} for each in networks.samples(8)]
    found = sensitivity.measure(session, names, requests, ["y"], math.inf)
    assert 50 < found["taken"] / found["faint"] < 200
    assert found["faint"] < found["other"] < found["taken"]


def test_the_layers_that_overflow_float16_have_the_most_error(engine, tmp_path):
    proto = networks.mlp((64,) * 7)
    for weight in proto.graph.initializer:
        gain = np.float32({"w3": 1.2e5, "w4": 1e-5}.get(weight.name, 1))
        weight.raw_data = (onnx.numpy_helper.to_array(weight) * gain).tobytes()
    next(each for each in proto.graph.node if each.output == ["tanh3"]).op_type = "Relu"
    half = Float16(
        WorkingModel.copy_of(locate(proto), tmp_path),
        run=lambda each: map(engine.session(each.source, provider="cpu").run, networks.samples(8)),
    )
    assert [e for e in half.layers if half.forms(e)[0].noise > 1e-6] == ["product3", "product4"]


def test_the_profile_finds_each_layer_on_both_sides(engine, tmp_path):
    model = WorkingModel.copy_of(locate(networks.convnet()), tmp_path)
    images = networks.samples(4, (16, 3, 8, 8))
    int8 = Int8(model, lambda each: map(engine.session(each.source, provider="cpu").run, images))
    names, options = list(int8.layers), ortkit.Options(provider="cpu")
    for version in (model, int8.apply(dict.fromkeys(names, 0)), Float16(model).apply(names)):
        times = measure(engine, options, images[0], names, model, version)
        assert [name for name in names if times[name] > 0] == names


@pytest.mark.parametrize(
    ("after", "slower"),
    [((2, 20, 1), ["b", "c"]), ((2, 10.5, 1), []), ((10, 20, 1), [])],
    ids=["clearly", "by chance", "with no gain elsewhere"],
)
def test_a_block_is_left_if_it_is_slower(after, slower):
    times = dict(zip("abc", map(Times, (10, 10, 1), after), strict=True))
    assert layer_times.slower(["a", "bc"], times) == slower


def test_nothing_is_slower_where_only_tables_can_change():
    assert layer_times.slower([], {"table": Times(1, 2)}) == []
