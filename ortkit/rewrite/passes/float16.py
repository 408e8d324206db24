"""The float16 pass. The model's inputs and outputs keep their dtypes.

The chosen layers compute in float16, and so does what follows them, up to a layer that is left.
Masks and positions do not follow a layer, so they are still computed in float32.
"""

from __future__ import annotations

import math
import platform
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, defs

from ortkit import ops
from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.ops import Trait
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8.calibration import RunSamples
from ortkit.rewrite.passes import InapplicableError, Job, Pass
from ortkit.rewrite.precision import Form, layer_name, weighted_layers
from ortkit.rewrite.showing import arrays_of, showing
from ortkit.rewrite.working import WorkingModel

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_HALF = np.finfo(np.float16)
_MASK_SIZE = np.float32(30_000)  # two such masks and a score still add up to a finite number
_LEAST_MASK = 1e8
_NOISE = float(_HALF.eps) ** 2 / 6  # of rounding the input and the weight
_PROBES = 8
_FIRST_OPSET_WITH_CLIP_INPUTS = 11
# A layer although it has no weight, because a GPU may have no float32 kernel for it.
_GROUPED_ATTENTION, _ITS_PAST, _ITS_MASK = "com.microsoft.GroupQueryAttention", 3, 10


class _Slots(NamedTuple):
    """The inputs and outputs of a node that change dtype together."""

    inputs: Collection[int]
    outputs: Collection[int]


class Float16:
    """A Rewrite. The nodes in `kept`, by `layer_name`, do not follow a layer into float16."""

    blocks = ()

    def __init__(
        self, model: WorkingModel, kept: Collection[str] = (), run: RunSamples | None = None
    ) -> None:
        self.model, self._kept, self._run = model, kept, run
        self.layers: dict[str, float] = {}
        self.skipped: dict[str, str] = {}
        self._editor = Editor(model, "float16")
        self._weight_slots: dict[str, int] = {}
        for node, reason in weighted_layers(model):
            self._add_layer(node, 1, reason)
        for node in _lookups(model):
            self._add_layer(node, 0, None)
        for name, is_float32 in _grouped_attention(model):
            if is_float32:
                self.layers[name], self._weight_slots[name] = 1, 0
            else:
                self.skipped[name] = "its query and its cache are not both float32"

    def forms(self, layer: str) -> list[Form]:
        return [Form("float16", 1 if layer in self._overflowing else _NOISE)]

    @cached_property
    def _overflowing(self) -> set[str]:
        """The layers that compute, or are followed by, values too large for float16."""
        halved = self.apply(self.layers).graph.made_by
        values = [v for v in self.model.graph.made_by if self._editor.name(v, "half") in halved]
        values += (self.model.graph.made_by[name].input[0] for name in self.layers)
        values = [each for each in values if self.model.weight_shape(each) is None]
        large, blamed = set[str](), set[str]()
        for outputs in islice(self._run(showing(self.model, values)) if self._run else (), _PROBES):
            large.update(
                v for v in values if any(map(_overflows, arrays_of(self.model, v, outputs)))
            )
        for name in self.layers:
            followers = self.model.graph.downstream([name], skip=self.layers.keys() - {name})
            if not large.isdisjoint([self.model.graph.made_by[name].input[0], name, *followers]):
                blamed.add(name)
        return blamed

    def apply(self, layers: Collection[str]) -> WorkingModel:
        half, left = set[str](), set[str]()
        staying = {*self.layers, *self.skipped, *self._kept}
        for node in self.model.nodes:
            name, slots = layer_name(node), None
            if name in layers:
                slots = _find_slots(self.model, node, [self._weight_slots[name]])
            elif name in staying or not left.isdisjoint(_sources(node)):
                # A layer may have been left because its results overflow float16.
                left.update(filter(None, node.output) if node.op_type != "Shape" else ())
            elif given := [slot for slot, value in enumerate(node.input) if value in half]:
                slots = _find_slots(self.model, node, given)
            if slots:
                self._write(node, slots, half, is_layer=name in layers)
                half.update(node.output[slot] for slot in slots.outputs)
        return self._editor.finish()

    def _add_layer(self, node: NodeProto, slot: int, reason: str | None) -> None:
        name, model = layer_name(node), self.model
        if reason is None and _find_slots(model, node, [slot]) is None:
            reason = f"{node.op_type} has no float16 form here"
        if reason is None and np.abs(model.weight(node.input[slot])).max(initial=0) > _HALF.max:
            reason = "its weight is too large for float16"
        if reason:
            self.skipped[name] = reason
        else:
            size = math.prod(model.weight_shape(node.input[slot]) or ())
            self.layers[name] = size if slot else 1  # a lookup reads little of its table
            self._weight_slots[name] = slot

    def _write(self, node: NodeProto, slots: _Slots, half: set[str], *, is_layer: bool) -> None:
        editor, copy = self._editor, NodeProto()
        copy.CopyFrom(node)
        for slot in slots.inputs:
            if (value := node.input[slot]) in half:
                copy.input[slot] = editor.name(value, "half")
            else:
                may_be_mask = slot > 0 or not is_layer
                if flow.operator_name(node) == _GROUPED_ATTENTION:
                    may_be_mask = slot == _ITS_MASK
                copy.input[slot] = self._converted(value, may_be_mask=may_be_mask)
        for slot in slots.outputs:
            copy.output[slot] = editor.name(node.output[slot], "half")
            editor.add("Cast", [copy.output[slot]], node.output[slot], to=TensorProto.FLOAT)
        if node.op_type == "Cast" and slots.outputs:
            next(each for each in copy.attribute if each.name == "to").i = TensorProto.FLOAT16
        editor.add_node(copy)

    def _converted(self, value: str, *, may_be_mask: bool) -> str:
        editor = self._editor
        if self.model.weight_shape(value) is not None:
            return editor.lazy_weight(value, "half", lambda: _rounded(self.model.weight(value)))
        if may_be_mask:  # float32's lowest number would become infinite, and then NaN in a softmax
            finite, limits = editor.name(value, "finite"), {"min": -_MASK_SIZE, "max": _MASK_SIZE}
            if self.model.opset < _FIRST_OPSET_WITH_CLIP_INPUTS:
                value = editor.add("Clip", [value], finite, **limits)
            else:
                bounds = (editor.weight(value, *each) for each in limits.items())
                value = editor.add("Clip", [value, *bounds], finite)
        return editor.add("Cast", [value], editor.name(value, "cast"), to=TensorProto.FLOAT16)


def _overflows(array: NDArray[Any]) -> bool:
    """A mask is far larger still, and is clipped."""
    sizes = np.abs(array)
    return bool(((sizes > _HALF.max) & (sizes < _LEAST_MASK)).any())


def _sources(node: NodeProto) -> list[str]:
    return [*node.input, *(value.name for body in flow.bodies(node) for value in body.output)]


def _lookups(model: WorkingModel) -> Iterator[NodeProto]:
    for node in model.nodes:
        shape = model.weight_shape(node.input[0]) if flow.operator_name(node) == "Gather" else None
        if shape and math.prod(shape) > MOST_VALUES_KEPT:
            yield node


def _grouped_attention(model: WorkingModel) -> Iterator[tuple[str, bool]]:
    """Each, with whether it is in float32 throughout. A cache may be quantised."""
    for node in (each for each in model.nodes if flow.operator_name(each) == _GROUPED_ATTENTION):
        shapes = model.analysis.shapes
        values = filter(None, [node.input[0], operand(node, _ITS_PAST)])
        yield layer_name(node), all(v in shapes and shapes[v].dtype == np.float32 for v in values)


def _rounded(weight: NDArray[np.float32]) -> NDArray[Any]:
    is_mask = np.isfinite(weight) & (np.abs(weight) > _HALF.max)
    half = np.where(is_mask, np.copysign(_MASK_SIZE, weight), weight).astype(np.float16)
    if weight.size == 1 and weight.any() and not half.any():  # an epsilon must not vanish
        return np.asarray(np.copysign(_HALF.smallest_subnormal, half))
    return half


def _find_slots(model: WorkingModel, node: NodeProto, given: Collection[int]) -> _Slots | None:
    """What must be float16 if the inputs `given` are, or None if the node cannot take that."""
    name = flow.operator_name(node)
    inputs, outputs = ([i for i, v in enumerate(side) if v] for side in (node.input, node.output))
    if floats := ops.of(node).floats:
        return _Slots([slot for slot in inputs if slot in floats], outputs)
    if (
        ops.has(node, Trait.NEEDS_FLOAT32)
        or not defs.has(name, model.opset)
        or any(flow.bodies(node))
    ):
        return None
    if name == "Cast":
        # Exporters leave many casts to float32. One before a square is there to prevent overflow.
        is_squared = any(each.op_type == "Pow" for each, _ in model.graph.readers(node.output[0]))
        return _Slots(
            [0], [0] if attribute(node, "to") == TensorProto.FLOAT and not is_squared else []
        )
    schema = defs.get_schema(name, model.opset)
    takes = {slot: schema.inputs[min(slot, len(schema.inputs) - 1)] for slot in inputs}
    gives = {slot: schema.outputs[min(slot, len(schema.outputs) - 1)] for slot in outputs}
    # The runtime folds a batch normalisation only if its statistics have the dtype of its input.
    changed = [takes[slot] for slot in (inputs if name == "BatchNormalization" else given)]
    types = {each.type_str for each in changed}
    others = (each for each in gives.values() if each.type_str not in types)
    if any("tensor(float16)" not in each.types for each in changed) or any(
        "float" in allowed for each in others for allowed in each.types
    ):
        return None
    return _Slots(*([i for i, v in side.items() if v.type_str in types] for side in (takes, gives)))


def _prepare(job: Job) -> Float16:
    if job.on_cpu and _IS_X86:  # where the runtime converts each value back to float32
        raise InapplicableError("The runtime has no float16 kernels for this processor.")
    return Float16(job.model, job.kept, job.run_samples)


PASS = Pass("float16", 16, _prepare)
