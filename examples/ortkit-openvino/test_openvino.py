import shlex
from pathlib import Path

import numpy as np
import onnx.parser
import ortkit_openvino
import pytest

import ortkit
from ortkit.cli import main
from ortkit.testing import ProviderConformance


class TestOpenVino(ProviderConformance):
    provider = "openvino"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path))
    return tmp_path


def load(scale=2, **options):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        scaled (float[n] x) => (float[n] y) <float scale = {{{scale}}}> {{
            product = Mul(x, scale)
            y = Neg(product)
        }}
    """)
    session = ortkit.Engine().session(model, provider="openvino", provider_options=options)
    assert session.run({"x": np.ones(3, np.float32)})["y"].tolist() == [-scale] * 3
    return session.placement()["openvino"]


@pytest.mark.skipif(not ortkit_openvino.has_ir_reader(), reason="see add_ir_reader.sh")
def test_the_cache_is_hit_only_by_the_same_model_and_precision():
    nodes = [load(), load(), load(3), load(precision="BF16"), load(precision="BF16"), load()]
    assert nodes == [2, 1, 2, 2, 1, 1]  # a compiled graph is one EPContext node


def test_an_id_beyond_its_table_is_refused_from_the_cache_too():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        lookup (int64[n] ids) => (float[n] y) <float[3] table = {5, 6, 7}> {
            y = Gather(table, ids)
        }
    """)
    for _ in range(2):
        with pytest.raises(ortkit.LimitError, match="ids"):
            ortkit.Engine().session(model, provider="openvino").run({"ids": np.int64([3])})


def test_nothing_is_cached_that_could_not_be_read(cache, monkeypatch):
    monkeypatch.setattr(ortkit_openvino, "has_ir_reader", lambda: False)
    assert (load(), load(), list(cache.rglob("*.onnx"))) == (2, 2, [])


def test_an_unknown_precision_is_refused():
    with pytest.raises(ortkit.OptionsError, match=r"one of FP32.*not 'INT8'"):
        load(precision="int8")


def test_the_commands_in_the_readme():
    lines = Path(__file__).with_name("README.md").read_text(encoding="utf-8").splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("ortkit ")]
    assert {main([*command, "--iterations", "2"]) for command in commands} == {0}
