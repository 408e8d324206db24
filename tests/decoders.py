"""Small models that carry state, and the plain loop that a State must equal."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser

from graphs import model, node, tensor

I64 = np.int64
VOCABULARY, HEADS, HEAD_SIZE, POSITIONS = 50, 2, 16, 4096
WIDTH = HEADS * HEAD_SIZE
KINDS = ("key", "value")
CELL_LINKS = {"b": "a"}


def weights(seed=0, **shapes):
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}


def _attend(layer, hidden, keys, values):
    return [
        node("Reshape", [hidden, "to_heads"], [f"{layer}.split"]),
        node("Transpose", [f"{layer}.split"], [f"{layer}.query"], perm=[0, 2, 1, 3]),
        node("Transpose", [keys], [f"{layer}.turned"], perm=[0, 1, 3, 2]),
        node("MatMul", [f"{layer}.query", f"{layer}.turned"], [f"{layer}.scores"]),
        node("Softmax", [f"{layer}.scores"], [f"{layer}.shares"]),
        node("MatMul", [f"{layer}.shares", values], [f"{layer}.mixed"]),
        node("Transpose", [f"{layer}.mixed"], [f"{layer}.back"], perm=[0, 2, 1, 3]),
        node("Reshape", [f"{layer}.back", "from_heads"], [f"{layer}.joined"]),
        node("Add", [hidden, f"{layer}.joined"], [f"{layer}.out"]),
    ]


def _project(source, kind, result):
    return [
        node("MatMul", [source, kind], [f"{result}.flat"]),
        node("Reshape", [f"{result}.flat", "to_heads"], [f"{result}.split"]),
        node("Transpose", [f"{result}.split"], [result], perm=[0, 2, 1, 3]),
    ]


def _common():
    square = (WIDTH, WIDTH)
    found = weights(words=(VOCABULARY, WIDTH), head=(WIDTH, VOCABULARY), key=square, value=square)
    return found | {"to_heads": [0, 0, HEADS, HEAD_SIZE], "from_heads": [0, 0, WIDTH]}


IDS = tensor("input_ids", ["batch", "new"], I64)
LOGITS = tensor("logits", ["batch", "new", VOCABULARY])
EMBED = node("Gather", ["words", "input_ids"], ["0.out"])


def growing(layers=2):
    """A decoder that appends to its cache with Concat, as those exported from PyTorch do."""
    nodes, inputs, outputs = [EMBED], [IDS], [LOGITS]
    for layer in range(layers):
        for kind in KINDS:
            past, present = f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"
            nodes += _project(f"{layer}.out", kind, f"{layer}.new_{kind}")
            nodes.append(node("Concat", [past, f"{layer}.new_{kind}"], [present], axis=2))
            inputs.append(tensor(past, ["batch", HEADS, "past", HEAD_SIZE]))
            outputs.append(tensor(present, ["batch", HEADS, "total", HEAD_SIZE]))
        nodes += _attend(layer + 1, f"{layer}.out", *(f"present.{layer}.{k}" for k in KINDS))
    nodes.append(node("MatMul", [f"{layers}.out", "head"], ["logits"]))
    return model(nodes, inputs, outputs, _common())


def grouped(layers=2):
    """A decoder of GroupQueryAttention, whose head size is not declared."""
    nodes = [
        EMBED,
        node("Cast", ["attention_mask"], ["ones"], to=6),
        node("ReduceSum", ["ones", "one"], ["counts"], keepdims=0),
        node("Sub", ["counts", "unit"], ["last"]),
        node("Shape", ["attention_mask"], ["mask_shape"]),
        node("Gather", ["mask_shape", "axis"], ["length"]),
        node("Cast", ["length"], ["total_length"], to=6),
    ]
    inputs, outputs = [IDS, tensor("attention_mask", ["batch", "total"], I64)], [LOGITS]
    for layer in range(layers):
        hidden, new = f"{layer}.out", [f"{layer}.{kind}" for kind in KINDS]
        pasts = [f"past_key_values.{layer}.{kind}" for kind in KINDS]
        presents = [f"present.{layer}.{kind}" for kind in KINDS]
        nodes += [node("MatMul", [hidden, kind], [f"{layer}.{kind}"]) for kind in KINDS]
        nodes += [
            node(
                "GroupQueryAttention",
                [hidden, *new, *pasts, "last", "total_length"],
                [f"{layer}.attended", *presents],
                domain="com.microsoft",
                num_heads=HEADS,
                kv_num_heads=HEADS,
            ),
            node("Add", [hidden, f"{layer}.attended"], [f"{layer + 1}.out"]),
        ]
        inputs += [tensor(name, ["batch", HEADS, "past", "size"]) for name in pasts]
        outputs += [tensor(name, ["batch", HEADS, "total", "size"]) for name in presents]
    nodes.append(node("MatMul", [f"{layers}.out", "head"], ["logits"]))
    constants = {"one": [1], "axis": np.int64(1), "unit": np.int32(1)}
    shared = {name: each for name, each in _common().items() if "heads" not in name}
    return model(nodes, inputs, outputs, shared | constants, domains=["com.microsoft"])


def grouped_and_fixed(length=24):
    """The same with a cache and a mask of one length, as exports for graph capture have."""
    proto = grouped()
    del proto.graph.node[4:7]
    proto.graph.initializer.append(numpy_helper.from_array(np.int32(length), "total_length"))
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in ("past", "total"):
                dim.dim_value = length
    return proto


def rotary():
    """A grouped decoder whose results depend on each token's position."""
    proto = grouped()
    angles = np.outer(np.arange(256), 0.5 ** np.arange(HEAD_SIZE // 2)).astype("f")
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    proto.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in tables.items())
    for each in proto.graph.node:
        if each.op_type == "GroupQueryAttention":
            each.input.extend(tables)
            each.attribute.append(helper.make_attribute("do_rotary", 1))
    return proto


def masked(window=None, takes_positions=True):
    """A causal decoder with a mask and learned positions. Its cache may keep only a window."""
    positions = ", int64[batch, new] position_ids" if takes_positions else ""
    proto = parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
    g (int64[batch, new] input_ids, int64[batch, total] attention_mask{positions},
       float[batch, past, {WIDTH}] past_key)
        => (float[batch, new, {VOCABULARY}] logits, float[batch, kept, {WIDTH}] present_key) {{
        before = Shape<start=1, end=2>(past_key)  start = Squeeze(before)
        added = Shape<start=1, end=2>(input_ids)  count = Squeeze(added)  end = Add(start, count)
        own = Range(start, end, unit)  all = Range(nought, end, unit)
        word = Gather(words, input_ids)
        place = Gather(places, {"position_ids" if takes_positions else "own"})
        hidden = Add(word, place)  key = MatMul(hidden, projection)
        keys = Concat<axis=1>(past_key, key)
        present_key = {"Slice(keys, first, last, one)" if window else "Identity(keys)"}
        column = Unsqueeze(own, one)  age = Sub(column, all)
        causal = GreaterOrEqual(age, nought)  recent = LessOrEqual(age, oldest)
        near = And(causal, recent)
        flags = Cast<to=9>(attention_mask)  real = Unsqueeze(flags, one)  seen = And(near, real)
        turned = Transpose<perm=[0, 2, 1]>(keys)  scores = MatMul(hidden, turned)
        allowed = Where(seen, scores, lowest)  shares = Softmax(allowed)
        mixed = MatMul(shares, keys)  logits = MatMul(mixed, head)
    }}""")
    constants = weights(
        words=(VOCABULARY, WIDTH),
        places=(256, WIDTH),
        projection=(WIDTH, WIDTH),
        head=(WIDTH, VOCABULARY),
    )
    integers = {"nought": 0, "unit": 1, "one": [1], "oldest": window or 256}
    integers |= {"first": [-window], "last": [2**62]} if window else {}
    constants |= {name: np.array(each, I64) for name, each in integers.items()}
    constants["lowest"] = np.array(-1e30, "f")
    proto.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in constants.items())
    return proto


def recurrent():
    """A language model of one GRU."""
    nodes = [
        EMBED,
        node("Transpose", ["0.out"], ["steps"], perm=[1, 0, 2]),
        node("GRU", ["steps", "w", "r", "", "", "state"], ["all", "new_state"], hidden_size=WIDTH),
        node("Squeeze", ["all", "one"], ["each"]),
        node("Transpose", ["each"], ["hidden"], perm=[1, 0, 2]),
        node("MatMul", ["hidden", "head"], ["logits"]),
    ]
    gates, shape = (1, 3 * WIDTH, WIDTH), [1, "batch", WIDTH]
    found = weights(words=(VOCABULARY, WIDTH), head=(WIDTH, VOCABULARY), w=gates, r=gates)
    inputs, outputs = [IDS, tensor("state", shape)], [LOGITS, tensor("new_state", shape)]
    return model(nodes, inputs, outputs, found | {"one": [1]})


def in_float16(proto):
    """A grouped decoder as it is exported for a GPU. CUDA has no float32 kernel for it."""
    graph = proto.graph
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    for weight in graph.initializer:
        if weight.data_type == TensorProto.FLOAT:
            half = numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(numpy_helper.from_array(half, weight.name))
    return proto


def merged():
    """An encoder-decoder's two decoders under one If, as Whisper's are."""
    caches = [f"0.{part}.{kind}" for part in ("decoder", "encoder") for kind in KINDS]

    def branch(has_past):
        nodes, cross = [EMBED], [f"0.encoder.{kind}" for kind in KINDS]
        for kind in KINDS:
            own, other = f"0.decoder.{kind}", f"0.encoder.{kind}"
            nodes += _project("0.out", kind, f"new_{kind}" if has_past else own)
            if has_past:
                empty = numpy_helper.from_array(np.zeros((0, HEADS, 1, HEAD_SIZE), "f"))
                nodes += [
                    node("Concat", [f"past_key_values.{own}", f"new_{kind}"], [own], axis=2),
                    node("Constant", [], [other], value=empty),
                ]
            else:
                nodes += _project("encoder_hidden_states", kind, other)
        nodes += _attend(1, "0.out", *caches[:2])
        nodes += _attend(2, "1.out", *(f"past_key_values.{n}" if has_past else n for n in cross))
        nodes.append(node("MatMul", ["2.out", "head"], ["scores"]))
        return helper.make_graph(
            nodes, "branch", [], [tensor(n, None) for n in ("scores", *caches)]
        )

    def cache(prefix, name, length):
        steps = "frames" if "encoder" in name else length
        return tensor(f"{prefix}.{name}", ["batch", HEADS, steps, HEAD_SIZE])

    inputs = [IDS, tensor("encoder_hidden_states", ["batch", "frames", WIDTH])]
    inputs += [cache("past_key_values", name, "past") for name in caches]
    outputs = [LOGITS, *(cache("present", name, "total") for name in caches)]
    names = [each.name for each in outputs]
    choice = node("If", ["use_cache"], names, then_branch=branch(True), else_branch=branch(False))
    return model([choice], [*inputs, tensor("use_cache", [1], bool)], outputs, _common())


def scattered(length=12):
    """A decoder whose cache has a fixed size, and is written at the position that is fed."""
    nodes = [
        EMBED,
        *_project("0.out", "key", "new"),
        node("TensorScatter", ["past", "new", "position"], ["present"]),
        *_attend(1, "0.out", "present", "present"),
        node("MatMul", ["1.out", "head"], ["logits"]),
    ]
    shape = ["batch", HEADS, length, HEAD_SIZE]
    inputs = [IDS, tensor("position", ["batch"], I64), tensor("past", shape)]
    return model(nodes, inputs, [LOGITS, tensor("present", shape)], _common(), opset=24)


def lstm(size=8):
    """A recurrent layer whose state has names that say nothing, in the opposite order."""
    nodes = [node("LSTM", ["x", "w", "r", "", "", "a", "b"], ["y", "q", "p"], hidden_size=size)]
    inputs = [tensor("x", [None, None, 4]), *(tensor(name, [1, None, size]) for name in "ab")]
    outputs = [tensor("y", [None, 1, None, size]), *(tensor(n, [1, None, size]) for n in "pq")]
    return model(nodes, inputs, outputs, weights(w=(1, 4 * size, 4), r=(1, 4 * size, size)))


def cell(size=8, features=4):
    """b = tanh(uW + aR) and y = bV: a recurrent cell in plain arithmetic."""
    nodes = [
        node("MatMul", ["u", "w"], ["seen"]),
        node("MatMul", ["a", "r"], ["recalled"]),
        node("Add", ["seen", "recalled"], ["sum"]),
        node("Tanh", ["sum"], ["b"]),
        node("MatMul", ["b", "v"], ["y"]),
    ]
    inputs = [tensor("u", [None, features]), tensor("a", [None, size])]
    head = (size, size if features == size else 3)
    outputs = [tensor("y", [None, head[1]]), tensor("b", [None, size])]
    return model(nodes, inputs, outputs, weights(w=(features, size), r=(size, size), v=head))


def renamed(proto, names):
    """The model with other names for some of its values."""
    graph = proto.graph
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for each in graph.node:
        for listed in (each.input, each.output):
            listed[:] = [names.get(name, name) for name in listed]
    return proto


def text_steps(session, lengths=(5, 1, 1, 1, 1, 1), batch=1, seed=0):
    """The feeds of steps of so many tokens each."""
    random, total = np.random.default_rng(seed), 0
    heard = random.normal(size=(batch, 7, WIDTH)).astype("f")
    for length in lengths:
        total += length
        feeds = {
            "input_ids": random.integers(VOCABULARY, size=(batch, length), dtype=I64),
            "attention_mask": np.ones((batch, total), I64),
            "encoder_hidden_states": heard,
        }
        yield {name: value for name, value in feeds.items() if name in session.inputs}


def empty_cache(session, batch=1):
    pasts = {name: spec for name, spec in session.inputs.items() if name.startswith("past")}
    return {name: np.zeros((batch, HEADS, 0, HEAD_SIZE), s.dtype) for name, s in pasts.items()}


def plain_loop(session, steps, state, links):
    """Each step's other outputs, with the state fed back by hand."""
    for number, feeds in enumerate(steps):
        flag = {"use_cache": np.array([number > 0])} if "use_cache" in session.inputs else {}
        outputs = session.run(feeds | state | flag)
        new = {name: outputs.pop(output) for output, name in links.items()}
        state = state | {name: value for name, value in new.items() if len(value)}
        yield outputs


def check(state, session, steps, initial, tolerance=1e-4):
    steps = list(steps)
    expected = plain_loop(session, steps, initial, state.links)
    got = [state.run(feeds) for feeds in steps]  # kept, so that none may overwrite another
    for actual, wanted in zip(got, expected, strict=True):
        assert actual.keys() == wanted.keys()
        for name, value in wanted.items():
            assert actual[name].shape == value.shape
            np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance / 10)


def live(state, name):
    """The buffer that a state's steps use, of which `tensors` gives only a copy."""
    return state._state.store.contents.buffers[name]


def frames(count, shape, name="x"):
    return [{name: x} for x in np.random.default_rng(0).normal(size=(count, *shape)).astype("f")]
