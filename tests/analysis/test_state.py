"""Finding a model's state from its graph, whatever the names."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import decoders
from ortkit.errors import InputError
from ortkit.session import states_of

WEIGHTS = decoders.weights(w=(4, 4), narrow=(4, 1), kernel=(4, 4, 3), gates=(1, 12, 4))
BOUNDS = {"last_two": [-2], "end": [2**31], "time": [2], "zero": [0], "one": [1], "two": [2]}


def parse(text):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {text}')
    constants = WEIGHTS | {name: np.int64(each) for name, each in BOUNDS.items()}
    proto.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in constants.items())
    return proto


def streaming(context, tail_of):
    return f"""(float[n,4,t] zed, float[n,4,{context}] k1) => (float[n,4,t] p, float[n,4,2] q) {{
        both = Concat<axis=2>(k1, zed)
        p = Conv(both, kernel)
        q = Slice({tail_of}, last_two, end, time)
    }}"""


STACKED_GRUS = """(float[2,n,4] blob, float[t,n,4] zed) => (float[2,n,4] q, float[1,n,4] p) {
    first = Slice(blob, zero, one, zero)
    second = Slice(blob, one, two, zero)
    steps, a = GRU<hidden_size=4>(zed, gates, gates, , , first)
    between = Squeeze(steps, one)
    unused, b = GRU<hidden_size=4>(between, gates, gates, , , second)
    q = Concat<axis=0>(a, b)
    p = Relu(b)
}"""
# Every value has one shape, so only the gate shows which is state.
GATED = """(float[n,4] u, float[n,4] v) => (float[n,4] p, float[n,4] q) {
    seen = MatMul(u, w)
    gate = Sigmoid(seen)
    kept = Mul(gate, v)
    q = Add(kept, seen)
    p = MatMul(q, w)
}"""
# The result would fit the state's free dims too.
FREE_STATE = GATED.replace("float[n,4] v", "float[a,b] v").replace("[n,4] p", "[n,1] p")


@pytest.mark.parametrize(
    ("text", "links", "shape"),
    [
        (streaming(2, "both"), {"q": "k1"}, (3, 4, 2)),
        (streaming("context", "both"), {"q": "k1"}, (3, 4, 2)),
        (streaming(2, "zed"), {"q": "k1"}, (3, 4, 2)),
        (STACKED_GRUS, {"q": "blob"}, (2, 3, 4)),
        (GATED, {"q": "v"}, (3, 4)),
        (FREE_STATE.replace("MatMul(q, w)", "MatMul(q, narrow)"), {"q": "v"}, (3, 4)),
    ],
)
def test_recurrent_state_under_any_name(engine, text, links, shape):
    session = engine.session(parse(text))
    found = states_of(session).found
    assert found.inputs == links
    assert bool(found.guessed) == ("gate =" in text)
    state = session.stateful(links if found.guessed else None)
    [(name, spec)] = (each for each in session.inputs.items() if each[0] not in links.values())
    assert state.links == links
    sizes = [{"n": 3, "t": 5}.get(dim, dim) for dim in spec.shape]
    steps = [{name: x} for x in np.random.default_rng(0).normal(size=(3, *sizes)).astype("f")]
    zeros = dict.fromkeys(links.values(), np.zeros(shape, "f"))
    for feeds, wanted in zip(steps, decoders.plain_loop(session, steps, zeros, links), strict=True):
        np.testing.assert_array_equal(state.run(feeds)["p"], wanted["p"])


@pytest.mark.parametrize("build", [decoders.growing, decoders.grouped])
def test_the_graph_outweighs_crossed_names(engine, build):
    crossed = {"present.0.key": "present.1.value", "present.1.value": "present.0.key"}
    links = engine.session(decoders.renamed(build(), crossed)).stateful().links
    assert links["present.1.value"] == "past_key_values.0.key"
    assert len(links) == 4


def test_a_piece_of_a_decoder_does_not_feed_its_data_back(engine):
    proto = decoders.grouped()
    del proto.graph.node[0]
    proto.graph.input[0].CopyFrom(decoders.tensor("0.out", ["batch", "new", decoders.WIDTH]))
    proto.graph.output[0].CopyFrom(decoders.tensor("2.out", ["batch", "new", decoders.WIDTH]))
    names = {"0.out": "hidden_states", "2.out": "hidden_states_out"}
    assert len(engine.session(decoders.renamed(proto, names)).stateful().links) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[n,4] a, float[n,4] b) => (float[n,4] p, float[n,4] q) "
            "{ p = MatMul(a, w) q = MatMul(b, w) }",
            "No output of the model seems to be fed back",
        ),
        (
            "(float[n,4] a, float[n,4] b) => (float[n,4] p, float[n,1] q) "
            "{ p = Add(a, b) q = MatMul(p, narrow) }",
            "'p' could be fed as 'a', 'b', and may be state",
        ),
        (
            "(float[n,4] a, float[n,1] b) => (float[n,4] p, float[n,1] q) "
            "{ p = Add(a, b) q = MatMul(a, narrow) }",
            "'p' could be fed as 'a', and may be state",
        ),
        (
            "(float[m,4] a, float[n,4] x) => (float[k,1] p, float[k,4] q) "
            "{ both = Concat<axis=0>(a, x) q = Relu(both) p = MatMul(q, narrow) }",
            "'q' could be fed as 'a', and may be state",
        ),
        (
            "(float[t,4] x, float[p,4] past_key) => (float[] y, float[t,4] present_key) { "
            "present_key = MatMul(x, w) keys = Concat<axis=0>(past_key, present_key) "
            "y = Relu(keys) }",
            "holds only what a step adds to 'past_key'",
        ),
    ],
)
def test_doubts_are_never_settled_silently(engine, text, message):
    with pytest.raises(InputError, match=f"{message}.*links="):
        engine.session(parse(text)).stateful()


def joining(nodes, first="a", second="b", output="q"):
    inputs = f"float[m,4] {first}, float[n,4] {second}"
    return (
        f"({inputs}) => (float[k,4] p, float[k,4] {output}) {{ {nodes} p = MatMul({output}, w) }}"
    )


@pytest.mark.parametrize(
    "text",
    [
        joining("q = Concat<axis=0>(a, b)"),
        joining("q = Concat<axis=0>(a, x)", second="x"),
        joining("q = Concat<axis=0>(x, b)", first="x"),
        joining("seen = MatMul(b, w) q = Concat<axis=0>(a, seen)"),
        joining("both = Concat<axis=0>(a, x) q = Slice(both, zero, two, zero)", second="x"),
        joining("q = Concat<axis=0>(a, b) similar = Gemm<transB=1>(q, q)"),
        joining("row = Unsqueeze(zero, zero) q = ScatterND(a, row, b)"),
    ],
)
def test_adding_to_an_input_is_not_taken_for_a_cache(engine, text):
    session = engine.session(parse(text))
    assert not states_of(session).found.inputs
    with pytest.raises(InputError, match=r"'q' adds to .* may be a cache.*links="):
        session.stateful()


def test_a_concat_is_a_cache_if_names_or_links_say_so(engine):
    named = joining("new_rows = Concat<axis=0>(past_rows, b)", first="past_rows", output="new_rows")
    for text, links in ((named, None), (joining("q = Concat<axis=0>(a, b)"), {"q": "a"})):
        state = engine.session(parse(text)).stateful(links)
        assert [len(state.run({"b": np.ones((2, 4), "f")})["p"]) for _ in range(2)] == [2, 4]


def test_a_mask_that_anything_else_reads_is_not_padded(engine):
    proto = decoders.grouped()
    assert states_of(engine.session(proto)).layout().links[0].in_place.ignores_padding
    proto.graph.output.append(decoders.tensor("length", [], np.int64))
    assert not states_of(engine.session(proto)).layout().links[0].in_place.ignores_padding
