"""Nodes that fail a run whose values int8 cannot hold. Each judges every row by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from ortkit.rewrite.editing import Editor
from ortkit.rewrite.guards import guard_nodes
from ortkit.rewrite.int8.calibration import Floats, Loudness, Observed
from ortkit.rewrite.int8.operators import FIRST_OPSET_POOLING_BYTES, reduce

_FIX = "Scale it as the samples were, optimize again with samples like it, or use the original."
_FIRST_OPSET_WITH_IS_NAN = 9
_LARGEST_SHARE_CLIPPED = 0.015
_VALUES_SAMPLED, _FEWEST_POSITIONS_SAMPLED = 8192, 16


class Checks:
    """Each method returns a copy of the small value `held`, which exists once the check has passed.

    Args:
        describe: Names the inputs that a value follows, with their calibrated ranges.
    """

    def __init__(self, editor: Editor, describe: Callable[[str], str]) -> None:
        self._editor, self._describe = editor, describe

    def size(self, held: str, value: str, sizes: str, limit: float) -> str:
        """No item of `sizes`, which measures the rows of `value`, may exceed `limit`."""
        faults = self._compare("Greater", sizes, np.float32(limit))
        return self._refuse(held, value, faults, "is far larger")

    def range(
        self,
        held: str,
        value: str,
        rank: int,
        low: Floats,
        high: Floats,
        least: Mapping[Loudness, float],
    ) -> str:
        """Each channel is finite and within its limits. A row is silent, or as loud as `least`."""
        editor, named = self._editor, partial(self._editor.name, value)
        add = editor.add
        # A maximum may pass over a NaN, and a sum does not. One of zeros cannot overflow float16.
        zeros = add("Sub", [value, value], named("zeros if finite"))
        top, bottom, zero = (
            reduce(editor, f"Reduce{kind}", each, range(2, rank), named(kind), keepdims=0)
            for kind, each in (("Max", value), ("Min", value), ("Sum", zeros))
        )
        if editor.model.opset < _FIRST_OPSET_WITH_IS_NAN:
            faults = add("Not", [self._compare("Less", zero, np.float32(1))], named("not finite"))
        else:  # a compiler may turn the above into GreaterOrEqual, which a NaN passes
            faults = add("IsNaN", [zero], named("not finite"))
        for outside in (self._compare("Greater", top, high), self._compare("Less", bottom, low)):
            faults = add("Or", [faults, outside], editor.name(outside, "or"))
        held = self._refuse(held, value, faults, "has a NaN, or values beyond that range")
        for measure, floor in least.items():
            depth = add("Neg", [bottom], named("depth"))
            levels = add("Max" if measure == "peak" else "Add", [top, depth], named("levels"))
            level = reduce(editor, "ReduceMax", levels, [1], named("level"))
            is_low = self._compare("Less", level, np.float32(floor))
            is_sound = self._compare("Greater", level, np.float32(0))
            quiet = add("And", [is_low, is_sound], named("too quiet"))
            held = self._refuse(held, value, quiet, "is far quieter")
        return held

    def clipping(
        self, held: str, value: str, stored: str, seen: Observed, ends: tuple[bool, bool]
    ) -> str:
        """Few of a row's bytes may be at the low or the high end, of those that `ends` picks."""
        editor, named = self._editor, partial(self._editor.name, stored)
        add, axes = editor.add, seen.rank - 2
        wanted = max(_FEWEST_POSITIONS_SAMPLED, _VALUES_SAMPLED / len(seen.low))
        # An odd stride does not keep step with the strides of the layers before it.
        stride = round((seen.rows_seen / seen.items / wanted) ** (1 / axes)) | 1
        steps: list[tuple[str, dict[str, Any]]] = [("Cast", {"to": TensorProto.FLOAT})]
        if stride > 1:
            pooling = {"kernel_shape": [1] * axes, "strides": [stride] * axes}
            steps.insert(editor.model.opset < FIRST_OPSET_POOLING_BYTES, ("MaxPool", pooling))
        for op_type, attributes in steps:
            stored = add(op_type, [stored], named(f"sample/{op_type}"), **attributes)
        tests = ("Less", np.float32(0.5)), ("Greater", np.float32(254.5))
        found = [
            self._compare(op, stored, end)
            for (op, end), is_on in zip(tests, ends, strict=True)
            if is_on
        ]
        clipped = add("Or", found, named("clipped")) if len(found) > 1 else found[0]
        counted = add("Cast", [clipped], named("counted"), to=TensorProto.FLOAT)
        share = reduce(editor, "ReduceMean", counted, range(1, seen.rank), named("share"))
        faults = self._compare("Greater", share, np.float32(_LARGEST_SHARE_CLIPPED))
        return self._refuse(held, value, faults, "drives a layer beyond its range")

    def _compare(self, op_type: str, value: str, limit: Floats | np.float32) -> str:
        editor = self._editor
        limits = editor.weight_by_contents(value, "limit", limit)
        return editor.add(op_type, [value, limits], editor.name(value, op_type))

    def _refuse(self, held: str, value: str, faults: str, cause: str) -> str:
        editor, named = self._editor, partial(self._editor.name, faults)
        # A sum, because the maximum of an empty batch is an error in some versions of the runtime.
        flags = editor.add("Cast", [faults], named("flags"), to=TensorProto.FLOAT)
        count = editor.add("ReduceSum", [flags], named("count"), keepdims=0)
        condition = self._compare("Greater", count, np.float32(0))
        calibration = f"This int8 model was calibrated with {self._describe(value)}"
        message = f"{calibration}, and what it was given {cause}. {_FIX}"
        result = named("passed")
        for node in guard_nodes(held, condition, result, message, opset=editor.model.opset):
            editor.add_node(node)
        return result
