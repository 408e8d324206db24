"""`ortkit compare --locate`, on planted faults and on a real one."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import encoders
import faulty
import graphs
import networks
import ortkit
import plugins
from faulty import spoil, spoil_fusion
from graphs import node, tensor
from ortkit.model.source import locate as find_model
from ortkit.plugin import SessionConfig
from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.passes import Job, int8
from ortkit.rewrite.passes.float16 import Float16
from ortkit.rewrite.saving import save
from ortkit.rewrite.working import WorkingModel
from ortkit.session.plan import plan_load
from ortkit.session.variants import fused_graph

QUICK = ("--locate", "--intra-threads=1", "--warmup=1")
SMALL = (8, 8, 8, 8)


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Compares a model on the CPU and on a provider with the faults that `plant` gives it."""
    install = plugins.installer(tmp_path, monkeypatch, "ortkit.providers")
    install("faulty_plugin", "from faulty import ortkit_compile, ortkit_provider_info", "faulty")

    def run(model, plant, *flags, status=0, **feeds):
        monkeypatch.setattr(faulty, "plant", plant)
        if feeds:
            np.savez(tmp_path / "feeds.npz", **feeds)
            flags += ("--inputs", tmp_path / "feeds.npz")
        file = graphs.save(model, tmp_path / "model.onnx")
        ran = cli("compare", file, "--provider-a=cpu", "--provider-b=faulty", *QUICK, *flags)
        assert ran.status == status, ran.err
        return ran

    return run


def named(report, *more):
    return sorted(tuple(each[key] for key in ("node", *more)) for each in report["causes"])


def chain(*steps, shape=("n", 4), weights=None, output=None):
    """Each step is an operator and its further inputs. Values are named v0, v1 and so on."""
    nodes = [
        node(op_type, [f"v{n - 1}" if n else "x", *more], [f"v{n}"], f"{op_type.lower()}{n}")
        for n, (op_type, *more) in enumerate(map(str.split, steps))
    ]
    last = tensor(nodes[-1].output[0], *(output or [shape]))
    return graphs.model(nodes, [tensor("x", shape)], [last], weights)


def test_the_wrong_node_is_named_and_saved_and_not_those_that_inherit_its_error(
    run, cli, engine, tmp_path
):
    case = tmp_path / "new" / "case"
    report = run(
        networks.mlp(SMALL), lambda g: spoil(g, "sum1"), "--json", "--save-case", case
    ).json
    assert named(report, "op_type", "kind") == [("sum1", "Add", "wrong")]  # it has no name
    assert report["causes"][0]["max_error"] == pytest.approx(0.5)
    assert (report["located"]["cpu_nodes"], report["rows"]) == (["sum1"], [])

    onnx.checker.check_model(saved := onnx.load(case / "model.onnx"), full_check=True)
    assert [each.op_type for each in saved.graph.node] == ["Add"]
    given, right = (
        numpy_helper.to_array(onnx.load_tensor(case / "test_data_set_0" / f"{stem}_0.pb"))
        for stem in ("input", "output")
    )
    for provider, error in (("cpu", 0), ("faulty", 0.5)):
        found = engine.session(case, provider=provider).run({"product1": given})["sum1"]
        np.testing.assert_allclose(found, right + error, atol=1e-6)


def test_several_faults_are_all_named_but_not_one_that_reaches_no_output(run):
    def plant(graph):
        for name, amount in (("Tanh", 0.01), ("neg1", 3), ("abs4", 1)):
            spoil(graph, name, operand=amount)

    model = chain("Tanh", "Neg", "Sin", "Tanh")
    model.graph.node.extend(
        [
            node("Abs", ["x"], ["a"], "abs4"),
            node("Sub", ["a", "a"], ["nothing"]),
            node("Add", ["v3", "nothing"], ["y"]),
        ]
    )
    model.graph.output[0].name = "y"
    report = run(model, plant, "--json").json
    assert named(report) == [("neg1",), ("tanh0",), ("tanh3",)]
    assert report["causes"][0]["node"] == "neg1"
    assert sorted(report["located"]["cpu_nodes"]) == ["Tanh", "neg1"]


def test_faults_that_show_only_in_a_fusion_are_named_as_groups_beside_a_plain_one(run):
    def plant(graph):
        spoil_fusion(graph, "Neg", "Sin")
        spoil(graph, "tanh3")

    model = chain("Tanh", "Neg", "Sin", "Tanh", "Abs", "Cos", "Neg", "Sin", "Tanh")
    report = run(model, plant, "--json").json
    groups = {}
    for each in report["causes"]:
        groups.setdefault(each["group"], []).append(each["node"])
    assert groups.pop(None) == ["tanh3"]
    assert sorted(groups.values()) == [["neg1", "sin2"], ["neg6", "sin7"]]
    assert report["located"]["cpu_nodes"]


def test_a_fault_that_only_another_sample_shows_is_found_before_the_option_is_given(run):
    def plant(graph):
        spoil(graph, "relu", "Mul", 3)
        spoil(graph, "min", "Mul", 2)

    nodes = [node("Relu", ["x"], ["a"], "relu"), node("Min", ["x", "zero"], ["b"], "min")]
    nodes.append(node("Add", ["a", "b"], ["y"]))
    ports = [tensor("x", [1, 4])], [tensor("y", [1, 4])]
    model = graphs.model(nodes, *ports, {"zero": np.float32(0)})
    report = run(model, plant, "--json", x=np.float32([[1, 2, 3, 4], [-1, -2, -3, -4]])).json
    assert named(report, "sample") == [("min", "row 2"), ("relu", "row 1")]
    assert sorted(report["located"]["cpu_nodes"]) == ["min", "relu"]


def test_no_option_is_given_if_it_does_not_help(cli, tmp_path, run):
    a = graphs.save(chain("Neg", "Sin"), tmp_path / "a.onnx")
    b = graphs.save(chain("Neg", "Cos"), tmp_path / "b.onnx")
    text = cli("compare", a, b, "--provider-a=cpu", "--provider-b=faulty", *QUICK).out
    assert "The cause is node 'cos1' (Cos)." in " ".join(text.split())
    assert text.rstrip().endswith("Moving these nodes to the CPU did not make B agree.")


def test_a_wrong_node_on_weights_is_told_from_the_node_that_reads_it(run):
    model = chain("Mul flipped", "Tanh", weights={"w": np.float32([1, 2, 3, 4])})
    model.graph.node.insert(0, node("Neg", ["w"], ["flipped"], "flip"))
    assert named(run(model, lambda g: spoil(g, "flip"), "--json").json) == [("flip",)]


def test_a_nan_is_traced_to_where_it_first_appears_on_each_side(run):
    model = chain("Abs", "Sqrt", "Tanh")
    report = run(model, lambda g: spoil(g, "abs0", operand=-100), "--json").json
    assert named(report) == [("abs0",)]
    (origin,) = report["located"]["non_finite"]
    assert origin == {"side": "B", "kind": "NaN", "node": "sqrt1", "op_type": "Sqrt"}

    ran = run(chain("Abs", "Exp", "Sin"), lambda g: None, x=np.float32([[1, 2, 3, 400]]))
    text = " ".join(ran.out.split())
    assert "In A, a NaN first appears at node 'sin2' (Sin)." in text
    assert "In B, an infinity first appears at node 'exp1' (Exp)." in text
    assert "There are none" in text


@pytest.mark.parametrize(
    ("weight", "origin"), [(np.nan, ("w", None)), (-1, ("root", "Sqrt"))], ids=["stored", "made"]
)
def test_a_nan_from_a_weight_is_not_blamed_on_the_node_that_reads_it(run, weight, origin):
    model = chain("Mul roots", weights={"w": np.float32([1, weight, 1, 1])})
    model.graph.node.insert(0, node("Sqrt", ["w"], ["roots"], "root"))
    found = run(model, lambda g: None, "--json").json["located"]["non_finite"]
    assert [(each["node"], each["op_type"]) for each in found] == [origin] * 2


def test_a_fault_that_needs_a_free_dim_is_not_blamed_on_the_nodes_before_it(run):
    def plant(graph):
        if graph.input[0].type.tensor_type.shape.dim[0].dim_param:
            spoil(graph, "cos1")

    assert named(run(chain("Neg", "Cos"), plant, "--json").json) == [("cos1",)]


def test_nodes_that_b_refuses_to_run_alone_are_not_called_wrong(run):
    def plant(graph):
        assert len(graph.node) > 1
        spoil(graph, "cos1")

    text = " ".join(run(chain("Neg", "Cos"), plant).out.split())
    assert (text.count("may be wrong in group"), "is wrong" in text) == (2, False)
    assert ("The cause is among" in text, "fused" in text) == (True, False)


def test_a_refused_part_neither_gets_the_blame_nor_ends_the_search(run):
    def plant(graph):
        assert graph.input
        assert graph.node[0].op_type != "Tanh"
        spoil(graph, "mul1")

    model = chain("Neg", "Mul flipped", "Tanh", "Sin", weights={"w": np.float32([1, 2, 3, 4])})
    model.graph.node.insert(0, node("Neg", ["w"], ["flipped"], "flip"))
    assert named(run(model, plant, "--json").json, "kind") == [("mul1", "wrong")]


@pytest.mark.parametrize(
    ("slot", "change"), [(0, np.float32(1)), (1, np.int64(-4)), (1, np.int64([0, -1]))]
)
def test_a_topk_with_wrong_scores_or_impossible_picks_is_not_taken_for_a_tie(run, slot, change):
    def plant(graph):
        top = graph.node[0]
        graph.node.append(node("Add", ["right", "change"], [top.output[slot]]))
        graph.initializer.append(numpy_helper.from_array(change, "change"))
        top.output[slot] = "right"

    nodes = [node("TopK", ["x", "k"], ["scores", "picks"], "top")]
    outputs = [tensor("scores", [2]), tensor("picks", [2], np.int64)]
    model = graphs.model(nodes, [tensor("x", [4])], outputs, {"k": [2]})
    report = run(model, plant, "--json", x=np.float32([1, 1, 0, 0])).json
    assert named(report, "kind") == [("top", "wrong")]


def test_a_file_that_appears_during_the_search_is_not_replaced_by_the_case(run, tmp_path):
    def plant(graph):
        graphs.save(graphs.double(), tmp_path / "case" / "model.onnx")
        spoil(graph, "neg0")

    ran = run(chain("Neg"), plant, "--save-case", tmp_path / "case", status=2)
    assert "no longer empty" in " ".join(ran.err.split())
    assert onnx.load(tmp_path / "case" / "model.onnx") == graphs.double()


def test_random_numbers_are_no_cause_and_hide_none(run):
    model = chain("Add noise", "Tanh", "Neg")
    model.graph.node.insert(0, node("RandomUniformLike", ["x"], ["noise"]))
    assert run(model, lambda g: None, "--json").json["causes"] == []
    assert named(run(model, lambda g: spoil(g, "tanh1"), "--json").json) == [("tanh1",)]


def test_a_near_tie_is_not_taken_for_a_wrong_node(run):
    model = chain("Neg", "Abs", "ArgMax", shape=[4], output=([1], np.int64))
    x = np.float32([1, 1.000001, 0, 0])
    (cause,) = run(model, lambda g: spoil(g, "neg0", "Sub", [2e-6, 0, 0, 0]), "--json", x=x).json[
        "causes"
    ]
    assert (cause["node"], cause["kind"]) == ("neg0", "rounding")
    assert "'argmax2' (ArgMax), which decides a near tie" in cause["note"]

    def pick_last(graph):
        for each in graph.node:
            if each.op_type == "ArgMax":
                each.attribute.append(helper.make_attribute("select_last_index", 1))

    report = run(model, pick_last, "--json", x=np.float32([1, 1, 0, 0])).json
    assert named(report, "kind") == [("argmax2", "tie")]


def test_a_fault_is_followed_into_a_branch_and_into_a_later_iteration(run):
    def branch(*steps):
        nodes = [node(op_type, [a], [b], b) for op_type, a, b in steps]
        return helper.make_graph(nodes, "branch", [], [tensor(steps[-1][2], [1])])

    choose = node(
        "If",
        ["is_late"],
        ["after"],
        "choose",
        then_branch=branch(("Cos", "before", "cos"), ("Neg", "cos", "late")),
        else_branch=branch(("Sin", "before", "early")),
    )
    model = graphs.countdown()
    loop = model.graph.node[0]
    loop.name, body = "repeat", loop.attribute[0].g
    del body.node[1]
    body.node.extend([node("Cast", ["step"], ["is_late"], to=onnx.TensorProto.BOOL), choose])
    report = run(model, lambda g: spoil(g, "cos"), "--json", **graphs.steps(3)).json
    assert named(report, "op_type", "inside") == [("cos", "Cos", "choose")]
    assert report["located"]["cpu_nodes"] == ["repeat"]


def test_values_that_are_not_tensors_and_a_scan_are_searched_too(run):
    step = [node("Add", ["sum", "item"], ["next"], "add"), node("Neg", ["next"], ["out"], "neg")]
    ports = ([tensor(name, [4]) for name in names] for names in (("sum", "item"), ("next", "out")))
    nodes = [
        node("SplitToSequence", ["x"], ["rows"]),
        node("ConcatFromSequence", ["rows"], ["joined"], axis=0),
        node("Scan", ["zeros", "joined"], ["total", "y"], "scan", num_scan_inputs=1),
    ]
    nodes[-1].attribute.append(helper.make_attribute("body", helper.make_graph(step, "b", *ports)))
    ends = [tensor("x", [3, 4])], [tensor("y", [3, 4])]
    model = graphs.model(nodes, *ends, {"zeros": np.zeros(4, np.float32)})
    assert named(run(model, lambda g: spoil(g, "neg"), "--json").json, "inside") == [
        ("neg", "scan")
    ]


@pytest.mark.slow
def test_every_view_shows_the_cause_and_ends_with_the_option(run, tmp_path):
    pytest.importorskip("jinja2")
    pytest.importorskip("matplotlib")
    model, plant = chain("Neg", "Tanh"), lambda g: spoil(g, "tanh1")
    text = run(model, plant, "--html", tmp_path / "page.html").out
    assert text.rstrip().endswith('cpu_nodes = ["tanh1"]')
    markdown = run(model, plant, "--format=markdown").out
    for view in (text, markdown, (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert all(words in view for words in ("tanh1", "is wrong", "cpu_nodes"))


@pytest.fixture
def lowered(cli, engine, tmp_path):
    """Compares a model with what a pass makes of all its layers."""

    def compare(model, make_pass, samples):
        a, b, folder = graphs.save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx", tmp_path / "w"
        folder.mkdir()

        def run_samples(version):
            return map(engine.session(version.source, provider="cpu").run, samples)

        rewrite = make_pass(WorkingModel.copy_of(find_model(a), folder), run_samples)
        save(rewrite.apply(dict.fromkeys(rewrite.layers, 0)), b, external=False)
        np.savez(tmp_path / "x.npz", **samples[0])
        ran = cli(
            "compare", a, b, "--provider=cpu", *QUICK, "--inputs", tmp_path / "x.npz", "--json"
        )
        assert ran.status == 0, ran.err
        return ran.json

    return compare


@pytest.mark.parametrize("make_pass", [Int8, lambda model, _: Float16(model)])
def test_the_layer_that_a_lower_precision_ruins_is_given_for_keep_float(lowered, make_pass):
    report = lowered(networks.mlp(fragile=1), make_pass, networks.samples(16))
    assert named(report, "op_type", "kind") == [("product1", "MatMul", "precision")]
    assert report["located"]["keep_float"] == ["product1"]
    assert report["located"]["error_left"] < 0.02


def test_a_norm_that_takes_in_a_products_scales_is_not_blamed(lowered):
    random = np.random.default_rng(0)
    weights = {"gain": np.geomspace(0.1, 30, 64), "shift": np.ones(64)}
    weights["w"] = random.normal(0, 1, (64, 64)) / weights["gain"][:, None]
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    model = chain("LayerNormalization gain shift", "MatMul w", shape=("n", 64), weights=weights)
    report = lowered(model, Int8, networks.samples(64))
    assert named(report, "merged") == [("matmul1", ["layernormalization0"])]
    assert report["causes"][0]["share"] == pytest.approx(1)


def test_a_convolution_is_found_among_values_that_stay_in_bytes(lowered):
    def with_a_wrong_kernel(model, run_samples):
        proto = onnx.ModelProto.FromString(model.proto.SerializeToString())
        (kernel,) = (each for each in proto.graph.initializer if each.name == "inner_w")
        wrong = numpy_helper.to_array(kernel)[:, ::-1] * 0.2 + numpy_helper.to_array(kernel)
        kernel.CopyFrom(numpy_helper.from_array(wrong, kernel.name))
        return Int8(WorkingModel(proto, model.folder), run_samples)

    report = lowered(networks.convnet(), with_a_wrong_kernel, networks.samples(16, (1, 3, 8, 8)))
    assert (report["causes"][0]["node"], report["causes"][0]["op_type"]) == ("inner", "Conv")
    assert report["causes"][0]["share"] > 0.5


def test_in_qdq_a_pooling_is_not_blamed_for_the_rounding_before_it(lowered):
    def as_pairs(model, run_samples):
        config = SessionConfig.from_options(ortkit.Options(), int8="qdq")
        return int8.PASS.prepare(Job(model, None, run_samples, (), config))

    report = lowered(networks.convnet(), as_pairs, networks.samples(16, (1, 3, 8, 8)))
    assert named(report) == [("depthwise",), ("inner",), ("joined",), ("stem",)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--save-case=new"], "Give --locate too"),
        (["--locate", "--no-check-outputs"], "no difference to explain"),
        (["--locate", "--save-case=."], "Give a new or an empty folder"),
        (["--locate", "--save-case=model.onnx/case"], "Cannot write --save-case"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, model_file, monkeypatch, flags, message):
    monkeypatch.chdir(model_file.parent)
    ran = cli("compare", model_file, model_file, *flags)
    assert (ran.status, message in " ".join(ran.err.split())) == (2, True), ran.err


@pytest.mark.webgpu
def test_webgpus_attention_kernel_is_found_where_it_is_wrong(cli, engine, tmp_path):
    """On lavapipe, it is wrong from 32 tokens."""

    plan = plan_load(
        find_model(encoders.encoder()), engine.device("cpu"), ortkit.Options(), strict=True
    )
    (file := tmp_path / "fused.onnx").write_bytes(fused_graph(plan).data)
    sides = ("--provider-a=cpu", "--provider-b=webgpu", "--dim=tokens=40")
    report = cli("compare", file, *sides, *QUICK, "--json").json
    if report["outputs"][0]["agreement"] == "same":
        pytest.skip("this adapter's kernel is right")
    first, second = (each["op_type"] for each in report["causes"])
    assert first.endswith("Attention")
    assert report["located"]["cpu_nodes"] == [first] == [second]
