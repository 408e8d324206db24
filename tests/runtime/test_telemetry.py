"""A stand-in takes the runtime's place here, so that nothing can ever be sent."""

import json
import os
import subprocess
import sys

import pytest

from ortkit.tools.doctor import doctor

STAND_IN = """
import os
__version__ = "1.32.0"
seen = {"variable": os.environ.get("ORT_DISABLE_TELEMETRY"), "disabled": False}
InferenceSession = object
def disable_telemetry_events():
    seen["disabled"] = True
"""
LOAD = "import ortkit.runtime; ortkit.runtime.load()"


@pytest.mark.parametrize(
    ("given", "program", "variable", "disabled"),
    [
        (None, LOAD, "1", True),
        ("", LOAD, "1", True),
        ("1", LOAD, "1", True),
        ("0", LOAD, "0", False),
        (None, f"import ortkit, onnxruntime; {LOAD}", "1", True),
        (None, f"import onnxruntime; {LOAD}", None, False),
        ("1", f"import onnxruntime; {LOAD}", "1", True),
        (None, f"import ortkit, os; os.environ['ORT_DISABLE_TELEMETRY'] = '0'; {LOAD}", "0", False),
    ],
)
def test_telemetry_is_off_unless_the_user_chose(tmp_path, given, program, variable, disabled):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    if given is not None:
        environment["ORT_DISABLE_TELEMETRY"] = given
    first = f"import json, sys; sys.path.insert(0, {str(tmp_path)!r})"
    last = "print(json.dumps(sys.modules['onnxruntime'].seen))"
    command = [sys.executable, "-c", f"{first}; {program}; {last}"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {"variable": variable, "disabled": disabled}


@pytest.mark.parametrize(
    ("platform", "switch", "status", "words"),
    [
        ("linux", "1", "ok", "is off"),
        ("linux", None, "note", "other programs may send it"),
        ("linux", "0", "note", "telemetry on"),
        ("win32", "1", "note", "disable_telemetry_events"),
        ("win32", None, "note", "disable_telemetry_events"),
        ("win32", "0", "note", "telemetry on"),
    ],
)
def test_doctor_says_off_only_where_every_program_is_covered(
    monkeypatch, platform, switch, status, words
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        check = doctor._check_telemetry(switch)
    assert check.status == status
    assert words in check.detail
