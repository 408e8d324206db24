"""The int8 pass: finding a model's layers, calibrating them, and lowering any choice of them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from ortkit.model import flow
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8 import convolutions, fused_layers, matrices
from ortkit.rewrite.int8.calibration import Activation, RunSamples, observe
from ortkit.rewrite.int8.products import Products
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.int8.tables import Tables
from ortkit.rewrite.int8.windows import Windows, original_name
from ortkit.rewrite.precision import Form, weighted_layers
from ortkit.rewrite.working import WorkingModel

_ROWS_TO_READ_A_WEIGHT = 8  # fetching it from memory takes as long as multiplying about so many
_NOT_CALIBRATED = "the samples gave it a NaN, an infinity, nothing but zeros or no value at all"


class Int8:
    """A Rewrite. Making one runs the calibration samples, through `run`."""

    def __init__(self, model: WorkingModel, run: RunSamples) -> None:
        self.layers: dict[str, float] = {}
        self.skipped: dict[str, str] = {}
        self._windows = Windows(model)
        model, nodes = self._windows.model, []
        for node, reason in weighted_layers(model):
            if reason := reason or self._windows.why_not(node) or _why_not(model, node):
                self.skipped[original_name(node)] = reason
            else:
                nodes.append(node)
        found = [matrices.Product(model, node) for node in nodes if node.op_type != "Conv"]
        steps = fused_layers.find_steps(model, [node for node in nodes if node.op_type == "Conv"])
        needs: list[tuple[NodeProto, list[Activation]]] = [(p.node, [p.input]) for p in found]
        needs += [(step.node, step.activations) for step in steps]
        signals = Signals(model)
        wanted = {each for _, some in needs for each in some}
        seen = observe(model, wanted.union(signals.activations), run) if wanted else {}
        inputs = (each for each in signals.activations if each in seen)
        self.input_peaks = {each.value: float(seen[each].peaks[0]) for each in inputs}
        """The largest size that calibration saw, in each input that may be of any size."""
        for node, activations in needs:
            if node.op_type in ("Add", "MaxPool"):
                continue
            if all(each in seen for each in activations) and seen[activations[0]].peaks.any():
                rows = seen[activations[-1]].rows_seen / seen[activations[-1]].runs
                weights = math.prod(model.weight_shape(node.input[1]) or ())
                self.layers[original_name(node)] = weights * (rows + _ROWS_TO_READ_A_WEIGHT)
            else:
                self.skipped[original_name(node)] = _NOT_CALIBRATED
        found = [each for each in found if each.layer in self.layers]
        outputs = [step.output for step in steps if step.output in signals.followers]
        loudness = signals.needed_loudness(outputs[-1], run) if outputs else None
        self._editor = editor = Editor(model, "int8")
        self._convolutions = convolutions.Convolutions(editor, steps, seen, signals, loudness)
        self._tables = tables = Tables(editor, found)
        self._products = Products(editor, found, seen, signals, set(tables.tied.values()))
        self.layers |= tables.layers
        self.blocks = [*fused_layers.find_blocks(steps), *tables.join(self._products.blocks)]
        self._product_layers = {each.layer for each in found}

    def forms(self, layer: str) -> list[Form]:
        """The fastest first."""
        if layer in self._tables.layers:
            return self._tables.forms(layer)
        if layer in self._product_layers:
            return self._products.forms(layer)
        return self._convolutions.forms(layer)

    def apply(self, layers: Mapping[str, int]) -> WorkingModel:
        self._windows.restore(self._editor, layers)
        self._convolutions.write(layers)
        self._tables.write(layers, self._products.write(layers))
        return self._editor.finish()


def _why_not(model: WorkingModel, node: NodeProto) -> str | None:
    operator = flow.operator_name(node)
    if operator not in ("Conv", *matrices.OPERATORS):
        return f"{node.op_type} has no int8 form here"
    why_not = fused_layers.why_not if operator == "Conv" else matrices.why_not
    if reason := why_not(model, node):
        return reason
    return None if np.isfinite(model.weight(node.input[1])).all() else "its weight is not finite"
