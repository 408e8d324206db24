"""Small models for tests, pinned to an opset and IR version that every supported runtime reads."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node


def tensor(name, shape, dtype=np.float32):
    """A graph input or output. A shape of None leaves the rank unknown."""
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def element_type(dtype):
    if np.dtype(dtype).kind in "OU":
        return TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model(nodes, inputs, outputs, weights=None, *, opset=17, domains=()):
    """A ModelProto. `weights` maps initializer names to arrays."""
    initializers = [_initializer(name, values) for name, values in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    ir_version = 9 if opset < 21 else helper.find_min_ir_version_for(opsets[:1])
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _initializer(name, values):
    array = np.asarray(values)
    if array.dtype.kind == "i" and not hasattr(values, "dtype"):
        array = array.astype(np.int64)  # numpy 1 makes Python's ints int32 on Windows
    return numpy_helper.from_array(array, name)


def unary(op_type, shape=("n", 4), dtype=np.float32, *, opset=17):
    """y = op(x)."""
    x, y = tensor("x", shape, dtype), tensor("y", shape, dtype)
    return model([node(op_type, ["x"], ["y"])], [x], [y], opset=opset)


def double(shape=("n", 4)):
    """y = 2x."""
    x, y = tensor("x", shape), tensor("y", shape)
    return model([node("Mul", ["x", "two"], ["y"])], [x], [y], {"two": np.float32(2)})


def save(proto, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def nonzero():
    """y = the indices at which x is not zero, so that y's shape depends on x's values."""
    x, y = tensor("x", ["n"]), tensor("y", [1, None], np.int64)
    return model([node("NonZero", ["x"], ["y"])], [x], [y])


def lookup():
    """y = table[x], which fails at run time for an index outside 0..2."""
    x, y = tensor("x", ["n"], np.int64), tensor("y", ["n"])
    return model(
        [node("Gather", ["table", "x"], ["y"])], [x], [y], {"table": np.float32([5, 6, 7])}
    )


def countdown():
    """y = x, after a Loop of as many steps as the input "steps" says."""
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Abs", ["before"], ["after"])],
        "body",
        [tensor("step", [], np.int64), tensor("go", [], bool), tensor("before", [1])],
        [tensor("again", [], bool), tensor("after", [1])],
    )
    inputs = [tensor("steps", [], np.int64), tensor("x", [1])]
    return model([node("Loop", ["steps", "", "x"], ["y"], body=body)], inputs, [tensor("y", [1])])


def steps(count):
    return {"steps": np.array(count, np.int64), "x": np.float32([1])}


FOREVER = 2**62
