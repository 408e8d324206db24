import psutil

from ortkit.tools.doctor.providers import probe_others, probe_providers

PATIENT = 120


def reports_by_name(timeout=PATIENT, **settings):
    return {report.name: report for report in probe_providers(timeout, **settings)}


def test_each_broken_plugin_is_a_finding_and_harms_no_other(site):
    site.add_runtime()
    site.add_plugin("good", "print('noise')")
    site.add_plugin("raises", "raise ValueError('no licence')")
    site.add_plugin("quits", "os._exit(0)")
    site.add_plugin("aborts", "print('bad driver', flush=True); os.abort()")
    site.add_plugin("probe", "@hookimpl\ndef ortkit_probe(): os._exit(3)")
    site.add_plugin("late", "import atexit; atexit.register(os._exit, 4)")
    site.add_plugin("absent", "@hookimpl\ndef ortkit_probe(): return Unavailable('None', 'Buy.')")
    reports = reports_by_name()

    good, absent = reports.pop("good"), reports.pop("absent")
    assert (good.status, good.distribution, good.reason) == ("ready", "plugin-good 1.0", None)
    assert good.abilities["host_readable"]
    assert not good.abilities["pinned"]
    assert (absent.status, absent.reason) == ("unavailable", "None. Buy.")
    assert {report.status for report in reports.values()} == {"broken"}
    assert "ValueError: no licence" in reports["raises"].reason
    assert "status 0 while being imported" in reports["quits"].reason
    assert "while being imported. Its last output: bad driver" in reports["aborts"].reason
    assert "status 3 while looking for devices" in reports["probe"].reason
    assert "status 4 while exiting" in reports["late"].reason


def test_a_plugin_that_hangs_is_stopped(site):
    site.add_runtime()
    site.add_plugin("early", "time.sleep(600)")
    site.add_plugin("probe", "@hookimpl\ndef ortkit_probe(): time.sleep(600)")
    before = set(psutil.Process().children())
    for report in probe_providers(timeout=3):
        assert report.status == "broken"
        assert "hung while" in report.reason
    assert set(psutil.Process().children()) <= before


def test_only_running_a_model_finds_a_wrong_answer(site):
    site.add_runtime()
    site.add_plugin("wrong", "@hookimpl\ndef ortkit_export_host(out): out.fill(0)")
    assert reports_by_name()["wrong"].status == "ready"
    assert "wrong answer on its own tensors" in reports_by_name(run_model=True)["wrong"].reason


def test_providers_with_no_plugin_are_listed_and_tried(site):
    site.add_runtime()
    wheel = (
        "def get_ep_names(): return ['AcmeExecutionProvider']\nget_library_path = lambda: __file__"
    )
    (site.path / "onnxruntime_acme.py").write_text(wheel)
    reports = {report.name: report for report in probe_others([], PATIENT, run_model=True)}
    assert (reports["cpu"].status, reports["cpu"].has_plugin) == ("ready", False)
    assert "cannot load the library of onnxruntime_acme" in reports["acme"].reason


def test_without_a_runtime_plugins_are_unavailable_and_not_broken(site):
    site.add_plugin("good")
    report = reports_by_name()["good"]
    assert report.status == "unavailable"
    assert "pip install onnxruntime" in report.reason
