from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphs
import ortkit
from graphs import node, tensor
from ortkit.bench import budget
from ortkit.bench.demo import demo_model
from ortkit.bench.runner import Benchmark
from ortkit.bench.settings import Settings
from ortkit.model.source import locate
from ortkit.samples import InputFlags, NotApplicable


def bench(model, *scenarios, options=None, **settings):
    settings = Settings(scenarios or ("all",), **{"iterations": 2, "warmup": 0} | settings)
    options = options or ortkit.Options()
    return Benchmark(options, InputFlags(), settings).run(locate(model))


def cases(report):
    return [(result.scenario, result.case, result.path) for result in report.results]


def skips(report):
    return {(skip.scenario, skip.part): skip.reason for skip in report.skipped}


def finding(report, scenario):
    [found] = [finding for finding in report.findings if finding.scenario == scenario]
    return found


def spy(monkeypatch, log, owner):
    original = owner.run

    def run(self, *args, **kwargs):
        log[owner.__name__] += 1
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, "run", run)


def first_column(sign=1):
    """Scores each row by its first value, so that shortening the row changes nothing."""
    nodes = [node("Gather", ["x", "zero"], ["first"], axis=1), node("Mul", ["first", "by"], ["y"])]
    weights = {"zero": np.int64(0), "by": np.float32(sign)}
    return graphs.model(
        nodes, [tensor("x", ["batch", "length"])], [tensor("y", ["batch"])], weights
    )


def one_row_only():
    nodes = [node("Reshape", ["x", "shape"], ["y"])]
    weights = {"shape": np.int64([1, 4])}
    return graphs.model(nodes, [tensor("x", ["batch", 4])], [tensor("y", [1, 4])], weights)


def test_every_scenario_applies_to_the_demo():
    report = bench(demo_model(), iterations=3)
    paths = ("end_to_end", "compute")
    assert cases(report) == [
        *(("single", "batch=1", path) for path in paths),
        *(("batch", f"batch={size}", path) for size in (4, 8, 16) for path in paths),
        *(("coarse", case, "end_to_end") for case in ("full", "cascade")),
        *(("scratchpad", case, "end_to_end") for case in ("run", "scratchpad")),
    ]
    assert [result.items for result in report.results] == [1, 1, 4, 4, 8, 8, 16, 16, 77, 77, 8, 8]
    assert {len(result.samples_ms) for result in report.results} == {3}
    assert report.complete
    assert not report.skipped
    assert finding(report, "scratchpad").values["outputs"] == "match"
    assert "generated inputs" in finding(report, "coarse").summary
    plain, padded = report.results[-2:]
    assert padded.allocated_bytes < 8 * 32 * 32 * 4 <= plain.allocated_bytes


def test_the_demo_is_the_same_every_time():
    assert demo_model().sha256() == demo_model().sha256()


def test_one_caller_times_the_session_and_its_binding(monkeypatch):
    log = Counter()
    for owner in (ortkit.Session, ortkit.Binding, ortkit.Pool):
        spy(monkeypatch, log, owner)
    bench(graphs.double(), "single", iterations=40)
    assert log["Pool"] == 0
    assert min(log["Session"], log["Binding"]) >= 40


@pytest.mark.parametrize(("pool_size", "callers"), [(2, None), (1, 3), (2, 1)])
def test_more_workers_or_callers_go_through_the_pool(monkeypatch, pool_size, callers):
    log = Counter()
    spy(monkeypatch, log, ortkit.Pool)
    options = ortkit.Options(pool_size=pool_size)
    report = bench(first_column(), options=options, callers=callers, iterations=7)
    assert log["Pool"] >= 7 * 6
    assert [result.iterations for result in report.results] == [7] * 12
    assert report.options["pool_size"] == pool_size
    assert report.settings["callers"] == (callers or pool_size)


@pytest.mark.parametrize("model", [graphs.double((1, 4)), one_row_only()])
def test_a_model_that_takes_one_item_skips_the_batched_scenarios(model):
    report = bench(model)
    assert set(skips(report)) == {("batch", None), ("coarse", None)}
    assert {result.items for result in report.results} == {1}
    assert any("scratchpad ran at batch=1" in warning for warning in report.warnings)
    with pytest.raises(NotApplicable, match="batch scenario cannot apply"):
        bench(model, "batch")


def test_a_batch_size_that_fails_is_skipped_alone():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["up_to_eight", "shape"], ["seen"]),
        node("ReduceSum", ["seen"], ["y"]),
    ]
    weights = {"up_to_eight": np.ones(9, np.float32)}
    model = graphs.model(nodes, [tensor("x", ["batch", 4])], [tensor("y", [1])], weights)
    report = bench(model, "batch")
    assert {result.items for result in report.results} == {4, 8}
    assert "fails on 16 items" in skips(report)["batch", "batch=16"]


def test_strings_skip_only_the_compute_path():
    report = bench(graphs.unary("Identity", ("batch", 2), object))
    assert "text" in skips(report)["single", "compute"]
    assert {scenario for scenario, _, _ in cases(report)} == {"single", "batch", "scratchpad"}
    assert finding(report, "scratchpad").values["outputs"] == "match"


def test_a_sequence_output_skips_only_the_compute_path():
    output = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    nodes = [node("SequenceConstruct", ["x", "x"], ["y"])]
    report = bench(graphs.model(nodes, [tensor("x", ["batch", "length"])], [output]))
    assert "sequence" in skips(report)["batch", "compute"]
    assert "no score" in skips(report)["coarse", None]
    assert finding(report, "scratchpad").values["outputs"] == "match"


def test_a_random_model_is_not_called_wrong():
    report = bench(graphs.unary("RandomNormalLike"), "scratchpad")
    assert finding(report, "scratchpad").values["outputs"] == "random"
    assert not report.failed


def test_a_scratchpad_that_returns_stale_outputs_is_caught(monkeypatch):
    original, last = ortkit.Scratchpad.run, {}

    def one_run_behind(self, feeds):
        fresh = {name: value.copy() for name, value in original(self, feeds).items()}
        stale = dict(last) or fresh
        last.update(fresh)
        return stale

    monkeypatch.setattr(ortkit.Scratchpad, "run", one_run_behind)
    report = bench(graphs.double(), "scratchpad")
    assert finding(report, "scratchpad").values["outputs"] == "mismatch"
    assert report.failed


def test_a_cheap_stage_that_loses_nothing_agrees_fully():
    values = finding(bench(first_column(), "coarse", candidates=20, keep=5), "coarse").values
    assert (values["agreement"], values["same_best"], values["keep"]) == (1, True, 5)


def test_a_coarse_model_that_ranks_backwards_agrees_on_nothing(tmp_path):
    backwards = graphs.save(first_column(sign=-1), tmp_path / "backwards.onnx")
    report = bench(first_column(), "coarse", candidates=20, keep=5, coarse_model=str(backwards))
    values = finding(report, "coarse").values
    assert (values["agreement"], values["same_best"]) == (0, False)


def test_equal_scores_are_not_reported_as_agreement():
    assert finding(bench(first_column(sign=0), "coarse"), "coarse").values["agreement"] is None


def test_coarse_names_the_flag_when_nothing_can_be_shortened():
    assert "--coarse-model" in skips(bench(graphs.double()))["coarse", None]


def test_default_cases_that_take_too_long_are_skipped_until_asked_for(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_SCENARIO_SECONDS", 0)
    report = bench(first_column())
    assert {scenario for scenario, _, _ in cases(report)} == {"single"}
    assert "--batch-sizes" in skips(report)["batch", None]
    assert "--candidates" in skips(report)["coarse", None]
    assert "--scenario scratchpad" in skips(report)["scratchpad", None]
    assert set(skips(bench(first_column(), batch_sizes=(4,), candidates=20))) == {
        ("scratchpad", None)
    }
    assert len(bench(first_column(), "scratchpad").results) == 2
