"""Writing convolutions, and the sums and poolings between them, so that values stay in uint8."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from onnx import helper

from ortkit.model.graph import attribute
from ortkit.rewrite import affine
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor
from ortkit.rewrite.int8 import kernels
from ortkit.rewrite.int8.calibration import Activation, Floats, Loudness, Observed
from ortkit.rewrite.int8.channels import Layout
from ortkit.rewrite.int8.checks import Checks
from ortkit.rewrite.int8.fused_layers import FusedLayer
from ortkit.rewrite.int8.operators import (
    dequantise,
    quantise,
    quantised_domain,
    scale_inputs,
)
from ortkit.rewrite.int8.ranges import Ranges
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.precision import Form, layer_name

# The steps by which a rare value may be clipped. An ordinary photograph may have a few values
# in a deep layer that are over twice any that calibration saw.
_SIGNAL_SLACK, _LAYER_SLACK = 8, 7 * 255
# A row is too quiet if it is so many times quieter than any sample, and of so few steps.
_MOST_QUIETER, _FEWEST_STEPS = 3, {"peak": 24, "swing": 48}
_MOST_CHECKPOINTS = 8
_COST_OF_DOUBLING = 1  # as a Form has it: the first layer takes twice as long too


class Convolutions:
    """The scales are fixed, so what follows a signal is checked.

    It is checked closely where it first becomes bytes, and for clipping at some checkpoints from
    there to the last layer.
    """

    def __init__(
        self,
        editor: Editor,
        steps: Sequence[FusedLayer],
        seen: Mapping[Activation, Observed],
        signals: Signals,
        loudness: Loudness | None,
    ) -> None:
        self._editor, self._model = editor, editor.model
        self._signals, self._loudness = signals, loudness
        self._checks = Checks(editor, partial(signals.describe, seen=seen))
        self._seen = {each.value: found for each, found in seen.items() if each.axis == 1}
        self._steps = [step for step in steps if self._is_regular(step)]
        self._ranges = Ranges(self._model, self._steps, self._seen, signals.raw)
        self._kernels: dict[object, kernels.Kernel] = {}
        self._doubled = set[str]()
        """The values that the version being written holds twice."""
        self._checked_steps: dict[str, str] = {}
        """For a value of the version being written, the copy of its step that awaits its checks."""

    def write(self, layers: Mapping[str, int]) -> None:
        steps, self._checked_steps = list(self._lowered(layers)), {}
        checkpoints, in_bytes = self._checkpoints(steps), set[str]()
        self._doubled, sums = set(), dict[str, Floats]()
        for values, readers in self._doubling:
            if all(layers.get(name) for name in readers):
                self._doubled |= values
        for step in steps:
            for value in dict.fromkeys(v for v in step.inputs if v not in in_bytes):
                if value in self._signals.reached(in_bytes):
                    self._check_range(value)
                self._write_quantising(value)
                self._check_clipping(value, checkpoints)
                in_bytes.add(value)
            rows = [sums[v] if v in sums else self._rounded(v) for v in step.inputs]
            self._write_step(step, rows[0])
            counts = {self._seen[v].rows_seen for v in (*step.inputs, step.output)}
            if step.node.op_type == "Add" and len(counts) == 1:  # so the same rows were kept
                sums[step.output] = self._layout(step.output).rounded(rows[0] + rows[1])
            if step.node.op_type == "MaxPool":  # which reads no step, so the wait is handed on
                self._checked_steps[step.output] = self._bytes(step.inputs[0])[1]
            self._check_clipping(step.output, checkpoints)
            if step.output not in self._doubled:
                self._write_dequantising(step.output)  # dropped if nothing reads it
            in_bytes.add(step.output)

    def forms(self, layer: str) -> list[Form]:
        """A value's rounding counts against the layers that read it, or else against its maker."""
        step = next(each for each in self._steps if layer_name(each.node) == layer)
        (value,), (kernel, _) = step.inputs, affine.folded(self._model, step.node)
        ranges, output = self._ranges, step.output
        is_read = any(each.node.op_type == "Conv" for each in ranges.readers(output))
        steps = 0 if is_read else ranges.scale(output).step * ranges.divisor(output)
        noise = partial(kernels.noise, kernel, self._seen[value].rows, output_steps=steps)
        forms = [Form("fixed", noise(layout := ranges.layout(value)))]
        if any(layer in readers for _, readers in self._doubling):
            forms.append(Form("on 9 bits", noise(layout.doubled()), _COST_OF_DOUBLING))
        return forms

    @cached_property
    def _doubling(self) -> list[tuple[set[str], set[str]]]:
        """A first layer's output with its poolings, and the layers that alone read them.

        Faint textures are only a few steps of that value, and it is narrow enough to hold twice.
        """
        found, graph = [], self._model.graph
        for first in (step for step in self._steps if step.inputs[0] in self._signals.raw):
            steps = list(self._ranges.readers(first.output))
            values = {first.output, *(e.output for e in steps if e.node.op_type == "MaxPool")}
            readers = {layer_name(node) for value in values for node, _ in graph.readers(value)}
            is_private = readers == {layer_name(e.node) for e in steps}
            is_dense = first.node.op_type == "Conv" and attribute(first.node, "group", 1) == 1
            if is_private and is_dense and self._ranges.may_widen(first.output):
                found.append((values, readers - values))
        return [each for each in found if each[0].isdisjoint(graph.outputs)]

    def _lowered(self, layers: Collection[str]) -> Iterator[FusedLayer]:
        from_convolutions, in_bytes = set[str](), set[str]()
        for step in self._steps:
            if step.node.op_type == "Conv":
                if layer_name(step.node) not in layers:
                    continue
                from_convolutions.add(step.output)
            elif from_convolutions.isdisjoint(step.inputs) and not in_bytes.issuperset(step.inputs):
                continue
            in_bytes.add(step.output)
            yield step

    def _checkpoints(self, steps: Sequence[FusedLayer]) -> set[str]:
        """Values spread evenly through these steps. To look at all would cost much of the gain."""
        pooled = {step.output for step in steps if step.node.op_type == "MaxPool"}
        values = dict.fromkeys(each.value for step in steps for each in step.activations)
        deep = self._signals.followers - self._signals.raw - pooled
        listed = [value for value in values if value in deep and any(self._ranges.open_ends(value))]
        places = np.linspace(0, len(listed) - 1, min(len(listed), _MOST_CHECKPOINTS))
        return {listed[round(place)] for place in places}

    def _check_range(self, value: str) -> None:
        layout, seen = self._ranges.layout(value), self._seen[value]
        (step, zero), count = layout.scale, len(seen.low)
        slack = _SIGNAL_SLACK if value in self._signals.raw else _LAYER_SLACK
        gain, shift = layout.gain[:count], layout.shift[:count]
        low, high = (
            (step * np.float32(e - int(zero)) - shift) / gain for e in (-slack, 255 + slack)
        )
        if (self._ranges.bounds(value)[0] > seen.low).any():  # its lowest values do not matter
            low = np.full_like(low, -np.inf)
        least = {}
        if measure := self._loudness:
            most = _FEWEST_STEPS[measure] * float(step / gain.min())
            least = {measure: min(seen.quietest[measure] / _MOST_QUIETER, most)}
        held = self._bytes(value)[1]
        self._checked_steps[value] = self._checks.range(held, value, seen.rank, low, high, least)

    def _check_clipping(self, value: str, checkpoints: Collection[str]) -> None:
        if value in checkpoints:
            (stored, held, _), ends = self._bytes(value), self._ranges.open_ends(value)
            passed = self._checks.clipping(held, value, stored, self._seen[value], ends)
            self._checked_steps[value] = passed

    def _is_regular(self, step: FusedLayer) -> bool:
        """False for an Add that broadcasts across channels."""
        seen = [self._seen.get(name) for name in (*step.inputs, step.output)]
        channels = {len(each.low) for each in seen if each}
        return all(seen) and (step.node.op_type == "Conv" or len(channels) == 1)

    def _layout(self, value: str) -> Layout:
        layout = self._ranges.layout(value)
        return layout.doubled() if value in self._doubled else layout

    def _rounded(self, value: str) -> Floats:
        """What the bytes hold of the rows that calibration kept."""
        layout = self._layout(value)
        return layout.rounded(layout.held(self._seen[value].rows))

    def _bytes(self, value: str) -> list[str]:
        """The value in uint8, its step and its zero, as quantised operators take them."""
        step, zero = scale_inputs(self._editor, value, "bytes", self._ranges.layout(value).scale)
        return [self._editor.name(value, "bytes"), self._checked_steps.get(value, step), zero]

    def _by_channel(self, value: str, part: str, factors: Floats) -> str:
        after = (1,) * (self._seen[value].rank - 2)
        return self._editor.weight_by_contents(value, part, factors.reshape(-1, *after))

    def _write_quantising(self, value: str) -> None:
        editor, layout, held = self._editor, self._layout(value), value
        if layout.back is not None:
            picks = editor.weight(value, "picks", layout.picks)
            held = editor.add("Gather", [held, picks], editor.name(value, "widened"), axis=1)
        for op_type, numbers, neutral in (("Mul", layout.gain, 1), ("Add", layout.shift, 0)):
            if (numbers != neutral).any():
                operands = [held, self._by_channel(value, op_type, numbers)]
                held = editor.add(op_type, operands, editor.name(value, f"after {op_type}"))
        output, *scale = self._bytes(value)
        quantise(editor, held, scale, output)

    def _write_dequantising(self, value: str) -> None:
        editor, divisor = self._editor, self._ranges.divisor(value)
        stored, *scale = self._bytes(value)
        if (divisor == 1).all():
            dequantise(editor, stored, scale, value)
        else:
            divided = dequantise(editor, stored, scale, editor.name(value, "divided"))
            editor.add("Mul", [divided, self._by_channel(value, "divisor", divisor)], value)

    def _write_step(self, step: FusedLayer, rows: Floats) -> None:
        """`rows` are the kept rows of its input, as they will arrive."""
        output, *scale = self._bytes(step.output)
        inputs = [name for value in step.inputs for name in self._bytes(value)]
        given = {each.name: helper.get_attribute_value(each) for each in step.node.attribute}
        if step.node.op_type == "MaxPool":
            self._editor.add("MaxPool", inputs[:1], output, **given)
        elif step.node.op_type == "Add":
            self._editor.add("QLinearAdd", [*inputs, *scale], output, domain=CONTRIB_DOMAIN)
        else:
            kernel, weight = (
                self._store(step),
                partial(self._editor.weight_by_contents, step.output),
            )
            bias = kernel.bias(rows, self._ranges.layout(step.inputs[0]).scale.step)
            inputs += weight("kernel", kernel.weights), weight("steps", kernel.steps)
            inputs += weight("zeros", np.zeros(len(bias), np.int8)), *scale, weight("bias", bias)
            domain = quantised_domain(self._editor)
            self._editor.add("QLinearConv", inputs, output, domain=domain, **given)

    def _store(self, step: FusedLayer) -> kernels.Kernel:
        (value,), output = step.inputs, step.output
        key = output, value in self._doubled, output in self._doubled
        if key not in self._kernels:
            folded, layouts = (
                affine.folded(self._model, step.node),
                map(self._layout, (value, output)),
            )
            self._kernels[key] = kernels.store(*folded, self._seen[value].rows, *layouts)
        return self._kernels[key]
