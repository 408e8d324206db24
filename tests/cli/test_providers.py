from installations import Site


def test_the_built_ins_are_listed_as_json(cli):
    ran = cli("providers", "--json", "--timeout", 120)
    reports = {report["name"]: report for report in ran.json["providers"]}
    assert ran.status == 0
    assert reports.keys() >= {"cpu", "cuda", "directml", "webgpu"}
    assert reports["cpu"]["distribution"].startswith("ortkit ")
    assert [device["name"] for device in reports["cpu"]["devices"]] == ["cpu"]
    for report in reports.values():
        assert report["status"] != "broken", report
        assert bool(report["reason"]) != bool(report["devices"] and report["abilities"])


def test_people_see_devices_abilities_and_reasons(cli, tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch)
    site.add_runtime()
    site.add_plugin("good", "print('noise')")
    site.add_plugin("bad", r"raise ValueError('\x1b[2J')")
    ran = cli("providers", "--timeout", 120)
    assert (ran.status, ran.err) == (0, "")
    assert "good, from plugin-good 1.0: ready" in ran.out
    assert "bad, from plugin-bad 1.0: broken" in ran.out
    assert "host_readable" in ran.out
    assert "noise" not in ran.out
    assert "\x1b" not in ran.out


def test_a_bad_timeout_is_refused(cli):
    ran = cli("providers", "--timeout", 0, "--json")
    assert ran.status == 2
    assert "--timeout" in ran.json["error"]
