"""`ortkit bench` on a provider that compiles."""

import json

import pytest

import graphs
from ortkit.cli import main
from plugins import installer

PLUGIN = """
from plugins import plugin

found = []

def ortkit_prepare_model(model, cache_dir):
    found.append(((cache_dir / "done").exists(), model.inputs["x"].shape))
    (cache_dir / "done").touch()

globals().update(vars(plugin(ortkit_prepare_model, static_shapes=True)))
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    installer(tmp_path, monkeypatch, "ortkit.providers")("compiler", PLUGIN)
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    model = graphs.save(graphs.double(("batch", "width")), tmp_path / "model.onnx")

    def bench(*flags, provider="outside"):
        main(["bench", str(model), "--provider", provider, "--iterations", "2", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return bench


def test_dims_are_fixed_and_a_cold_load_is_timed_whatever_is_cached(bench):
    for _ in range(2):
        report = bench("--dim", "width=5")
        assert report["options"]["dims"] == {"batch": 1, "width": 5}
        assert min(report["cold_load_ms"], report["cached_load_ms"]) > 0
    cached, shapes = zip(*__import__("compiler").found, strict=True)
    assert cached == (False, True, True, True, True, False, True)
    assert set(shapes) == {(1, 5)}


def test_several_shapes_are_refused(bench):
    assert "compiles for one shape" in bench("--dim", "width=5,6")["error"]


def test_other_providers_load_once(bench):
    report = bench("--scenario", "single", provider="cpu")
    assert (report["cold_load_ms"], report["options"]["dims"]) == (None, {})
