"""One Model serves a whole load."""

import gc
import weakref

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import graphs
import ortkit
from ortkit.lazy_model import Model
from ortkit.model import graph
from ortkit.model.source import locate
from ortkit.session import analysis_of, model_of


def large():
    return graphs.model(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        [graphs.tensor("x", ("n", 600))],
        [graphs.tensor("y", ("n", 600))],
        {"w": np.ones((600, 600), np.float32)},
    )


def test_a_pool_reads_its_graph_once(tmp_path, monkeypatch):
    reads, read = [], graph.read_structure
    monkeypatch.setattr(graph, "read_structure", lambda each: reads.append(each) or read(each))
    path = graphs.save(large(), tmp_path / "model.onnx")
    with ortkit.Engine().pool(path, provider="cpu", batching=ortkit.Batching()) as pool:
        pool.warmup()
        pool.sessions[0].scratchpad().run({"x": np.ones((3, 600), np.float32)})
    assert len(reads) == 1


def test_the_analysis_knows_custom_operators():
    def infer(ctx):
        ctx.set_output_shape(0, (ctx.input_shape(0)[0], 7))

    operator = ortkit.Operator("com.example", "Seven", infer, kernel=lambda *_: None)
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17, "com.example" : 1]>
        seven (float[n, 2] x) => (float[?, ?] y) { y = com.example.Seven(x) }
    """)
    session = ortkit.Engine(operators=[operator]).session(proto, provider="cpu")
    assert analysis_of(session).shapes["y"].shape == ("n", 7)


def test_bytes_are_not_kept_but_their_graph_is():
    source = locate(large())
    model = Model(source)
    assert model.source is source
    del source
    assert len(model.source.data) < 1000
    assert model.graph.constant_shape("w") == (600, 600)


def test_closing_a_session_frees_its_model():
    session = ortkit.Engine().session(large(), provider="cpu")
    assert analysis_of(session) is analysis_of(session)
    model = weakref.ref(model_of(session).original)
    session.close()
    gc.collect()
    assert model() is None
    with pytest.raises(ortkit.ClosedError):
        analysis_of(session)
