"""Other providers and their own precisions, with real sessions and a made-up clock."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import networks
import ortkit
import translators
from networks import mlp, samples
from ortkit.cli import main
from ortkit.optimize import Speedup, budget, layer_times, optimize, providers, search, speed
from ortkit.optimize.pipeline import Pipeline
from ortkit.plugin import ProviderInfo, SessionConfig, TuningChoice, hookimpl
from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.passes import float16
from ortkit.session import model_of


class Chip:
    """An SDK whose option `noise` stands for a lower precision."""

    def __init__(self, int8=None, noise=1e-3, fault=0.0):
        self.int8, self.noise, self.fault = int8, noise, fault

    @hookimpl
    def ortkit_provider_info(self):
        return ProviderInfo(name="chip", api_version=1)

    @hookimpl
    def ortkit_session_config(self, options):
        return SessionConfig.from_options(options, int8=self.int8)

    @hookimpl
    def ortkit_tuning_choices(self):
        cutting = {"provider_options": {"short": True}}
        return [
            TuningChoice({"provider_options": {"noise": self.noise}}, lowers_precision=True),
            TuningChoice(cutting, lowers_precision=True, cuts_integers=True),
        ]

    @hookimpl
    def ortkit_compile(self, options, model):
        assert "short" not in options.provider_options
        session, names = onnxruntime.InferenceSession(model.source), list(model.outputs)
        factor = 1 + self.fault + options.provider_options.get("noise", 0)

        def run(feeds):
            results = zip(names, session.run(names, feeds), strict=True)
            return {n: e * np.float32(factor) if e.dtype == np.float32 else e for n, e in results}

        return run


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """A session's time is the product of those of its provider, its options and its int8."""
    costs = {"cpu": 1, "chip": 0.8, "openvino": 0.8, "lowered": 0.5, "int8": 0.3}

    def cost(session):
        is_int8 = any(n.op_type == "QuantizeLinear" for n in model_of(session).original.graph.nodes)
        factors = ["lowered"] * bool(session.options.provider_options) + ["int8"] * is_int8
        return np.prod([costs[name] for name in (session.provider, *factors)]).item()

    def measure(before, after, *_, **__):
        gain = cost(before) / cost(after)
        return Speedup(gain, gain * 0.99, gain * 1.01, cost(before), cost(after))

    def only_these(engine):
        return [each for each in ready_devices(engine) if each.name in ("cpu", "chip")]

    ready_devices = providers.ready_devices
    monkeypatch.setattr(providers, "ready_devices", only_these)
    monkeypatch.setattr(speed, "measure", measure)
    monkeypatch.setattr(layer_times, "measure", lambda *_: dict.fromkeys(_[3], 0.0))
    return costs


@pytest.fixture
def run(tmp_path):
    def run(chip, provider="all", given=samples(150), **keywords):  # noqa: B008
        with ortkit.Engine({"chip": chip}) as engine:
            output = tmp_path / "fast.onnx"
            return optimize(
                mlp((64, 64)), given, output, provider=provider, engine=engine, **keywords
            )

    return run


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_the_fastest_route_is_written_with_its_options(run, tmp_path):
    report = run(Chip("qdq"))
    assert report.speedup.value == pytest.approx(1 / 0.8 / 0.5 / 0.3)
    assert (report.passes, report.options_file) == (("int8",), str(tmp_path / "fast.toml"))
    assert report.provider.startswith("chip")
    assert [each.name for each in report.versions if each.written] == ["int8 on chip (noise=0.001)"]
    statuses = {each.name: each.status for each in report.attempts}
    assert (statuses["int8"], statuses["int8 on chip"]) == ("replaced", "replaced")
    assert "DequantizeLinear" in operators(report.output)
    options, [feeds] = ortkit.Options.load(report.options_file), samples(1, seed=5)
    assert (options.provider, options.provider_options) == ("chip", {"noise": 1e-3})
    with ortkit.Engine({"chip": Chip()}) as engine:
        new, old = engine.session(report.output, options), engine.session(mlp((64, 64)))
        np.testing.assert_allclose(*(e.run(feeds)["embedding"] for e in (new, old)), atol=0.1)


def test_the_cpus_result_stands_unless_another_is_clearly_faster_and_accurate(run, costs, tmp_path):
    costs["chip"] = 0.299
    report = run(Chip(noise=0.5))
    statuses = {each.name: each.status for each in report.attempts}
    assert statuses["original on chip (noise=0.5)"] == "inaccurate"
    assert (statuses["int8"], statuses["int8 on chip"]) == ("kept", "inapplicable")
    assert "MatMulIntegerToFloat" in operators(report.output)
    assert (report.options_file, list(tmp_path.glob("*.toml"))) == (None, [])


def test_a_wrong_provider_is_judged_against_the_cpu(run):
    report = run(Chip(fault=0.01), given=None)
    assert report.output is None
    assert [(e.name, e.status) for e in report.attempts[-1:]] == [
        ("original on chip", "inaccurate")
    ]


def test_a_named_provider_tries_its_own_precision_unless_that_is_ruled_out(run):
    report = run(Chip(), "chip")
    assert (report.passes, report.speedup.value) == ((), 2)
    assert operators(report.output) == {"MatMul", "Add", "Identity"}
    assert "Load it with the Options in" in report.summary
    for keywords in ({"precision": "float32"}, {"keep_float": "product0"}, {"given": None}):
        assert run(Chip(), "chip", **keywords).output is None


def test_your_own_options_file_is_kept_and_a_stale_one_is_not(run, tmp_path):
    (own := tmp_path / "fast.toml").write_text("pool_size = 3\n")
    written = run(Chip(), "chip").options_file
    assert (written, own.read_text()) == (str(tmp_path / "fast.new.toml"), "pool_size = 3\n")
    assert run(Chip(), "cpu").options_file is None
    assert ortkit.Options.load(written).provider == "cpu"


def test_a_folder_and_a_file_of_one_name_each_keep_their_options(tmp_path):
    def save(name, size):
        return providers.save_beside(
            tmp_path / name, ortkit.Options(pool_size=size), is_needed=True
        )

    of_file, of_folder = save("fast.onnx", 2), save("fast", 3)
    assert [ortkit.Options.load(each).pool_size for each in (of_file, of_folder)] == [2, 3]
    assert (save("fast.onnx", 4), save("fast", 5)) == (of_file, of_folder)


def test_a_folder_moves_as_a_whole_and_its_metric_runs_there(tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.setattr(Pipeline, "speedup", lambda *_: Speedup(2, 1.9, 2.1, 2, 1))
    old, seen = translators.save(tmp_path / "old", [translators.ENCODER, translators.FIRST]), set()
    rows = np.random.default_rng(0).integers(46, size=(6, 6))
    (texts := tmp_path / "texts.txt").write_text("\n".join(f"w{a} w{b}" for a, b, *_ in rows))

    def metric(sessions):
        seen.add(frozenset(each.provider for each in sessions.values()))
        return 1

    with ortkit.Engine({"chip": Chip()}) as engine:
        keywords = {"provider": "all", "precision": "float32", "metric": metric, "engine": engine}
        report = optimize(old, texts, tmp_path / "fast", **keywords)
    assert seen == {frozenset(["cpu"]), frozenset(["chip"])}
    assert report.options_file == str(tmp_path / "fast.toml")
    assert ortkit.Options.load(report.options_file).provider == "chip"


def test_the_budget_bounds_all_the_providers_together(run):
    report = run(Chip("qdq"), budget=1e-6)
    assert (report.passes, report.options_file) == (("int8",), None)
    others = {(each.status, each.reason) for each in report.attempts if " on chip" in each.name}
    assert others == {("unfinished", "There was no time left to try it. Raise --budget.")}


def test_work_is_repeated_on_another_provider_only_if_it_will_end_in_time(run, monkeypatch):
    clock, really_prepare = SimpleNamespace(now=0), Int8.__init__

    def prepare(*arguments):
        clock.now += 200
        really_prepare(*arguments)

    for module in (budget, search):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(Int8, "__init__", prepare)
    report = run(Chip("qdq"))
    statuses = {each.name: each.status for each in report.attempts}
    assert (statuses["original on chip"], statuses["int8 on chip"]) == ("replaced", "unfinished")
    assert (clock.now, statuses["int8"]) == (200, "kept")


def test_a_provider_that_is_slower_until_int8_is_not_said_to_be_kept(run, costs):
    costs |= {"chip": 1.5, "lowered": 1}
    statuses = {each.name: each.status for each in run(Chip("qdq")).attempts}
    assert (statuses["original on chip"], statuses["int8"]) == ("not faster", "kept")


def test_float16_is_not_tried_on_a_processor_without_its_kernels(run, monkeypatch):
    monkeypatch.setattr(float16, "_IS_X86", True)
    statuses = {each.name: each.status for each in run(Chip()).attempts}
    assert (statuses["float16"], statuses["float16 on chip"]) == ("inapplicable", "not faster")


@pytest.fixture
def run_folder(tmp_path):
    def run(chip, **keywords):
        old = translators.save(tmp_path / "old", [translators.ENCODER, translators.FIRST])
        given = [{"input_ids": np.random.default_rng(0).integers(50, size=(12, 6))}]
        with ortkit.Engine({"chip": chip}) as engine:
            keywords |= {
                "metric": len,
                "engine": engine,
                "options": ortkit.Options(intra_threads=1),
            }
            return optimize(old, given, tmp_path / "fast", provider="all", **keywords)

    return run


def test_a_provider_that_fails_on_a_folder_does_not_cost_the_cpus_result(run_folder, monkeypatch):
    def race(pipeline, encoder, decoder):
        if encoder.provider == "chip":
            raise ortkit.RunError("The chip is out of memory.")
        return Speedup(2, 1.9, 2.1, 2, 1)

    monkeypatch.setattr(Pipeline, "speedup", race)
    report = run_folder(Chip(), precision="int8")
    assert (report.passes, report.options_file) == (("int8",), None)
    assert (report.attempts[-1].status, report.attempts[-1].reason) == (
        "failed",
        "The chip is out of memory.",
    )


def test_a_folder_takes_a_precision_from_which_only_one_part_gains(run_folder, monkeypatch):
    def race(before, after, *_, **__):
        gain = 3 if after.options.provider_options and "logits" not in after.outputs else 1
        return Speedup(gain, gain, gain, gain, 1)

    monkeypatch.setattr(speed, "measure", race)
    monkeypatch.setattr(Pipeline, "speedup", lambda _, encoder, __: race(None, encoder))
    options = ortkit.Options.load(run_folder(Chip()).options_file)
    assert options.provider_options == {"noise": 1e-3}


def test_one_providers_options_cannot_be_given_to_all(run):
    with pytest.raises(ortkit.OptionsError, match="belong to one provider"):
        run(Chip(), options=ortkit.Options(provider_options={"noise": 0}))
    with pytest.raises(ortkit.OptionsError, match="give no other"):
        run(Chip(), "all,cpu")


@pytest.mark.openvino
def test_the_command_writes_pairs_for_openvino(tmp_path, monkeypatch, costs, capsys):
    costs["lowered"] = 1
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        providers, "ready_devices", lambda e: list(map(e.device, ["cpu", "openvino"]))
    )
    onnx.save(networks.convnet(), "model.onnx")
    (tmp_path / "samples").mkdir()
    for number, feeds in enumerate(given := samples(200, (1, 3, 8, 8))):
        np.savez(f"samples/{number}.npz", **feeds)
    flags = ["--inputs", "samples", "--output", "fast.onnx", "--provider", "all", "--json"]
    assert main(["optimize", "model.onnx", *flags, "--min-cosine", "0.99"]) == 0
    assert json.loads(capsys.readouterr().out)["options_file"] == "fast.toml"
    assert not list(tmp_path.rglob("*.blob"))  # the versions on trial do not fill the cache
    assert {"Conv", "QuantizeLinear"} <= operators("fast.onnx")
    session = ortkit.Engine().session("fast.onnx", ortkit.Options.load("fast.toml"))
    assert session.provider == "openvino"
    with pytest.raises(ortkit.LimitError, match="calibrated with input 'x'"):
        session.run({"x": given[0]["x"] * 100})
