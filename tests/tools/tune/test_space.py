"""What is searched, and what is checked, for real models."""

import numpy as np
import pytest

import graphs
import ortkit
import plugins
from graphs import node, tensor
from ortkit._util.workers import TaskFailed
from ortkit.bench.demo import demo_model
from ortkit.measure.judge import Standard
from ortkit.model.source import locate
from ortkit.plugin import TuningChoice
from ortkit.samples import InputFlags
from ortkit.tools.tune import space, worker_tasks
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.space import (
    DeviceKind,
    describe_change,
    find_device_kinds,
    providers_to_search,
)
from ortkit.tools.tune.worker_tasks import Example, Reference

CPU = ortkit.Options(provider="cpu", intra_threads=8, inter_threads=1)
THROUGHPUT = Goal(objective="throughput")
MIXED = InputFlags(dims=["sequence_length=8,16"])


@pytest.fixture(autouse=True)
def _eight_cores(monkeypatch):
    monkeypatch.setattr(space, "usable_cores", lambda: 8)


def reference_of(model=None, goal=None, flags=None):
    source = locate(model) if model else demo_model()
    return Reference(source, ortkit.Options(provider="cpu"), flags or InputFlags(), goal or Goal())


def neighbours(goal=None, best=CPU, kinds=(), model=None, flags=None):
    goal = goal or Goal()
    found = space.Space(
        goal, reference_of(model, goal, flags), kinds, 32 if goal.serves_many else 1
    )
    return {describe_change(change): options for change, options in found.neighbours(best)}


def test_one_caller_gets_no_pool_and_keeps_every_shape():
    found = neighbours()
    wanted = {"fuse=on", "intra_threads=1", "spin=off", "optimization=basic", "mem_arena=off"}
    assert wanted <= found.keys()
    assert all(
        (each.pool_size, each.batching, each.dims) == (1, None, {}) for each in found.values()
    )


def test_many_callers_get_pools_and_padding_along_the_dims_that_vary():
    found = neighbours(THROUGHPUT, flags=MIXED)
    assert list(found)[:2] == ["pool_size=8", "pool_size=4"]
    padded = found["max_batch=8 pad=sequence_length:0"]
    assert padded.batching == ortkit.Batching(pad={"sequence_length": 0})
    larger = neighbours(THROUGHPUT, padded, flags=MIXED)["max_batch=16 pad=sequence_length:0"]
    assert larger.batching.verify


def test_dims_are_fixed_only_when_asked_and_only_those_that_do_not_vary():
    found = neighbours(Goal(fix_dims=True), flags=MIXED).values()
    assert [each.dims for each in found if each.dims] == [{"batch_size": 1}]


def test_a_model_with_a_fixed_batch_is_not_batched():
    found = neighbours(THROUGHPUT, model=graphs.double((1, 4))).values()
    assert not any(each.batching for each in found)


def test_each_provider_gets_its_own_choices_and_none_of_the_last_ones():
    choices = [TuningChoice({"provider_options": {"b": 2}}), TuningChoice({"dims": {"n": 1}})]
    kinds = [
        DeviceKind(["gpu", "gpu:1"], choices),
        DeviceKind(["cpu"], [TuningChoice({"spin": True})]),
    ]
    best = CPU.replace(provider="gpu", pinned=True, provider_options={"a": 1})
    found = neighbours(THROUGHPUT, best, kinds)
    assert found["provider=cpu"] == CPU
    assert found["b=2"].provider_options == {"a": 1, "b": 2}
    assert found["devices=gpu,gpu:1"].devices == ("gpu", "gpu:1")
    assert not {"spin=on", "dims=n:1"} & found.keys()


def test_a_random_model_is_tuned_only_in_ways_that_cannot_change_its_answers():
    noise = [node("RandomNormalLike", ["x"], ["y"])]
    model = graphs.model(noise, [tensor("x", ["n", 4])], [tensor("y", ["n", 4])])
    assert reference_of(model).random == {"y"}
    found = neighbours(THROUGHPUT, model=model, kinds=[DeviceKind(["gpu"], [])])
    assert {"pool_size=8", "spin=off"} <= found.keys()
    assert not any(name.startswith(("fuse", "provider", "optim", "max_batch")) for name in found)


def test_the_runtimes_own_settings_are_not_tried_on_a_provider_with_an_sdk():
    kinds = [DeviceKind(["sdk"], [], compiles=True), DeviceKind(["cpu"], [])]
    of_the_runtime = {"spin=off", "mem_arena=off", "optimization=basic", "inter_threads=2"}
    assert of_the_runtime <= neighbours(kinds=kinds).keys()
    found = neighbours(best=CPU.replace(provider="sdk"), kinds=kinds)
    assert "intra_threads=4" in found
    assert of_the_runtime.isdisjoint(found)


def test_a_fault_that_only_padding_shows_is_found():
    def scaled_by(factor):
        inputs = [tensor("x", ["batch", "length"]), tensor("mask", ["batch", "length"])]
        nodes = [node("Mul", ["x", factor], ["y"])]
        return graphs.model(
            nodes, inputs, [tensor("y", ["batch", "length"])], {"one": np.float32(1)}
        )

    reference = reference_of(scaled_by("mask"))
    reference.model = locate(scaled_by("one"))  # which ignores its mask
    worker_tasks.load(reference, ortkit.Options(provider="cpu"), 1)
    try:
        worker_tasks.check(Standard(is_exact=True), with_variations=False)
        with pytest.raises(TaskFailed, match=r"on other shapes or masks.* 'y' differs"):
            worker_tasks.check(Standard(is_exact=True), with_variations=True)
    finally:
        worker_tasks.unload()


def test_named_providers_limit_the_search():
    assert providers_to_search(ortkit.Options(provider="cuda:1,cpu")) == {
        "cuda:1": True,
        "cpu": True,
    }
    assert providers_to_search(ortkit.Options()).items() >= {"cpu": False, "cuda": False}.items()
    assert find_device_kinds("cpu", named=False) == [DeviceKind(["cpu"], [])]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([{"spin": True}], "must return a list of TuningChoices"),
        ([TuningChoice({"spinn": True})], "bad choice.*Did you mean 'spin'"),
        ([TuningChoice("spin")], "bad choice"),
    ],
)
def test_a_bad_choice_is_blamed_on_its_plugin(choices, message):
    def ortkit_tuning_choices():
        return choices

    engine = ortkit.Engine(providers={"test": plugins.plugin(ortkit_tuning_choices)})
    with pytest.raises(ortkit.ProviderError, match=message):
        engine.device("test")._provider.tuning_choices(0)


def test_fixed_dims_excuse_a_candidate_only_from_the_sizes_that_they_rule_out():
    reference = reference_of()
    fixed = ortkit.Options(provider="cpu", dims={"batch_size": 1, "sequence_length": 32})
    worker_tasks.load(reference, fixed, 1)
    worker_tasks.check(Standard(is_exact=True), with_variations=True)
    worker_tasks.unload()

    reference.variations = [
        Example(feeds, {name: value + 1 for name, value in outputs.items()})
        for feeds, outputs in reference.variations
    ]
    worker_tasks.load(reference, fixed, 1)
    with pytest.raises(TaskFailed, match=r"on other shapes or masks"):
        worker_tasks.check(Standard(is_exact=True), with_variations=True)
    worker_tasks.unload()
