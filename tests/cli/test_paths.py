"""No file that a command writes replaces one that it reads or writes."""

import itertools
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import ortkit

BENCH = "bench a --scenario single --iterations 2 --warmup 0 --provider cpu"
WRITES = {
    "bench a": ("--output", "--html", "--save-inputs"),
    "compare b a": ("--output", "--html", "--save-inputs"),
    "profile a": ("--output", "--html", "--save-inputs", "--trace"),
    "tune a": ("--output", "--html", "--save-inputs"),
}
EVERY_OUTPUT = [f"{command} {flag}" for command, flags in WRITES.items() for flag in flags]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Two models with external weights, inputs in three forms, and options."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ortkit.report.html.require_libraries", lambda: None)
    for folder in ("a", "b", "arrays", "arrays/nested"):
        Path(folder).mkdir()
    for folder in "ab":
        model = onnx.parser.parse_model("""
            <ir_version: 9, opset_import: ["" : 18]>
            g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, W) }
        """)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), "f4"), "W"))
        onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, location="model.data")
    np.savez("inputs.npz", x=np.ones((1, 64), "f4"))
    for name in ("x", "nested/x"):
        np.save(f"arrays/{name}.npy", np.ones((1, 64), "f4"))
    Path("ops.so").write_bytes(b"library")
    ortkit.Options(op_libraries=["ops.so"]).save("ops.toml")
    ortkit.Options().save("options.toml")


@pytest.fixture
def refusal(cli):
    """Runs a command that must be refused with no file changed, and gives its message."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def run(command):
        before = contents()
        ran = cli(*command.split())
        assert (ran.status, ran.out) == (2, ""), ran.err
        assert contents() == before
        assert "would replace a file in use" in ran.err
        assert "Give another path" in ran.err
        return ran.err

    return run


@pytest.mark.parametrize("command", EVERY_OUTPUT)
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a/model.data", "the weights of"),
        ("inputs.npz --inputs inputs.npz", "--inputs"),
        ("arrays/x.npy --inputs arrays", "--inputs"),
        ("arrays/nested/x.npy --inputs arrays", "--inputs"),
        ("ops.so --options ops.toml", "op_libraries"),
    ],
)
def test_no_output_replaces_what_is_read(refusal, command, arguments, cause):
    assert cause in refusal(f"{command} {arguments}")


@pytest.mark.parametrize("name", ["0.npz", "cat.JPG", "word.wav"])
def test_no_output_replaces_a_sample_in_a_folder(refusal, name):
    Path("samples").mkdir()
    shutil.copy("inputs.npz", Path("samples", name))
    assert "--inputs" in refusal(f"bench a --inputs samples --save-inputs samples/{name}")


def test_a_rerun_may_replace_what_is_no_sample_in_a_folder(cli):
    command = f"{BENCH} --inputs . --output report.json --save-inputs b/saved.npz".split()
    assert [cli(*command).status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("place", ["guarded.py", "guarded"])
@pytest.mark.parametrize("command", ["compare b a --output", "optimize a --output fast --html"])
def test_no_output_replaces_the_metric(refusal, monkeypatch, command, place):
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a metric adds its folder
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("guarded.py").write_text("def score(session): return 1")
    assert "--metric" in refusal(f"{command} guarded.py --metric {place}:score")


@pytest.mark.parametrize("command", [each for each in EVERY_OUTPUT if each != "tune a --output"])
def test_no_output_replaces_the_options(refusal, command):
    assert "options file" in refusal(f"{command} options.toml --options options.toml").lower()


@pytest.mark.parametrize(
    ("command", "one", "other"),
    [(name, *pair) for name, flags in WRITES.items() for pair in itertools.combinations(flags, 2)],
)
def test_two_outputs_cannot_share_a_file(refusal, command, one, other):
    message = refusal(f"{command} {one} new {other} a/../new")
    assert one in message
    assert other in message


@pytest.mark.parametrize("target", ["model.onnx", "model.data"])
def test_a_coarse_model_given_as_a_folder_is_kept(refusal, target):
    assert str(Path("b/model.onnx")) in refusal(f"bench a --coarse-model b --output b/{target}")


needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="symlinks need a privilege")


@pytest.mark.parametrize(
    "link", [pytest.param(Path.symlink_to, marks=needs_symlinks), Path.hardlink_to]
)
def test_a_link_to_the_weights_is_the_weights(refusal, link):
    link(Path("report"), Path("a/model.data").absolute())
    assert "the weights of" in refusal("bench a --output report")


@needs_symlinks
def test_the_target_of_linked_weights_is_kept(refusal):
    Path("a/model.data").symlink_to(Path(shutil.move("a/model.data", "blob")).absolute())
    assert "the weights of" in refusal("bench a --output blob")


def test_inputs_under_the_home_folder_are_kept(refusal, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert "--inputs" in refusal("bench a --inputs ~/inputs.npz --output inputs.npz")


@pytest.mark.parametrize("output", ["a/report.json", "arrays/report.json"])
def test_an_earlier_report_beside_the_model_or_the_inputs_is_replaced(cli, output):
    Path(output).write_text("old")
    ran = cli(*BENCH.split(), "--inputs", "arrays", "--output", output)
    assert ran.status == 0, ran.err
    assert '"kind": "bench"' in Path(output).read_text()


def test_tune_may_update_its_own_options_file(cli):
    ran = cli("tune", "a", "--options=options.toml", "--output=options.toml", "--budget=0.001")
    assert "--budget of 0.001 s is too short" in ran.err


def test_a_damaged_model_is_still_explained_by_loading(cli):
    Path("a/model.onnx").write_bytes(Path("a/model.onnx").read_bytes()[:30])
    Path("report.json").write_text("old")
    assert cli(*BENCH.split(), "--output", "report.json").err == cli(*BENCH.split()).err
    assert Path("report.json").read_text() == "old"


@pytest.mark.parametrize(
    "command", ["bench a --output", "compare b a --output", "optimize a --output fast --html"]
)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_report_does_not_replace_the_models_settings(refusal, command, name):
    Path("a", name).write_text("{}")
    assert "the settings of" in refusal(f"{command} a/{name}")
