"""Padding, beams and going back: each row of a State decodes as its whole text does alone."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

import decoders
from decoders import VOCABULARY, WIDTH
from ortkit.errors import InputError, LimitError, ModelError
from ortkit.plugin.provider import Provider
from ortkit.runtime import NativeBinding
from ortkit.session.stateful import storage

close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
WINDOW, ROOM = 4, 96


def last_logits_only():
    proto = decoders.rotary()
    proto.graph.node[-1].output[0] = "all_logits"
    proto.graph.node.append(decoders.node("Gather", ["all_logits", "final"], ["logits"], axis=1))
    proto.graph.initializer.append(helper.make_tensor("final", 7, [1], [-1]))
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    return proto


def not_in_place():
    proto = decoders.rotary()
    proto.graph.node.append(decoders.node("Shape", ["past_key_values.0.key"], ["unused"]))
    return proto


# How to build each, where it takes padding, and whether all of a step's logits are causal.
KINDS = {
    "growing": (decoders.masked, "anywhere", True),
    "in place": (decoders.rotary, "anywhere", True),
    "not in place": (not_in_place, "anywhere", True),
    "last logits": (last_logits_only, "anywhere", False),
    "fixed": (partial(decoders.grouped_and_fixed, ROOM), "anywhere", True),
    "window": (partial(decoders.masked, WINDOW), "in front", True),
    "recurrent": (decoders.recurrent, None, True),
    "merged": (decoders.merged, None, False),
    "scattered": (partial(decoders.scattered, ROOM), None, False),
}


def alone(session, text, heard=None):
    """The logits of one plain run on a whole text."""
    count, feeds = len(text), {}
    known = {
        "input_ids": [text],
        "attention_mask": [[1] * count],
        "position_ids": [range(count)],
        "position": [0],
        "use_cache": [False],
        "encoder_hidden_states": [heard],
    }
    sizes = {"batch": 1, "size": decoders.HEAD_SIZE}
    for name, spec in session.inputs.items():
        shape = [dim if isinstance(dim, int) else sizes.get(dim, 0) for dim in spec.shape]
        feeds[name] = np.array(known[name] if name in known else np.zeros(shape), spec.dtype)
    if "attention_mask" in feeds and session.inputs["attention_mask"].shape[1] == ROOM:
        feeds["attention_mask"] = np.pad(feeds["attention_mask"], [(0, 0), (0, ROOM - count)])
    return session.run(feeds)["logits"][0]


class Walk:
    """A state, and the texts that it should hold. Padding is -1."""

    def __init__(self, kind, session, reference, random):
        self.kind, self.session, self.reference, self.random = kind, session, reference, random
        self.state, rows = session.stateful(), random.integers(1, 4)
        self.texts = np.zeros((rows, 0), np.int64)
        self.heard = random.normal(size=(rows, 3, WIDTH)).astype("f")
        if kind == "merged":
            self.state.reset({"encoder_hidden_states": self.heard})

    def step(self):
        random, (_, padding, is_causal) = self.random, KINDS[self.kind]
        rows, length = self.texts.shape
        ids = random.integers(VOCABULARY, size=(rows, random.choice([1, 1, 1, 2, 4])))
        real = np.ones(ids.shape, bool)
        if padding == "anywhere" and random.random() < 0.4:
            real = random.random(ids.shape) < 0.6
        elif padding and not length:
            real = np.arange(ids.shape[1]) >= random.integers(ids.shape[1], size=(rows, 1))
        self.texts = np.c_[self.texts, np.where(real, ids, -1)]
        feeds, mask = {"input_ids": ids}, (self.texts >= 0).astype(np.int64)
        if padding and (not real.all() or random.random() < 0.2):
            spare = ROOM - mask.shape[1] if self.kind == "fixed" else 0
            feeds["attention_mask"] = np.pad(mask, [(0, 0), (0, spare)])
        if "position_ids" in self.session.inputs and random.random() < 0.3:
            feeds["position_ids"] = np.where(mask, mask.cumsum(axis=1) - 1, 1)[:, length:]
        logits = self.state.run(feeds)["logits"]
        for row in np.flatnonzero(real.any(axis=1) if is_causal else real[:, -1]):
            text = self.texts[row][self.texts[row] >= 0]
            expected = alone(self.reference, text, self.heard[row])
            if is_causal:
                close(logits[row, real[row]], expected[-real[row].sum() :])
            else:
                close(logits[row, -1], expected[-1])

    def reorder(self):
        count = len(self.texts)
        rows = self.random.integers(count, size=self.random.choice([count, count, 1, 4]))
        self.state.reorder(rows)
        self.texts, self.heard = self.texts[rows], self.heard[rows]

    def rewind(self):
        length = self.texts.shape[1]
        count = self.random.integers(1, 4)
        if (
            count > length
            or self.kind == "recurrent"
            or (self.kind == "window" and length > WINDOW)
        ):
            with pytest.raises(InputError, match=r"cannot go back|count must be"):
                self.state.rewind(count)
        else:
            self.state.rewind(count)
            self.texts = self.texts[:, : length - count]

    def copy(self):
        self.state, other = self.random.permutation([self.state, self.state.copy()])
        other.reorder(np.arange(len(self.texts))[::-1])
        other.run({"input_ids": np.ones((len(self.texts), 1), np.int64)})

    def restore(self):
        saved = self.state.tensors
        for _ in range(3):
            self.state.run({"input_ids": np.ones((len(self.texts), 1), np.int64)})
        self.state.reset(saved)


@pytest.mark.parametrize("kind", KINDS)
def test_any_sequence_of_changes_equals_plain_runs(engine, provider, kind, monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_CAPACITY", 4)
    proto = KINDS[kind][0]()
    try:
        session, reference = (engine.session(proto, provider=each) for each in (provider, "cpu"))
    except ModelError:
        if kind != "scattered":
            raise
        pytest.skip("This runtime has no TensorScatter.")
    for seed in range(12 if provider == "cpu" else 3):
        walk = Walk(kind, session, reference, random := np.random.default_rng(seed))
        walk.step()
        changes = [walk.reorder, walk.reorder, walk.rewind, walk.copy, walk.restore]
        for _ in range(24):
            (walk.step if random.random() < 0.55 else random.choice(changes))()
            assert walk.state.length == walk.texts.shape[1]


def ids(*rows):
    return {"input_ids": np.int64(rows)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.run(ids([4], [5]) | {"attention_mask": np.ones((2, 1), "q")}), r"\[2, 4\]"),
        (lambda s: s.run(ids([4], [5]) | {"attention_mask": np.ones((2, 5), "q")}), r"\[2, 4\]"),
        (lambda s: s.run(ids([4], [5]) | {"attention_mask": np.ones((2, 4), "q")}), "other padd"),
        (
            lambda s: s.run(ids([4], [5]) | {"attention_mask": np.full((2, 4), 2, "q")}),
            "only 1 for",
        ),
        (lambda s: s.run(ids([4], [5]) | {"position_ids": np.int64([[3], [3]])}), r"\[3\], \[2\]"),
        (lambda s: s.run(ids([4])), "has 1 rows, and the state has 2"),
        (lambda s: s.reorder([0, 2]), "from 0 to 1"),
        (lambda s: s.reorder([-1]), "from 0 to 1"),
        (lambda s: s.reorder([]), "at least one"),
        (lambda s: s.reorder([True, False]), "by numbers"),
        (lambda s: s.reorder(1), "must list"),
        (lambda s: s.rewind(-1), "from 0 to the length, 3"),
        (lambda s: s.rewind(1.0), "from 0 to the length, 3"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(engine, change, message):
    session = engine.session(decoders.masked())
    state = session.stateful()
    state.run(ids([1, 2, 3], [0, 7, 8]) | {"attention_mask": np.int64([[1, 1, 1], [0, 1, 1]])})
    with pytest.raises(InputError, match=message):
        change(state)
    close(state.run(ids([4], [9]))["logits"][1, 0], alone(session, [7, 8, 9])[-1])


@pytest.mark.parametrize(
    ("proto", "mask", "message"),
    [
        (decoders.masked(takes_positions=False), [0, 1, 1], "Export it with position_ids"),
        (decoders.masked(WINDOW), [1, 0, 1], "Pad on the left"),
    ],
)
def test_padding_that_cannot_be_exact_is_refused(engine, proto, mask, message):
    with pytest.raises(InputError, match=message):
        engine.session(proto).stateful().run(ids([1, 2, 3]) | {"attention_mask": np.int64([mask])})


@pytest.mark.parametrize("build", [decoders.masked, decoders.rotary])
def test_plain_arrays_need_a_mask_if_there_was_padding(engine, build):
    session, mask = engine.session(build()), np.int64([[1, 1, 1], [0, 1, 1]])
    state = session.stateful()
    state.run(ids([1, 2, 3], [0, 7, 8]) | {"attention_mask": mask})
    state.reset({name: np.asarray(tensor)[::-1] for name, tensor in state.tensors.items()})
    assert state.length == 3
    with pytest.raises(InputError, match="Feed 'attention_mask'"):
        state.run(ids([9], [4]))
    state.run(ids([9], [4]) | {"attention_mask": np.c_[mask[::-1], [1, 1]]})
    close(state.run(ids([5], [5]))["logits"][0, 0], alone(session, [7, 8, 9, 5])[-1])


@pytest.mark.parametrize("build", [decoders.masked, decoders.rotary])
def test_plain_arrays_of_an_earlier_step_need_a_mask_too(engine, build):
    session = engine.session(build())
    state = session.stateful()
    state.run(ids([1, 2, 3], [0, 7, 8]) | {"attention_mask": np.int64([[1, 1, 1], [0, 1, 1]])})
    arrays = {name: np.asarray(tensor) for name, tensor in state.tensors.items()}
    state.run(ids([1], [1]))
    state.reset(arrays)
    with pytest.raises(InputError, match="Feed 'attention_mask'"):
        state.run(ids([4], [9]))
    feeds = ids([4], [9]) | {"attention_mask": np.int64([[1, 1, 1, 1], [0, 1, 1, 1]])}
    close(state.run(feeds)["logits"][1, 0], alone(session, [7, 8, 9])[-1])


@pytest.mark.parametrize("build", [decoders.merged, decoders.masked, decoders.rotary])
def test_tensors_saved_before_the_first_step_start_the_state_again(engine, build):
    session, heard = engine.session(build()), decoders.weights(x=(2, 3, WIDTH))["x"]
    state = session.stateful()
    state.reset({"encoder_hidden_states": heard} if build is decoders.merged else {})
    saved = state.tensors
    expected = state.run(ids([1, 2], [3, 4]))["logits"]
    state.reset(saved)
    close(state.run(ids([1, 2], [3, 4]))["logits"], expected)


@pytest.mark.parametrize("rows", ["n", None])
def test_reorder_moves_a_state_whose_batch_is_a_late_axis(engine, rows):
    tensor, node = decoders.tensor, decoders.node
    nodes = [
        node("Add", ["x", "a"], ["new_a"]),
        node("Add", ["x", "b"], ["new_b"]),
        node("Sub", ["new_a", "new_b"], ["y"]),
    ]
    near, far = [rows, 2], [1, 1, rows, 2]
    inputs = [tensor("x", near), tensor("a", near), tensor("b", far)]
    outputs = [tensor("y", far), tensor("new_a", near), tensor("new_b", far)]
    session = engine.session(decoders.model(nodes, inputs, outputs))
    state, feeds = session.stateful({"new_a": "a", "new_b": "b"}), {"x": np.eye(2, dtype="f")}
    state.run(feeds)
    state.reorder([1, 0])
    assert not state.run(feeds)["y"].any()


def with_mask_of(element, *, adds=False):
    proto = decoders.masked()
    proto.graph.input[1].type.tensor_type.elem_type = element
    if adds:
        cast = next(each for each in proto.graph.node if each.output == ["flags"])
        cast.CopyFrom(decoders.node("Greater", ["attention_mask", "lowest"], ["flags"]))
    return proto


@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT32])
def test_a_mask_of_ones_and_zeros_is_made_in_any_type(engine, element):
    session = engine.session(with_mask_of(element))
    state, mask = session.stateful(), np.array([[0, 1, 1]], session.inputs["attention_mask"].dtype)
    state.run(ids([0, 7, 8]) | {"attention_mask": mask})
    for token in range(3):
        logits = state.run(ids([token]))["logits"]
    close(logits[0, 0], alone(session, [7, 8, 0, 1, 2])[-1])


def test_a_mask_of_other_floats_is_left_to_the_caller(engine):
    state = engine.session(with_mask_of(TensorProto.FLOAT, adds=True)).stateful()
    with pytest.raises(InputError, match="attention_mask"):
        state.run(ids([7, 8]))
    mask = np.float32([[-np.inf, 0, 0]])
    feeds = ids([0, 7, 8]) | {"attention_mask": mask, "position_ids": np.int64([[0, 0, 1]])}
    close(state.run(feeds)["logits"][0, -1], alone(engine.session(decoders.masked()), [7, 8])[-1])


def hybrid(*, masks):
    """Attention beside a sum that fades with each step, and from which padding may be kept."""
    proto, node = decoders.masked(), decoders.node
    proto.graph.node.extend(
        [
            node("Cast", ["attention_mask"], ["weight"], to=TensorProto.FLOAT),
            node("ReduceMin", ["weight"], ["least"], axes=[1]),
            node("ReduceMean", ["hidden"], ["mean"], axes=[1], keepdims=0),
            node("Mul", ["mean", "least" if masks else "mean"], ["term"]),
            node("Tanh", ["sum"], ["faded"]),
            node("Add", ["faded", "term"], ["new_sum"]),
        ]
    )
    proto.graph.input.append(decoders.tensor("sum", ["batch", WIDTH]))
    proto.graph.output.append(decoders.tensor("new_sum", ["batch", WIDTH]))
    return proto


@pytest.mark.parametrize(
    ("masks", "taken", "refused"), [(True, [0, 1, 1], [1, 0, 1]), (False, [1, 1, 0], [0, 1, 1])]
)
def test_padding_that_would_stay_in_a_recurrent_state_is_refused(engine, masks, taken, refused):
    state = engine.session(hybrid(masks=masks)).stateful()
    with pytest.raises(InputError, match="recurrent state"):
        state.run(ids([1, 2, 3]) | {"attention_mask": np.int64([refused])})
    state.run(ids([1, 2, 3]) | {"attention_mask": np.int64([taken])})
    assert state.length == 3


def test_lengths_that_attention_takes_as_inputs_are_made(engine):
    proto = decoders.rotary()
    del proto.graph.node[1:7], proto.graph.input[1]
    proto.graph.input.append(decoders.tensor("last", ["batch"], np.int32))
    proto.graph.input.append(decoders.tensor("total_length", [], np.int32))
    state = engine.session(proto).stateful()
    state.run(ids([1, 2, 3], [7, 8, 0]) | {"last": np.int32([2, 1])})
    with pytest.raises(InputError, match="must be 4"):
        state.run(ids([4], [9]) | {"total_length": np.int32(5)})
    expected = alone(engine.session(decoders.rotary()), [7, 8, 9])
    close(state.run(ids([4], [9]))["logits"][1, 0], expected[-1])


def test_a_window_in_the_operator_starts_with_room(engine):
    proto, reference = decoders.rotary(), decoders.rotary()
    for each, attributes in ((proto, {"sliding_window_cache": 1}), (reference, {})):
        for node in (n for n in each.graph.node if n.op_type == "GroupQueryAttention"):
            given = attributes | {"local_window_size": WINDOW}
            node.attribute.extend(helper.make_attribute(*pair) for pair in given.items())
    try:
        state = engine.session(proto).stateful()
    except ModelError:
        pytest.skip("This runtime has no sliding_window_cache.")
    text = list(range(10))
    for end in range(3, 11):
        logits = state.run(ids(text[state.length : end]))["logits"]
    close(logits[0, -1], alone(engine.session(reference), text)[-1])


def test_single_tokens_bind_nothing_again_and_stop_at_max_length(engine, monkeypatch):
    state = engine.session(decoders.rotary(), provider="cpu").stateful(max_length=6)
    state.run(ids([1, 2]))
    state.run(ids([3]))
    state.run(ids([4]))
    monkeypatch.delattr(NativeBinding, "bind_all")
    for token in range(2):
        state.run(ids([token]))
    with pytest.raises(LimitError, match="7 tokens, and max_length is 6"):
        state.run(ids([1]))


@pytest.mark.parametrize("build", [decoders.masked, decoders.rotary, decoders.recurrent])
@pytest.mark.parametrize("hold", [lambda a: a[0][-1], memoryview, np.from_dlpack])
def test_a_result_that_is_held_in_any_way_is_never_written_again(engine, build, hold):
    state, held = engine.session(build()).stateful(), []
    for token in range(20):
        view = hold(state.run(ids([token]))["logits"])
        if token % 3:
            held.append((view, np.array(view)))
        del view
    for view, values in held:
        np.testing.assert_array_equal(view, values)


@pytest.mark.parametrize(
    ("build", "name", "shape"), [(decoders.cell, "u", (-1, 4)), (decoders.lstm, "x", (1, -1, 4))]
)
@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1)])
def test_streams_change_in_number_only_by_reorder(engine, build, name, shape, first, second):
    session = engine.session(build())
    links = decoders.CELL_LINKS if build is decoders.cell else None
    state, single = session.stateful(links), session.stateful(links)
    values = np.arange(12, dtype="f").reshape(3, 4) / 10
    state.run({name: values[:first].reshape(shape)})
    feeds = {name: values[[2] * second].reshape(shape)}
    with pytest.raises(InputError, match=f"has {second} rows, and the state has {first}"):
        state.run(feeds)
    state.reorder([first - 1] * second)
    for row in (first - 1, 2):
        expected = single.run({name: values[row].reshape(shape)})["y"]
    close(state.run(feeds)["y"].reshape(second, -1), expected.reshape(1, -1).repeat(second, 0))


def test_a_copy_closes_with_its_session(engine):
    session = engine.session(decoders.rotary())
    twin = session.stateful().copy()
    session.close()
    assert twin.closed


@pytest.mark.webgpu
def test_a_cache_never_visits_the_host(engine, monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_CAPACITY", 4)
    state, copy = engine.session(decoders.rotary(), provider="webgpu").stateful(), Provider.copy
    state.run(ids([1, 2, 3]))

    def checked(provider, source, target, *rest, **more):
        assert len(source.shape) < 4 or source.storage is target.storage is None
        copy(provider, source, target, *rest, **more)

    monkeypatch.setattr(Provider, "copy", checked)
    state.run(ids([4, 5]))
    state.reorder([0, 0])
    state.copy().rewind(2)
    for graph in state._state.store.mover._graphs.values():
        assert not graph.native.cpu_nodes
