"""If, Loop, Scan and SequenceMap: inferring their bodies, and what holds whichever way they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import onnx

from ortkit.shapes.algebra import at_most, maximum
from ortkit.shapes.formula import Dim, UndecidedError, is_known
from ortkit.shapes.protos import declared_edge
from ortkit.shapes.rules.call import Call
from ortkit.shapes.value import Value, either, tensor

_SCAN_WITHOUT_BATCH_SINCE = 9


class Bodies(Protocol):
    def run(self, body: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]: ...

    def sequence_of(self, item: Value) -> Value: ...

    def item_of(self, sequence: Value) -> Value: ...


def _if(call: Call, bodies: Bodies) -> list[Value]:
    branches = [call.attributes["then_branch"], call.attributes["else_branch"]]
    if (taken := _truth(call.input(0))) is not None:
        return bodies.run(branches[not taken], [])
    first, second = (bodies.run(branch, []) for branch in branches)
    return [either(*pair) for pair in zip(first, second, strict=True)]


def _loop(call: Call, bodies: Bodies) -> list[Value]:
    body = call.attributes["body"]
    initial = [call.input(index) for index in range(2, len(call.inputs))]
    # The runtime gives these two the rank that the body declares, and runs it only while true.
    step, go = (_single(each.type) for each in body.input[:2])
    go = replace(go, contents=None if go.shape is None else np.ones([1] * len(go.shape), bool))
    final, results = _fixed_point(
        initial, lambda state: bodies.run(body, [step, go, *state]), skip=1
    )
    starts = not call.has(1) or _truth(call.input(1))
    limit = call.input(0).item if call.has(0) else None
    runs = bool(starts) and (not call.has(0) or (limit is not None and at_most(1, limit)))
    steps = maximum(limit, 0) if limit is not None and starts and _truth(results[0]) else None
    gathered = list(zip(results, body.output, strict=True))[1 + len(initial) :]
    stacks = [
        _stacked(item if runs else _even_if_never_run(item, declared.type), 0, steps)
        for item, declared in gathered
    ]
    stops_by_values = results[0].is_fed
    return [replace(each, varies=each.varies or stops_by_values) for each in (*final, *stacks)]


def _scan(call: Call, bodies: Bodies) -> list[Value]:
    if call.opset < _SCAN_WITHOUT_BATCH_SINCE:
        raise UndecidedError("Scan is followed from opset 9 on")
    body, count = call.attributes["body"], len(call.inputs) - call.attributes["num_scan_inputs"]
    if not 0 <= count < len(call.inputs):
        raise UndecidedError("its num_scan_inputs does not fit its inputs")
    axes = call.get("scan_input_axes") or [0] * (len(call.inputs) - count)
    items, steps = [], None
    for index, axis in enumerate(axes, count):
        shape = call.shape(index)
        steps = shape.pop(axis)
        items.append(replace(call.input(index), shape=tuple(shape), contents=None))
    initial = [call.input(index) for index in range(count)]
    final, results = _fixed_point(initial, lambda state: bodies.run(body, [*state, *items]), skip=0)
    axes = call.get("scan_output_axes") or [0] * (len(results) - count)
    return [*final, *(_stacked(*each, steps) for each in zip(results[count:], axes, strict=True))]


def _sequence_map(call: Call, bodies: Bodies) -> list[Value]:
    inputs = map(call.input, range(len(call.inputs)))
    items = [value if value.container is None else bodies.item_of(value) for value in inputs]
    return [bodies.sequence_of(result) for result in bodies.run(call.attributes["body"], items)]


def _fixed_point(
    state: list[Value], step: Callable[[list[Value]], list[Value]], skip: int
) -> tuple[list[Value], list[Value]]:
    """What holds of the carried values after any number of steps, and the results of any step.

    Each round makes unknown whatever a step changed, until a round changes nothing.
    """
    forgotten: set[Dim] = set()
    while True:
        results = step(state)
        after = results[skip : skip + len(state)]
        merged = [either(*pair) for pair in zip(state, after, strict=True)]
        if all(_is_unchanged(*pair, forgotten) for pair in zip(state, merged, strict=True)):
            return merged, results
        for old, new in zip(state, merged, strict=True):
            forgotten.update(set(new.shape or ()) - set(old.shape or ()))
        state = merged


def _is_unchanged(old: Value, new: Value, forgotten: set[Dim]) -> bool:
    if replace(old, shape=None, contents=None) != replace(new, shape=None, contents=None):
        return False
    if old.contents is not new.contents or old.shape is None or new.shape is None:
        return old.contents is new.contents and old.shape is new.shape
    return all(a == b or a in forgotten for a, b in zip(old.shape, new.shape, strict=True))


def _even_if_never_run(item: Value, declared: onnx.TypeProto) -> Value:
    """After no steps, the runtime shapes an output by what the body declares."""
    stated = declared_edge(declared).shape
    if item.shape is None or stated is None or len(stated) != len(item.shape):
        return replace(item, shape=None)
    dims = (a if a == b else None for a, b in zip(item.shape, stated, strict=True))
    return replace(item, shape=tensor(item.element, dims).shape)


def _stacked(item: Value, axis: int, steps: Dim | None) -> Value:
    if item.shape is None:
        return replace(item, contents=None)
    shape: list[Dim | None] = [dim if is_known(dim) else None for dim in item.shape]
    shape.insert(range(len(shape) + 1)[axis], steps)
    return replace(item, shape=tensor(item.element, shape).shape, contents=None)


def _single(declared: onnx.TypeProto) -> Value:
    shape = declared_edge(declared).shape
    return tensor(declared.tensor_type.elem_type, None if shape is None else [1] * len(shape[:1]))


def _truth(condition: Value) -> bool | None:
    return condition.item if isinstance(condition.item, bool) else None


RULES: dict[str, Callable[[Call, Bodies], list[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
