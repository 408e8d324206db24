import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import encoders
import graphs
import ortkit
import profiles
from graphs import node, tensor
from ortkit.bench.settings import Settings
from ortkit.model.source import locate
from ortkit.runtime import NativeSession
from ortkit.runtime.profiler import Event, NodeCall
from ortkit.samples import InputFlags
from ortkit.tools.profile import copies
from ortkit.tools.profile.recording import SpanPair
from ortkit.tools.profile.runner import Profiler
from ortkit.tools.profile.summary import summed_up
from ortkit.tools.profile.timeline import Interval, whole_runs
from ortkit.tools.profile.trace import trace_json
from plugins import installer
from profiles import X, Y, chain, loop, looping

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
AWKWARD_NAMES = ['say "so"', "a\\n\\u0041\\", "two\nlines\r\n]", "入\x01", '","args" : {}},']


@pytest.fixture
def profile(tmp_path):
    """Gives the report, once its figures are seen to agree with each other and with the trace."""

    def run(model, iterations=2, warmup=1, **options):
        settings = Settings(iterations=iterations, warmup=warmup)
        options = ortkit.Options(**{"provider": "cpu", "intra_threads": 1, **options})
        profiler = Profiler(options, InputFlags(), settings)
        report = profiler.run(locate(model), tmp_path)
        (trace := tmp_path / "trace").write_text(trace_json(profiler.runs, "test"))
        calls = sum(each.calls for each in report.nodes)
        assert len(profiles.slices(trace)) == round(report.runs * (1 + calls))
        nodes_ms = sum(each.ms for each in report.nodes)
        assert sum(each.ms for each in report.operators) == pytest.approx(nodes_ms)
        assert 0 <= report.accounted <= 1
        if options.inter_threads is None:  # or nodes overlap
            assert nodes_ms == pytest.approx(report.accounted * report.run_ms)
        return report

    return run


def calls_of(report):
    found = {(*each.inside, each.name): each.calls for each in report.nodes}
    assert len(found) == len(report.nodes)
    return found


def test_time_by_node_and_by_operator(profile):
    report = profile(chain(("Abs", "first"), ("Sin", ""), ("Abs", "last")), iterations=5, warmup=3)
    assert (report.complete, report.runs, report.dispatch_only) == (True, 5, False)
    assert calls_of(report) == {("first",): 1, ("Sin_1",): 1, ("last",): 1}
    assert {(n.provider, n.fell_back, n.input_shapes) for n in report.nodes} == {
        ("cpu", False, ((3, 4, 4),))
    }
    assert {(o.op_type, o.nodes, o.calls) for o in report.operators} == {
        ("Abs", 2, 2),
        ("Sin", 1, 1),
    }
    for rows in (report.nodes, report.operators):
        assert [row.ms for row in rows] == sorted((row.ms for row in rows), reverse=True)
        assert sum(row.share for row in rows) == pytest.approx(1)
    assert report.slowdown.low <= report.slowdown.value <= report.slowdown.high


def test_the_graph_is_the_optimised_one(profile):
    model = chain(("Identity", "idle"), ("Abs", "busy"))
    assert calls_of(profile(model)) == {("busy",): 1}
    assert calls_of(profile(model, optimization="none")) == {("idle",): 1, ("busy",): 1}


def test_a_fused_graph_is_profiled_as_fused(profile):
    report = profile(encoders.encoder(), fuse=True)
    calls = {operator.op_type: operator.calls for operator in report.operators}
    assert (calls["MultiHeadAttention"], calls.get("Softmax")) == (2, None)


def test_nested_loops_count_each_call_once(profile):
    inner = loop([node("Sin", ["y_out_in"], ["y_out_out"], name="twin")], "a", "y_out")
    outer = loop([node("Sin", ["y_in"], ["a"], name="twin"), inner], "x", "y", name="outer")
    assert calls_of(profile(looping([outer], 3))) == {
        ("outer",): 1,
        ("outer", "Identity_0"): 3,
        ("outer", "twin"): 3,
        ("outer", "Loop_2"): 3,
        ("outer", "Loop_2", "Identity_0"): 9,
        ("outer", "Loop_2", "twin"): 9,
    }


def test_a_scan_and_the_branch_that_is_taken(profile):
    def body(op_type, source, inputs=()):
        nodes = [node(op_type, [source], [op_type], name=op_type.lower())]
        return helper.make_graph(nodes, op_type, inputs, [tensor(op_type, None)])

    rows = body("Abs", "row", [tensor("row", [4, 4])])
    nodes = [
        node("Scan", ["x"], ["a"], name="scan", body=rows, num_scan_inputs=1),
        node("ReduceMax", ["a"], ["most"], name="max", keepdims=0),
        node("Less", ["most", "zero"], ["never"], name="less"),
        node("If", ["never"], ["y"], then_branch=body("Sin", "a"), else_branch=body("Cos", "a")),
    ]
    calls = calls_of(profile(graphs.model(nodes, [X], [Y], {"zero": np.float32(0)})))
    assert {key: count for key, count in calls.items() if key[1:]} == {
        ("scan", "abs"): 3,
        ("If_3", "cos"): 1,
    }


def test_names_come_back_as_they_are(profile):
    report = profile(chain(*(("Sin", name) for name in AWKWARD_NAMES)))
    assert {each.name for each in report.nodes} == set(AWKWARD_NAMES)


def test_a_name_that_an_unnamed_node_would_get(profile):
    report = profile(chain(("Sin", "Sin_1"), ("Sin", "")))
    assert [(each.name, each.calls) for each in report.nodes] == [("Sin_1", 1)] * 2


def test_nodes_that_run_in_parallel(profile):
    loops = [loop([node("Sin", [f"{n}_in"], [f"{n}_out"])], "x", n, name=n) for n in "ab"]
    model = looping([*loops, node("Add", ["a", "b"], ["y"], name="add")], 20)
    assert calls_of(profile(model, inter_threads=2)) == {
        **{(name,): 1 for name in ("a", "b", "add")},
        **{(name, inner): 20 for name in "ab" for inner in ("Identity_0", "Sin_1")},
    }


def test_a_model_cut_around_a_python_kernel(profile, tmp_path, monkeypatch):
    installer(tmp_path, monkeypatch, "ortkit.extensions")("kernels", profiles.kernel_plugin())
    report = profile(profiles.around_a_kernel())
    assert calls_of(report) == {("piece 1", "Abs_0"): 1, ("mine",): 1, ("piece 2", "Abs_0"): 1}
    (kernel,) = (each for each in report.nodes if each.name == "mine")
    assert (kernel.op_type, kernel.provider, kernel.fell_back) == ("Mine", "python", False)


def test_an_ort_file(profile, tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(chain(("Sin", "only")).SerializeToString(), settings)
    assert calls_of(profile(tmp_path / "model.ort")) == {("only",): 1}


def test_a_model_without_nodes_says_so(profile):
    report = profile(graphs.model([], [X], [X]))
    assert (report.nodes, report.accounted) == ((), 0)
    assert "No node ran" in report.warnings[0]


def test_options_for_a_pool_profile_one_worker_with_its_threads(profile, engine):
    options = {"pool_size": 2, "intra_threads": None}
    report = profile(graphs.double(), **options)
    with engine.pool(graphs.double(), provider="cpu", **options) as pool:
        assert report.options["intra_threads"] == pool.options.intra_threads
    assert "one of its workers" in report.warnings[0]


@pytest.mark.parametrize(
    ("op_type", "is_compiled"),
    [("DmlFusedNode_0_0", True), ("OpenVINO-EP-subgraph_2", True), ("ReduceL2", False)],
)
def test_a_compiled_subgraph_is_pointed_out(profile, op_type, is_compiled):
    """The types are those that DirectML and OpenVINO really give."""
    begun = replace(profile(graphs.double()), provider="device", warnings=())
    run, call = Interval(0, 100), NodeCall("node", 0, op_type, "device", (), 0)
    runs = whole_runs([run], [([Event(10, 90, 1, call), Event(5, 95, 1, None)], None)], {})
    report = summed_up(begun, [SpanPair([run], [run])], runs)
    assert report.accounted == pytest.approx(0.8)
    assert [op_type in warning for warning in report.warnings] == [True] * is_compiled


def test_a_copy_is_averaged_over_the_runs_and_named_from_the_graph(profile, engine, tmp_path):
    """The CPU makes no copies, so their events are written down."""
    spans, call = (
        [Interval(0, 100), Interval(200, 300)],
        NodeCall("move", 0, "MemcpyToHost", "device", (), 192),
    )
    events = [Event(at + 10, at + 90, 1, each) for at, _ in spans for each in (call, None)]
    runs = whole_runs(spans, [(events, None)], {})
    model = chain(("Abs", "before"), ("MemcpyToHost", "move"), ("Neg", ""))
    [copy] = copies.find_copies(runs, [model.graph])
    assert (copy.direction, copy.bytes, copy.ms) == ("to_host", 192, pytest.approx(80e-6))
    assert (copy.value, copy.producer, copy.consumers) == ("v2", "before", ("unnamed Neg",))

    report, options = profile(graphs.double()), ortkit.Options(provider="cpu")
    named = partial(copies.named, report, runs, engine, locate(graphs.double()), options)
    assert [each.value for each in named(tmp_path).copies] == [None]  # its graph has no such node
    assert "values are unknown" in named(tmp_path / "missing").warnings[-1]


def test_later_sessions_are_not_profiled(profile, engine):
    profile(graphs.double())
    assert type(engine.session(graphs.double())._model.native) is NativeSession


@pytest.fixture
def tamper(monkeypatch):
    """Changes the profile's lines before they are read."""

    def patch(change):
        original = Path.open

        def open_changed(path, *arguments, **keywords):
            if path.suffix == ".json":
                with original(path, "r+b") as file:
                    lines = change(file.readlines())
                    file.seek(0)
                    file.writelines(lines)
                    file.truncate()
            return original(path, *arguments, **keywords)

        monkeypatch.setattr(Path, "open", open_changed)

    return patch


def test_a_profile_cut_short_by_a_full_disk_is_an_error(profile, tamper):
    tamper(lambda lines: lines[:-2])
    with pytest.raises(ortkit.RunError, match=r"cut short.*has room"):
        profile(graphs.double())


def test_a_run_whose_end_was_not_recorded_is_left_out(profile, tamper):
    def without_the_last_end(lines):
        last = max(index for index, line in enumerate(lines) if b'"model_run"' in line)
        return lines[:last] + lines[last + 1 :]

    tamper(without_the_last_end)
    report = profile(graphs.double(), iterations=3)
    assert (report.runs, report.nodes[0].calls) == (2, 1)
    assert "only the first 2 of 3 runs count" in " ".join(report.warnings)


def test_no_whole_run_is_an_error(profile, tamper):
    tamper(lambda lines: [line for line in lines if b'"model_run"' not in line])
    with pytest.raises(ortkit.RunError, match="Lower --warmup"):
        profile(graphs.double())


@pytest.mark.webgpu
def test_an_operator_that_the_provider_lacks_and_the_copies_around_it(profile):
    report = profile(chain(("Abs", "before"), ("Det", "lacking"), ("Neg", "")), provider="webgpu")
    assert [each.name for each in report.nodes if each.fell_back] == ["lacking"]
    assert {(c.value, c.direction, c.bytes, c.producer, c.consumers) for c in report.copies} == {
        ("v1", "to_host", 192, "before", ("lacking",)),
        ("v2", "to_device", 12, "lacking", ("unnamed Neg",)),
    }
    assert report.dispatch_only
    assert "not the device's work" in " ".join(report.warnings)


@pytest.mark.webgpu
def test_copies_in_bodies_are_told_apart(profile):
    def lacking(name, source):
        values = [f"{name}_{each}" for each in ("in", "abs", "soft", "out")]
        types = ("Abs", "Softsign", "Neg")
        nodes = [node(each, [values[i]], [values[i + 1]]) for i, each in enumerate(types)]
        return loop(nodes, source, name, name=name)

    report = profile(looping([lacking("a", "x"), lacking("y", "a")], 2), provider="webgpu")
    assert {(c.inside, c.value, c.direction, c.bytes) for c in report.copies if c.inside} == {
        ((name,), f"{name}_{value}", direction, 2 * 192)
        for name in "ay"
        for value, direction in (("abs", "to_host"), ("soft", "to_device"))
    }


@pytest.mark.webgpu
def test_copies_are_still_listed_where_the_graph_cannot_be_saved(tmp_path):
    def progress(stage, done):
        if stage == "naming the copies":
            folder.rename(tmp_path / "moved")

    (folder := tmp_path / "scratch").mkdir()
    options, settings = ortkit.Options(provider="webgpu"), Settings(iterations=1)
    model = locate(chain(("Abs", ""), ("Det", "")))
    report = Profiler(options, InputFlags(), settings, progress=progress).run(model, folder)
    assert [(c.direction, c.bytes, c.value) for c in report.copies] == [("to_host", 192, None)]
    assert "values are unknown" in report.warnings[-1]


@pytest.mark.webgpu
@pytest.mark.download
def test_minilm_computes_its_positions_and_mask_on_the_cpu(profile, hub_model):
    report = profile(hub_model(MINILM), iterations=1, provider="webgpu")
    assert sum(each.fell_back for each in report.nodes) == report.placement["cpu"] > 0
    cast = next(copy for copy in report.copies if copy.producer == "/Cast")
    assert (cast.value, cast.direction) == ("/Cast_output_0", "to_device")


def shape_of(value, where=""):
    if isinstance(value, dict) and where not in (".placement", ".fallbacks"):
        return {pair for key, item in value.items() for pair in shape_of(item, f"{where}.{key}")}
    if isinstance(value, list):
        return {pair for item in value for pair in shape_of(item, f"{where}[]")}
    return {(where, type(value))}


@pytest.mark.webgpu
def test_a_report_still_has_every_key_and_type_of_the_stored_sample(profile):
    """Never edit the sample to make this pass: people have reports like it on disk."""
    stored = json.loads((Path(__file__).parents[2] / "stored/profile-v1.json").read_text())
    model = chain(("Abs", "before"), ("Det", "lacking"), ("Neg", "after"))
    today = json.loads(profile(model, iterations=3, provider="webgpu").to_json())
    assert shape_of(stored) <= shape_of(today | {"command": ""})
