"""Libraries that open their own sessions give the same results after `compat.install()`."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from ortkit import Options, OptionsError, compat, runtime

pytestmark = [pytest.mark.libraries, pytest.mark.download]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ROOT = Path(__file__).parents[2]
SENTENCES = ["The cat sat on the mat.", "Rain is expected in the north by tomorrow evening."]

# Each leaves its session in `session` and its numbers in `result`.
PROGRAMS = {
    "magika": f"""
import magika
client = magika.Magika()
found = client.identify_paths([{str(ROOT / "README.md")!r}, {__file__!r}])
assert found[1].output.label == "python"
session, result = client._onnx_session, [each.score for each in found]
""",
    "fastembed": f"""
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource({REPOSITORY!r}), 384)
model = TextEmbedding("minilm", specific_model_path=folder)
session, result = model.model.model, [each.tolist() for each in model.embed({SENTENCES})]
""",
    "optimum": f"""
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer
model = ORTModelForFeatureExtraction.from_pretrained(folder, file_name="model.onnx")
feeds = AutoTokenizer.from_pretrained(folder)({SENTENCES}, padding=True, return_tensors="pt")
model.to("cpu")
session, result = model.session, model(**feeds).last_hidden_state.tolist()
""",
}


@pytest.fixture(scope="module")
def folder():
    hub = importlib.import_module("huggingface_hub")
    return hub.snapshot_download(REPOSITORY, allow_patterns=["onnx/model.onnx", "*.json"])


def run(library, folder, before=""):
    report = "[type(session).__module__, dict(getattr(session, 'unapplied', {})), result]"
    program = f"import json\nfolder = {folder!r}\n{before}\n{PROGRAMS[library]}"
    command = [sys.executable, "-c", f"{program}\nprint(json.dumps({report}))"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("library", PROGRAMS)
def test_results_are_unchanged(library, folder):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    owner, _, expected = run(library, folder)
    assert owner.startswith("onnxruntime")

    install = "import ortkit.compat; ortkit.compat.install({})"
    assert run(library, folder, install.format("")) == ["ortkit.compat.session", {}, expected]
    if library != "magika":  # its model has no attention to fuse
        _, unapplied, fused = run(library, folder, install.format("ortkit.Options(fuse=True)"))
        assert not unapplied
        np.testing.assert_allclose(fused, expected, atol=1e-4)


def test_custom_operators_on_the_callers_settings_are_found():
    extensions = pytest.importorskip("onnxruntime_extensions")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17, "ai.onnx.contrib" : 1]> '
        "g (string[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }"
    ).SerializeToString()
    settings, fixed = runtime.load().SessionOptions(), Options(dims={"n": 1})
    settings.register_custom_ops_library(extensions.get_library_path())
    for options in (None, None, fixed, fixed):
        session = compat.InferenceSession(model, settings, options=options)
        assert session.run(None, {"x": ["a"]})[0].tolist() == ["A"]
    with pytest.raises(OptionsError, match="a new SessionOptions"):
        compat.InferenceSession(model, settings)
