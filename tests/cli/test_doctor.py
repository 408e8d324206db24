import json
import os
import subprocess
import sys

from installations import Site
from ortkit.tools.doctor.wheels import pip_command


def test_this_installation_is_healthy_and_its_telemetry_switch_is_the_users():
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-m", "ortkit", "doctor", "--json", "--timeout", "120"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    report = json.loads(ran.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"]
    assert checks["provider cpu"]["status"] == "ok"
    why = "Windows ignore" if sys.platform == "win32" else "ORT_DISABLE_TELEMETRY is not set"
    assert why in checks["telemetry"]["detail"]


def test_a_fault_exits_1_with_its_repair_once_and_unwrapped(cli, tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch)
    site.add_record("onnxruntime-gpu", {"onnxruntime/__init__.py": 100})
    monkeypatch.setenv("COLUMNS", "30")
    ran = cli("doctor")
    assert ran.status == 1
    assert [line.strip() for line in ran.out.splitlines()[-3:]] == [
        "To repair, run:",
        pip_command("uninstall", "onnxruntime-gpu"),
        pip_command("install", "onnxruntime-gpu"),
    ]
    assert cli("doctor", "--json").json["ok"] is False
