"""Without OpenVINO's package, the runtime's own provider serves. .ci/openvino has both cases."""

import json

import numpy as np
import pytest

import graphs
import ortkit
import ortkit_openvino
import plugins
from ortkit import runtime
from ortkit.session import model_of


@pytest.fixture(autouse=True)
def _no_package(monkeypatch):
    monkeypatch.setattr(ortkit_openvino, "has_package", lambda: False)


def test_it_serves_with_the_same_options_or_names_the_package(engine):
    options = ortkit.Options(
        provider="openvino", intra_threads=1, provider_options={"precision": "BF16"}
    )
    if ortkit_openvino.RUNTIME_NAME not in runtime.load().get_available_providers():
        with pytest.raises(
            ortkit.ProviderError, match=r"not installed\. Run: pip install openvino"
        ):
            engine.session(graphs.double(), options)
        return
    session = engine.session(graphs.double(), options)
    assert list(session.placement()) == ["openvino"]
    np.testing.assert_array_equal(session.run({"x": np.ones((2, 4), np.float32)})["y"], 2)
    given = json.loads(model_of(session).config.provider_options["load_config"])["CPU"]
    assert (given["INFERENCE_PRECISION_HINT"], given["INFERENCE_NUM_THREADS"]) == ("bf16", "1")


def test_the_old_example_may_still_be_installed(tmp_path, monkeypatch):
    """It has the same entry point. Python takes a package before a module of its name."""
    plugins.installer(tmp_path, monkeypatch, "ortkit.providers")("old", "")
    entry = "[ortkit.providers]\nopenvino = ortkit_openvino\n"
    (tmp_path / "old-1.0.dist-info" / "entry_points.txt").write_text(entry)
    registry = ortkit.engine.parts_of(ortkit.Engine()).registry
    assert registry.get("openvino").info.runtime_name == ortkit_openvino.RUNTIME_NAME
