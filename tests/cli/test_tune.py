import json
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

import graphs
import ortkit
from ortkit._util.json_values import plain
from ortkit.bench.demo import demo_model
from ortkit.tools.tune import candidate
from ortkit.tools.tune.space import Space

PATIENCE = 60  # a guard against hanging, not a measure of speed


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(candidate, "_LONGEST_ROUND_SECONDS", 0.01)
    for name in ("_SCREENING", "_CONFIRMING"):
        monkeypatch.setattr(candidate, name, replace(getattr(candidate, name), most_rounds=3))


@pytest.fixture
def nothing_to_try(monkeypatch):
    monkeypatch.setattr(Space, "_changes", lambda space, best: [])


@pytest.mark.slow
@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_the_saved_options_reproduce_the_winner(cli, engine, tmp_path, objective):
    saved, sizes = tmp_path / "best.toml", ("--dim", "sequence_length=8,16")
    flags = ("--objective", objective, "--provider", "cpu", "--budget", 600, "--output", saved)
    ran = cli("tune", "--demo", *flags, *sizes, "--json")
    assert ran.status == 0, ran.err
    report = ran.json
    assert (report["complete"], report["untried"]) == (True, [])
    assert len(report["candidates"]) > 5
    assert {each["status"] for each in report["candidates"][1:]} <= {
        "kept",
        "dropped",
        "inapplicable",
    }

    winner, options = report["candidates"][report["winner"]], ortkit.Options.load(saved)
    assert plain(engine.pool(demo_model(), options).options) == winner["options"]
    if objective == "latency":
        assert plain(engine.session(demo_model(), options).options) == winner["options"]
    benched = cli(
        "bench", "--demo", "--options", saved, "--scenario=single", "--iterations=2", "--json"
    )
    assert benched.json["options"] == winner["options"]


@pytest.mark.usefixtures("short_rounds", "nothing_to_try")
def test_a_limit_that_nothing_meets_fails_the_check(cli, model_file, tmp_path):
    before = model_file.read_bytes()
    ran = cli("tune", model_file, "--max-p99-ms", "1e-6", "--output", tmp_path / "best.toml")
    assert ran.status == 1
    assert "miss --max-p99-ms" in ran.err
    assert "The default stands" in ran.out
    assert ortkit.Options.load(tmp_path / "best.toml").provider == "cpu"
    assert model_file.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.toml", "model.onnx"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--objective", "latancy"], "Did you mean 'latency'"),
        (["--budget", "0"], "--budget must be above 0"),
        (["--budget", "nan"], "--budget must be above 0"),
        (["--max-p99-ms", "-1"], "--max-p99-ms must be a number above 0"),
        (["--tolerance", "5"], "--tolerance must be from 0"),
        (["--callers", "0"], "--callers must be from 1"),
        (["--output", "report.json"], "--output is for the winning Options"),
        (["--output", "missing/best.toml"], "its folder does not exist"),
        (["--budget", "0.001"], "--budget of 0.001 s is too short"),
        (["--dim", "m=3"], "the model has no free dim 'm'"),
    ],
)
def test_bad_flags_name_the_fix(cli, model_file, monkeypatch, flags, message):
    monkeypatch.chdir(model_file.parent)
    ran = cli("tune", model_file, *flags, "--json")
    assert ran.status == 2
    assert message in ran.json["error"]


def test_the_model_is_never_written_over(cli, tmp_path):
    model = graphs.save(graphs.double(), tmp_path / "model.bin")
    assert "would replace a file in use" in cli("tune", model, "--output", model).err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_search_reports_and_leaves_nothing_behind(
    model_file, tmp_path, monkeypatch, stop
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (saved := tmp_path / "best.toml").write_text("spin = true")
    command = [sys.executable, "-m", "ortkit", "tune", model_file, "--output", saved, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert any(line.startswith("trying") for line in run.stderr)
        workers = psutil.Process(run.pid).children()
        run.send_signal(stop)
        out, err = run.communicate(timeout=PATIENCE)
    report = json.loads(out)
    assert (run.returncode, report["complete"], report["winner"]) == (130, False, None)
    assert report["candidates"][0]["timings"]["iterations"]
    assert "Traceback" not in err
    assert workers
    assert not psutil.wait_procs(workers, PATIENCE)[1]
    assert (saved.read_text(), list(scratch.iterdir())) == ("spin = true", [])
