import shlex
import sys

import pytest

from ortkit.tools.doctor import doctor, wheels


def examine(telemetry_switch="1"):
    return {check.name: check for check in doctor.examine(120, telemetry_switch)}


def repair(check):
    """Each command as its action and its packages, whichever installer it is for."""
    noise = {"uv", "pip", "-m", "-y", "--python", sys.executable}
    commands = [shlex.split(command, posix=sys.platform != "win32") for command in check.repair]
    return [[word for word in words if word.strip('"') not in noise] for words in commands]


def test_no_runtime(site):
    checks = examine()
    assert checks["runtime"].status == "failed"
    assert repair(checks["runtime"]) == [["install", "onnxruntime"]]
    assert {"limits", "telemetry"} <= checks.keys()


def test_clashing_wheels_keep_the_one_that_was_chosen(site):
    site.add_runtime()
    site.add_runtime("onnxruntime-gpu")
    site.add_record("onnxruntime-ep-other", {"onnxruntime_ep_other/__init__.py": 1})
    check = examine()["wheels"]
    assert check.status == "failed"
    assert repair(check) == [
        ["uninstall", "onnxruntime", "onnxruntime-gpu"],
        ["install", "onnxruntime-gpu"],
    ]


@pytest.mark.parametrize("left", ["nothing", "a folder", "another wheel's file"])
def test_a_half_removed_wheel(site, left):
    site.add_record("onnxruntime-gpu", {"onnxruntime/__init__.py": 100})
    if left != "nothing":
        (site.path / "onnxruntime").mkdir()
    if left == "another wheel's file":
        (site.path / "onnxruntime/__init__.py").touch()
    checks = examine()
    assert "half removed" in checks["wheels"].detail
    for check in (checks["wheels"], checks["runtime"]):
        assert check.status == "failed"
        assert repair(check) == [["uninstall", "onnxruntime-gpu"], ["install", "onnxruntime-gpu"]]


def test_a_missing_library_is_found_though_the_runtime_loads(site):
    site.add_runtime(files=["__init__.py", "capi/gone.so"])
    checks = examine()
    assert (checks["wheels"].status, checks["runtime"].status) == ("failed", "ok")
    assert "capi/gone.so" in checks["wheels"].detail
    assert "None is installed" in checks["providers"].detail


def test_a_runtime_that_crashes_at_import(site):
    (site.path / "onnxruntime.py").write_text("import os; os.abort()")
    assert "while being imported" in examine()["runtime"].detail


def test_a_file_that_hides_the_runtime_is_named(site, tmp_path):
    site.add_runtime()
    (tmp_path / "onnxruntime.py").touch()
    sys.path.insert(0, str(tmp_path))
    checks = examine()
    assert str(tmp_path / "onnxruntime.py") in checks["wheels"].detail
    assert (checks["runtime"].status, checks["runtime"].repair) == ("failed", [])


def test_providers_that_cannot_run(site):
    site.add_runtime()
    site.add_plugin("crashes", "@hookimpl\ndef ortkit_import_host(): os.abort()")
    site.add_plugin("wanted", "@hookimpl\ndef ortkit_probe(): return Unavailable('No driver')")
    checks = examine()
    assert "while running a model on crashes" in checks["provider crashes"].detail
    assert repair(checks["provider crashes"]) == [["uninstall", "plugin-crashes"]]
    assert checks["provider wanted"].status == "warning"
    assert checks["providers"].status == "failed"


@pytest.mark.parametrize(("quota", "status"), [(None, "ok"), (2.5, "ok"), (0.5, "warning")])
def test_cpu_quota(monkeypatch, quota, status):
    monkeypatch.setattr(doctor, "cpu_quota", lambda: quota)
    check = doctor._check_limits()
    assert check.status == status
    assert f"CPU quota: {quota or 'none'}" in check.detail


def test_without_pip_the_repair_uses_uv(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert wheels.pip_command("uninstall", "onnxruntime").startswith("uv pip uninstall --python ")
