"""The int8 pass: finding a model's layers, calibrating them, and lowering any choice of them."""

from __future__ import annotations

import math
from collections.abc import Collection
from copy import copy

import numpy as np
from onnx import NodeProto

from ortkit.model import flow
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8 import convolutions, products
from ortkit.rewrite.int8.calibration import Activation, RunSamples, observe
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.precision import layer_name, weighted_layers
from ortkit.rewrite.working import WorkingModel

_ROWS_TO_READ_A_WEIGHT = 8  # fetching it from memory takes as long as multiplying about so many
_NOT_CALIBRATED = "the samples gave it a NaN, an infinity or nothing but zeros"


class Int8:
    """A Rewrite. Making one runs the calibration samples, through `run`.

    With `by_row`, no matrix product has a fixed scale, which is slower and more accurate.
    """

    def __init__(self, model: WorkingModel, run: RunSamples, *, by_row: bool = False) -> None:
        self.layers: dict[str, float] = {}
        self.skipped: dict[str, str] = {}
        nodes = []
        for node, reason in weighted_layers(model):
            if reason := reason or _why_not(model, node):
                self.skipped[layer_name(node)] = reason
            else:
                nodes.append(node)
        found = [products.Product(model, node) for node in nodes if node.op_type != "Conv"]
        steps = convolutions.find_steps(model, [node for node in nodes if node.op_type == "Conv"])
        needs: list[tuple[NodeProto, list[Activation]]] = [(p.node, [p.input]) for p in found]
        needs += [(step.node, step.activations) for step in steps]
        self._signals = signals = Signals(model)
        wanted = {each for _, some in needs for each in some}
        seen = observe(model, wanted.union(signals.activations), run) if wanted else {}
        for node, activations in needs:
            if node.op_type in ("Add", "MaxPool"):
                continue
            if all(each in seen for each in activations) and seen[activations[0]].peaks.any():
                rows = seen[activations[-1]].rows_seen / seen[activations[-1]].runs
                weights = math.prod(model.weight_shape(node.input[1]) or ())
                self.layers[layer_name(node)] = weights * (rows + _ROWS_TO_READ_A_WEIGHT)
            else:
                self.skipped[layer_name(node)] = _NOT_CALIBRATED
        self.blocks = list(convolutions.find_blocks(steps))
        self._found = [each for each in found if layer_name(each.node) in self.layers]
        self._model, self._steps, self._seen = model, steps, seen
        outputs = [step.output for step in steps if step.output in signals.followers]
        self._loudness = signals.needed_loudness(outputs[-1], run) if outputs else None
        self._start_editing(by_row=by_row)

    def by_row(self) -> Int8 | None:
        """This pass as `by_row` makes it, from the same calibration. None if that is no change."""
        if not self._products.has_fixed_scales:
            return None
        finer = copy(self)
        finer._start_editing(by_row=True)  # noqa: SLF001
        return finer

    def _start_editing(self, *, by_row: bool) -> None:
        self._editor = editor = Editor(self._model, "int8")
        known = self._seen, self._signals
        self._convolutions = convolutions.Convolutions(editor, self._steps, *known, self._loudness)
        self._products = products.Products(editor, self._found, *known, by_row=by_row)

    def apply(self, layers: Collection[str]) -> WorkingModel:
        self._convolutions.write(layers)
        self._products.write(layers)
        return self._editor.finish()


def _why_not(model: WorkingModel, node: NodeProto) -> str | None:
    operator = flow.operator_name(node)
    if operator not in ("Conv", *products.OPERATORS):
        return f"{node.op_type} has no int8 form here"
    why_not = convolutions.why_not if operator == "Conv" else products.why_not
    if reason := why_not(model, node):
        return reason
    return None if np.isfinite(model.weight(node.input[1])).all() else "its weight is not finite"
