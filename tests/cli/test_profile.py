import json
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import graphs
import profiles
from plugins import installer

PATIENCE = 60  # a guard against hanging, not a measure of speed
QUICK = ("--iterations", 2, "--warmup", 1, "--provider", "cpu")
TEN_ROUNDS = ("--iterations", "10", "--warmup", "0")
IN_THIRD_ROUND = 7  # the trial run, then two runs a round; the second of this one is profiled
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="a process cannot signal itself")


@pytest.fixture(autouse=True)
def leaves_no_stray_files(tmp_path_factory, monkeypatch):
    """Every test here runs in an empty folder, with an empty one for temporary files."""
    working, temporary = (tmp_path_factory.mktemp(name) for name in ("working", "temporary"))
    monkeypatch.chdir(working)
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield
    assert [*working.iterdir(), *temporary.iterdir()] == []


@pytest.fixture
def with_kernel(tmp_path, monkeypatch):
    """Gives a model whose Python kernel does something at one of its calls."""

    def install(action, at):
        source = profiles.kernel_plugin(action, at)
        installer(tmp_path, monkeypatch, "ortkit.extensions")("kernels", source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return graphs.save(profiles.around_a_kernel(), tmp_path / "model.onnx")

    return install


def in_a_process(*arguments):
    # A test run in the background hands down an ignored SIGINT.
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = f"{restore}; import sys; from ortkit.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "profile", *arguments]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "Traceback" not in ran.stderr
    return ran


def test_tables_show_the_top_rows_and_json_has_all(cli, tmp_path):
    ran = cli("profile", "--demo", *QUICK, "--top", 3, "--output", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (ran.status, report["kind"], report["runs"]) == (0, "profile", 2)
    first_words = [line.split()[0] for line in ran.out.splitlines() if line]
    for header, key, name in (("operator", "operators", "op_type"), ("node", "nodes", "name")):
        start = first_words.index(header) + 1
        assert first_words[start : start + 3] == [row[name] for row in report[key][:3]]
        assert f"Not shown   {len(report[key]) - 3} more" in ran.out
    assert f"nodes account for {report['accounted']:.0%}" in ran.out
    assert f"{report['slowdown']['value']:.2f}x as long" in ran.out
    assert "Fallback" not in ran.out


def test_the_flags_of_bench_reach_the_session_and_the_inputs(cli, model_file, tmp_path):
    (options := tmp_path / "options.toml").write_text('version = 1\noptimization = "none"\n')
    saved = tmp_path / "inputs.npz"
    flags = ("--options", options, "--intra-threads", 1, "--save-inputs", saved, "--dim", "n=5")
    report = cli("profile", "--model-dir", tmp_path, *QUICK, *flags, "--json").json
    assert (report["options"]["optimization"], report["options"]["intra_threads"]) == ("none", 1)
    assert report["nodes"][0]["input_shapes"] == [[5, 4], []]
    with np.load(saved) as arrays:
        assert arrays["x"].shape == (5, 4)
    again = cli("profile", model_file, *QUICK, "--inputs", saved, "--json").json
    assert again["nodes"][0]["input_shapes"] == [[5, 4], []]


def test_the_trace_has_the_timed_runs_and_no_others(cli, model_file, tmp_path):
    trace = tmp_path / "trace.json"
    assert (
        cli("profile", model_file, "--iterations", 3, "--warmup", 4, "--trace", trace).status == 0
    )
    events = profiles.slices(trace)
    assert [event["name"] for event in events] == ["run 1", "Mul", "run 2", "Mul", "run 3", "Mul"]
    for run, call in zip(events[::2], events[1::2], strict=True):
        assert run["ts"] <= call["ts"] <= call["ts"] + call["dur"] <= run["ts"] + run["dur"]
        assert call["args"]["node"] == "Mul_0"


def test_a_name_cannot_steer_the_terminal(cli, tmp_path):
    model = graphs.save(profiles.chain(("Sin", "[red]\x1b[2J\n")), tmp_path / "model.onnx")
    assert r"[red]\x1b[2J\n" in cli("profile", model, *QUICK).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top", "0"], "--top must be from 1"),
        (["--iterations", "0"], "--iterations must be from 1"),
        (["--dim", "n=2,3"], "Give each --dim one size"),
        (["--demo"], "only one of MODEL"),
        (["--trace", "missing/trace.json"], "Cannot write --trace"),
        (["--trace", "{model}"], "would replace a file in use"),
        (["--trace", "same.json", "--output", "same.json"], "would replace a file in use"),
    ],
)
def test_bad_flags(cli, model_file, flags, message):
    ran = cli("profile", model_file, *(flag.format(model=model_file) for flag in flags), "--json")
    assert ran.status == 2
    assert message in ran.json["error"]


def test_two_nodes_of_one_name_are_refused_as_everywhere(cli, tmp_path):
    model = graphs.save(profiles.chain(("Sin", "twin"), ("Cos", "twin")), tmp_path / "model.onnx")
    ran = cli("profile", model)
    assert (ran.status, ran.out) == (2, "")
    assert "twin" in ran.err


def test_a_failure_in_the_first_round_is_only_an_error(cli, with_kernel):
    ran = cli("profile", with_kernel("raise KeyError('late')", 3), *TEN_ROUNDS, "--json")
    assert ran.status == 2
    assert "late" in ran.json["error"]


def test_a_later_failure_keeps_the_whole_rounds(cli, with_kernel):
    model = with_kernel("raise KeyError('late')", IN_THIRD_ROUND)
    ran = cli("profile", model, *TEN_ROUNDS, "--json")
    assert (ran.status, ran.json["complete"], ran.json["runs"]) == (2, False, 2)
    assert "late" in ran.json["stop_reason"]


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_keeps_the_whole_rounds_and_their_trace(with_kernel, tmp_path, name):
    action = f"os.kill(os.getpid(), signal.{name}); time.sleep(0.5)"
    model, trace = with_kernel(action, IN_THIRD_ROUND), tmp_path / "trace.json"
    ran = in_a_process(model, *TEN_ROUNDS, "--trace", trace, "--json")
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["complete"]) == (128 + signal.SIGINT, False)
    assert 2 <= report["runs"] < 10
    assert len(profiles.slices(trace)) == 4 * report["runs"]


@pytest.mark.slow
def test_timeout_before_a_whole_round_writes_no_trace(tmp_path):
    model = graphs.save(graphs.countdown(), tmp_path / "model.onnx")
    flags = ("--value", "steps=50", "--iterations", "1000000", "--timeout", "4")
    ran = in_a_process(model, *flags, "--trace", "trace.json")
    assert ran.returncode == 2
    assert "Stopped by --timeout" in ran.stderr


def test_timeout_in_a_first_run_that_never_ends(tmp_path):
    model = graphs.save(graphs.countdown(), tmp_path / "model.onnx")
    ran = in_a_process(model, "--value", f"steps={graphs.FOREVER}", "--timeout", "1", "--json")
    assert ran.returncode == 2
    assert "--timeout" in json.loads(ran.stdout)["error"]


@posix_only
@pytest.mark.slow
def test_a_node_that_never_returns_is_left_behind_without_its_files(with_kernel):
    action = "os.kill(os.getpid(), signal.SIGTERM); threading.Event().wait()"
    ran = in_a_process(with_kernel(action, IN_THIRD_ROUND), *TEN_ROUNDS, "--json")
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["complete"], report["runs"]) == (130, False, 0)


@pytest.mark.webgpu
def test_fallback_and_copies_are_printed(cli, tmp_path):
    proto = profiles.chain(("Abs", "before"), ("Det", "lacking"), ("Neg", "after"))
    model = graphs.save(proto, tmp_path / "model.onnx")
    out = cli("profile", model, "--provider", "webgpu", "--iterations", 2).out
    assert "1 of the 3 nodes that ran were on the CPU" in out
    assert "v1 to host before lacking 192 B" in " ".join(out.split())
