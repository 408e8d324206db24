"""What only a real process shows: signals, stuck native calls, imports and console encodings."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from onnx import helper

import graphs
import ortkit
from graphs import node, tensor

PATIENCE = 60  # a guard against hanging, not a measure of speed
BENCH = (sys.executable, "-m", "ortkit", "bench")


def run(*command, **environment):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=os.environ | environment
    )


def run_main(arguments, before="", after=""):
    script = f"import os, sys\n{before}\nfrom ortkit.cli import main\ncode = main({arguments!r})"
    return run(sys.executable, "-c", f"{script}\n{after}\nsys.exit(code)")


def endless_from(rows, path):
    """A Loop that never ends once x has this many rows."""
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Neg", ["state"], ["next"])],
        "body",
        [tensor("step", [], np.int64), tensor("go", [], bool), tensor("state", None)],
        [tensor("again", [], bool), tensor("next", None)],
    )
    nodes = [
        node("Size", ["x"], ["size"]),
        node("GreaterOrEqual", ["size", "limit"], ["endless"]),
        node("Loop", ["", "endless", "x"], ["y"], body=body),
    ]
    x, y = tensor("x", ["batch", 4]), tensor("y", ["batch", 4])
    return graphs.save(graphs.model(nodes, [x], [y], {"limit": np.int64(4 * rows)}), path)


def test_the_demo_runs_with_no_other_flag():
    ran = run(*BENCH, "--demo", "--json")
    assert ran.returncode == 0, ran.stderr
    report = json.loads(ran.stdout)
    assert (len(report["results"]), report["skipped"]) == (12, [])


def test_timeout_stops_a_first_run_that_never_ends(tmp_path):
    ran = run(*BENCH, endless_from(1, tmp_path / "loop.onnx"), "--timeout", "2", "--json")
    assert ran.returncode == 2
    assert "--timeout" in json.loads(ran.stdout)["error"]
    assert "Traceback" not in ran.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process")
@pytest.mark.parametrize("workers", ["1", "2"])
def test_ctrl_c_in_a_native_call_keeps_the_finished_cases(tmp_path, workers):
    model, output = endless_from(4, tmp_path / "loop.onnx"), tmp_path / "report.json"
    with subprocess.Popen(
        [*BENCH, model, "--iterations", "2", "--pool-size", workers, "--output", output],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert "batch...\n" in process.stderr
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in err
    assert "batch=1" in out
    assert "Incomplete" in out
    report = json.loads(output.read_text())
    assert not report["complete"]
    assert [result["scenario"] for result in report["results"]] == ["single", "single"]


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGTERM")
def test_sigterm_keeps_the_whole_rounds_of_the_scenario_under_way():
    stop_in_third_round = """
import itertools, os, signal, threading
from ortkit.timing import rounds as timing
rounds, run_alone = itertools.count(), timing._run_alone
def run_round(call, count):
    if next(rounds) == 4:
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()
    return run_alone(call, count)
timing._run_alone = run_round
"""
    flags = ["--scenario", "single", "--iterations", "30", "--warmup", "0", "--json"]
    ran = run_main(["bench", "--demo", *flags], before=stop_in_third_round)
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["complete"]) == (130, False)
    assert [result["iterations"] for result in report["results"]] == [6, 6]


def test_help_and_version_need_no_runtime_and_load_no_model_library():
    ran = run_main(
        ["bench", "--help"],
        before="sys.modules.update(onnxruntime=None, onnx=None, psutil=None)",
        after="code += main(['--version'])",
    )
    assert ran.returncode == 0, ran.stderr
    assert "--no-enable-mem-arena" in ran.stdout
    assert ran.stdout.endswith(f"ortkit {ortkit.__version__}\n")


def test_a_missing_runtime_gets_the_install_command():
    ran = run_main(["bench", "--demo"], before="sys.modules['onnxruntime'] = None")
    assert ran.returncode == 2
    assert "pip install" in ran.stderr
    assert "Traceback" not in ran.stderr


def test_a_console_without_unicode_gets_names_spelled_out(tmp_path):
    proto = graphs.model([node("Relu", ["入"], ["y"])], [tensor("入", [1, 2])], [tensor("y", None)])
    model = graphs.save(proto, tmp_path / "model.onnx")
    ran = run(*BENCH, model, "--iterations", "1", PYTHONIOENCODING="ascii", NO_COLOR="1")
    assert ran.returncode == 0, ran.stderr
    assert r"\u5165" in ran.stdout
