"""The nodes of one guard."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortkit.model.guards import failing_name, passing_name
from ortkit.runtime.fatal import GUARD_MARK

_EXPAND_SINCE, _INTEGERS_COMPARE_SINCE, _SLICE_HAS_INPUTS_SINCE = 8, 9, 10


class Nodes(list[NodeProto]):
    """Collects the nodes that lead to the value `result`, and names them after it."""

    def __init__(self, result: str, opset: int) -> None:
        super().__init__()
        self.result, self.opset = result, opset

    def add(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Adds a node, and returns its output."""
        output = f"{self.result}/{GUARD_MARK} {len(self)}"
        self.append(helper.make_node(op_type, inputs, [output], name or output, **attributes))
        return output

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def slice(self, vector: str, start: int, stop: int | None) -> str:
        stop = 2**31 - 1 if stop is None else stop
        if self.opset < _SLICE_HAS_INPUTS_SINCE:
            return self.add("Slice", vector, starts=[start], ends=[stop])
        return self.add("Slice", vector, self.constant([start]), self.constant([stop]))

    def is_nonzero(self, value: str) -> str:
        return self.add("Cast", value, to=TensorProto.BOOL)

    def compare(self, op_type: str, integers: str, int64: str) -> str:
        if op_type == "Equal" or self.opset >= _INTEGERS_COMPARE_SINCE:
            return self.add(op_type, self.add("Cast", integers, to=TensorProto.INT64), int64)
        pair = [self.add("Cast", each, to=TensorProto.FLOAT) for each in (integers, int64)]
        return self.add(op_type, *pair)

    def any(self, flags: str) -> str:
        """Whether any item is true. Unlike a maximum, a sum of no items is defined."""
        ones = self.add("Cast", flags, to=TensorProto.FLOAT)
        return self.is_nonzero(self.add("ReduceSum", ones, keepdims=0))

    def any_outside(self, integers: str, low: str, high: str) -> str:
        tests = self.compare("Less", integers, low), self.compare("Greater", integers, high)
        return self.any(self.add("Or", *tests))

    def for_rank(self, value: str, pattern: list[int], message: str) -> str:
        """`pattern`, which has no item above 0, by a node that fails if `value` has other axes."""
        name = failing_name(message, f"{self.result} {len(self)}")
        return self.add("Min", self.add("Shape", value), self.constant(pattern), name=name)

    def reshape_or_fail(self, value: str, shape: str, message: str) -> None:
        """Makes `result` by a Reshape that either changes nothing or fails."""
        name = failing_name(message, self.result) + passing_name(self.result)
        self.append(helper.make_node("Reshape", [value, shape], [self.result], name))

    def fail_if(self, condition: str, message: str) -> str:
        """Adds a node that fails if `condition` is true. Otherwise its output is the int64 1."""
        # Reshape is the one operator that every provider checks on the host. A size of 0 keeps the
        # size that there is, and one item cannot take a size of 2.
        flag = self.add("Cast", condition, to=TensorProto.INT64)
        size = self.add("Mul", flag, self.constant([2]))
        name = failing_name(message, f"{self.result} {len(self)}")
        return self.add("Size", self.add("Reshape", self.constant([1]), size, name=name))

    def pass_on(self, value: str, *checks: str) -> None:
        """Makes `result` a copy of `value`, which waits for these outputs of `fail_if`."""
        # Expanding to a shape of no axes changes nothing, and the runtime can infer as much. A
        # Reshape would save the copy, but the runtime fuses one away with its neighbour.
        op_type = "Expand" if self.opset >= _EXPAND_SINCE else "Reshape"
        shape = self.constant([]) if op_type == "Expand" else self.add("Shape", value)
        for check in checks:
            shape = self.add("Mul", shape, check)
        name = passing_name(self.result)
        self.append(helper.make_node(op_type, [value, shape], [self.result], name))


def guard_nodes(
    value: str, condition: str, result: str, message: str, *, opset: int
) -> list[NodeProto]:
    """Nodes, in running order, that make `result` the tensor `value` unless `condition` is true.

    If it is, the run fails in a node whose name holds `message`, and a Session raises that message
    as a LimitError. The nodes hold their own constants.

    Args:
        condition: A bool of shape () or (1,).
        result: A name that the model does not use.
        message: Full sentences that give the cause and the fix.
        opset: The model's version of the standard operators.
    """
    nodes = Nodes(result, opset)
    nodes.pass_on(value, nodes.fail_if(condition, message))
    return nodes
