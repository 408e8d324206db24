"""Convolutions, and the sums and poolings between them, so that activations stay in uint8."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
from onnx import NodeProto, helper

from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.rewrite import affine
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor, sole_reader
from ortkit.rewrite.int8 import channels, kernels, scales
from ortkit.rewrite.int8.calibration import Activation, Floats, Loudness, Observed
from ortkit.rewrite.int8.channels import Layout
from ortkit.rewrite.int8.checks import Checks
from ortkit.rewrite.int8.operators import (
    FIRST_OPSET_POOLING_BYTES,
    dequantise,
    quantise,
    quantised_domain,
    scale_inputs,
)
from ortkit.rewrite.int8.scales import Scale
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.precision import Form, layer_name
from ortkit.rewrite.working import WorkingModel

# The fewer rows calibration saw, the further new values go beyond their range.
_HEADROOM_OF_A_ROW, _MOST_HEADROOM = 25, 0.5
# In a small map the channels stand for whole objects, which the samples may not have shown.
_FEW_POSITIONS, _FOR_OBJECTS = 64, 2.5
_SIGNAL_HEADROOM = 0.5  # of a raw signal's peak, on each side that it uses
_AFTER_PIXELS, _AFTER_OTHERS = 0.1, 0.3  # the least headroom of a first layer's output
# The steps by which a rare value may be clipped. An ordinary photograph may have a few values
# in a deep layer that are over twice any that calibration saw.
_SIGNAL_SLACK, _LAYER_SLACK = 8, 7 * 255
# A row is too quiet if it is so many times quieter than any sample, and of so few steps.
_MOST_QUIETER, _FEWEST_STEPS = 3, {"peak": 24, "swing": 48}
_MOST_CHECKPOINTS = 8
_QUIET_CHANNELS, _LEAST_DIVISOR, _EVEN_ENOUGH = 0.5, 1e-2, 0.75
_MOST_IN_A_BLOCK = 5
_COST_OF_DOUBLING = 1  # as a Form has it: the first layer takes twice as long too


def why_not(model: WorkingModel, node: NodeProto) -> str | None:
    return None if affine.is_constant(model, node) else "its bias is not a constant"


@dataclass(frozen=True)
class FusedLayer:
    """A Conv, Add or MaxPool, with the nodes after it that it can take in."""

    node: NodeProto
    inputs: tuple[str, ...]
    output: str
    ceiling: float = math.inf
    """That of a Clip at its end. It is the same for every channel, and so forbids smoothing."""

    @property
    def activations(self) -> list[Activation]:
        return [Activation(name, 1) for name in (*self.inputs, self.output)]


def find_steps(model: WorkingModel, convolutions: Sequence[NodeProto]) -> list[FusedLayer]:
    """These convolutions, and what can follow them in uint8, in running order."""
    wanted, steps, reached = set(map(layer_name, convolutions)), [], set[str]()
    for node in model.nodes:
        name = flow.operator_name(node)
        if layer_name(node) in wanted:
            steps.append(_with_followers(model, node, (node.input[0],)))
        elif name == "Add" and reached.issuperset(node.input):
            steps.append(_with_followers(model, node, tuple(node.input)))
        elif name == "MaxPool" and len(node.output) == 1 and node.input[0] in reached:
            if model.opset < FIRST_OPSET_POOLING_BYTES:
                reached.add(node.output[0])
                continue
            steps.append(FusedLayer(node, (node.input[0],), node.output[0]))
        else:
            continue
        reached.update((*steps[-1].inputs, steps[-1].output))
    return steps


def find_blocks(steps: Sequence[FusedLayer]) -> Iterator[list[str]]:
    """The convolutions of each residual block. The first takes in the stem.

    One that is left alone in a block gains little, as its input and its output are still rounded.
    """
    block: list[str] = []
    for step in steps:
        if step.node.op_type == "Conv":
            block.append(layer_name(step.node))
        elif step.node.op_type == "Add":
            yield block[-_MOST_IN_A_BLOCK:]
            block = []


def _with_followers(model: WorkingModel, node: NodeProto, inputs: tuple[str, ...]) -> FusedLayer:
    """Rounding to uint8 saturates at the range that was seen, which does a Relu's or Clip's job."""
    output = affine.after(model, node).output if node.op_type == "Conv" else node.output[0]
    bound = sole_reader(model, output, "Relu", "Clip")
    limits = bound and (
        (0, math.inf) if bound.op_type == "Relu" else affine.clip_limits(model, bound)
    )
    if bound and limits and limits[0] == 0:
        return FusedLayer(node, inputs, bound.output[0], limits[1])
    return FusedLayer(node, inputs, output)


class Convolutions:
    """A value has one scale. Most are first divided by a number for each channel: see `Layout`.

    Those scales are fixed, so what follows a signal is checked: closely where it first becomes
    bytes, and for clipping at some checkpoints from there to the last layer.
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
        self._made_by = {step.output: step for step in self._steps}
        self._groups = _sharing_channels(self._steps)
        self._group_divisor, self._scale = cache(self._choose_divisor), cache(self._choose_scale)
        self._pixels, self._kernels = cache(self._find_pixels), dict[object, kernels.Kernel]()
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
        is_read = any(each.node.op_type == "Conv" for each in self._readers(step.output))
        steps = 0 if is_read else self._scale(step.output).step * self._divisor(step.output)
        noise = partial(kernels.noise, kernel, self._seen[value].rows, output_steps=steps)
        forms = [Form("fixed", noise(self._plain(value)))]
        if any(layer in readers for _, readers in self._doubling):
            forms.append(Form("on 9 bits", noise(self._plain(value).doubled()), _COST_OF_DOUBLING))
        return forms

    def _readers(self, value: str) -> Iterator[FusedLayer]:
        """The steps that read a value, and those that read it after a pooling."""
        for step in (each for each in self._steps if value in each.inputs):
            yield step
            if step.node.op_type == "MaxPool":
                yield from self._readers(step.output)

    def _may_widen(self, value: str) -> bool:
        """Whether the steps that read a value can take it with more channels."""
        nodes = [step.node for step in self._readers(value)]
        return all(n.op_type != "Add" and attribute(n, "group", 1) == 1 for n in nodes)

    @cached_property
    def _doubling(self) -> list[tuple[set[str], set[str]]]:
        """A first layer's output with its poolings, and the layers that alone read them.

        Faint textures are only a few steps of that value, and it is narrow enough to hold twice.
        """
        found, graph = [], self._model.graph
        for first in (step for step in self._steps if step.inputs[0] in self._signals.raw):
            steps = list(self._readers(first.output))
            values = {first.output, *(e.output for e in steps if e.node.op_type == "MaxPool")}
            readers = {layer_name(node) for value in values for node, _ in graph.readers(value)}
            is_private = readers == {layer_name(e.node) for e in steps}
            is_dense = first.node.op_type == "Conv" and attribute(first.node, "group", 1) == 1
            if is_private and is_dense and self._may_widen(first.output):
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
        listed = [value for value in values if value in deep and any(self._open_ends(value))]
        places = np.linspace(0, len(listed) - 1, min(len(listed), _MOST_CHECKPOINTS))
        return {listed[round(place)] for place in places}

    def _open_ends(self, value: str) -> tuple[bool, bool]:
        """Whether a byte of 0, and one of 255, mean clipping, and not a bound in the model."""
        (step, zero), seen = self._scale(value), self._seen[value]
        low, high = (end / self._divisor(value) / step + zero for end in (seen.low, seen.high))
        ceiling = self._made_by[value].ceiling if value in self._made_by else math.inf
        return bool(zero and low.min() > 1), bool(
            high.max() < 254.5 and ceiling / float(step) > 255.5
        )

    def _check_range(self, value: str) -> None:
        layout, seen = self._plain(value), self._seen[value]
        (step, zero), count = layout.scale, len(seen.low)
        slack = _SIGNAL_SLACK if value in self._signals.raw else _LAYER_SLACK
        gain, shift = layout.gain[:count], layout.shift[:count]
        low, high = (
            (step * np.float32(e - int(zero)) - shift) / gain for e in (-slack, 255 + slack)
        )
        if (self._range(value)[0] > seen.low).any():  # its lowest values do not matter
            low = np.full_like(low, -np.inf)
        least = {}
        if measure := self._loudness:
            most = _FEWEST_STEPS[measure] * float(step / gain.min())
            least = {measure: min(seen.quietest[measure] / _MOST_QUIETER, most)}
        held = self._bytes(value)[1]
        self._checked_steps[value] = self._checks.range(held, value, seen.rank, low, high, least)

    def _check_clipping(self, value: str, checkpoints: Collection[str]) -> None:
        if value in checkpoints:
            (stored, held, _), ends = self._bytes(value), self._open_ends(value)
            passed = self._checks.clipping(held, value, stored, self._seen[value], ends)
            self._checked_steps[value] = passed

    def _is_regular(self, step: FusedLayer) -> bool:
        """False for an Add that broadcasts across channels."""
        seen = [self._seen.get(name) for name in (*step.inputs, step.output)]
        channels = {len(each.low) for each in seen if each}
        return all(seen) and (step.node.op_type == "Conv" or len(channels) == 1)

    def _divisor(self, value: str) -> Floats:
        return self._group_divisor(self._groups[value])

    def _choose_divisor(self, group: frozenset[str]) -> Floats:
        """Evens out the channels' ranges. One that was quiet may not stay so, and is not raised."""
        each = [np.maximum(high, -low) for low, high in map(self._range, sorted(group))]
        peaks = np.max([some / max(some.max(), scales.TINY) for some in each], axis=0)
        peaks = np.maximum(peaks, max(np.quantile(peaks, _QUIET_CHANNELS), _LEAST_DIVISOR))
        has_ceiling = any(step.ceiling < math.inf and step.output in group for step in self._steps)
        return np.where(has_ceiling or peaks.min() > _EVEN_ENOUGH, 1, peaks).astype(np.float32)

    def _range(self, value: str) -> tuple[Floats, Floats]:
        """The values that matter, by channel.

        Where only Relu(value + other) is used, all values below -max(other) give the same result.
        """
        low, high = self._seen[value].low, self._seen[value].high
        step, add = self._made_by.get(value), sole_reader(self._model, value, "Add")
        if step and self._pixels(step.inputs[0]):  # the samples may have no patch of a pure colour
            kernel, bias = affine.folded(self._model, step.node)
            given = self._seen[step.inputs[0]]
            ends = kernel.reshape(*kernel.shape[:2], -1).sum(2) * [[given.low], [given.high]]
            high = np.maximum(high, bias + ends.max(0).sum(1))
            low = np.minimum(low, bias + ends.min(0).sum(1)) if low.min() < 0 else low
        if add and sole_reader(self._model, add.output[0], "Relu"):
            other = self._seen.get(add.input[add.input[0] == value])
            if other and other.high.shape == low.shape:
                low = np.maximum(low, -other.high)
        return low, high

    def _choose_scale(self, value: str) -> Scale:
        made_by = self._made_by.get(value)
        if made_by and made_by.node.op_type == "MaxPool":
            return self._scale(made_by.inputs[0])
        lows, highs = (each / self._divisor(value) for each in self._range(value))
        low, high = float(lows.min()), float(highs.max())
        if value in self._signals.raw:
            more = max(high, -low) * _SIGNAL_HEADROOM
            return Scale.spanning(low - more * (low < 0), high + more * (high > 0))
        unseen = min(_MOST_HEADROOM, _HEADROOM_OF_A_ROW / math.sqrt(self._seen[value].rows_seen))
        if len(self._groups[value]) == 1:  # no sum carries its rounding on to later layers
            unseen *= 5
        if 1 < self._seen[value].rows_seen / self._seen[value].items < _FEW_POSITIONS:
            unseen *= _FOR_OBJECTS
        if made_by and made_by.inputs[0] in self._signals.raw:
            unseen = max(
                unseen, _AFTER_PIXELS if self._pixels(made_by.inputs[0]) else _AFTER_OTHERS
            )
        ceiling = made_by.ceiling if made_by else math.inf
        return Scale.spanning(low * (1 + unseen), min(high * (1 + unseen), ceiling))

    def _find_pixels(self, value: str) -> Layout | None:
        is_alone = value in self._signals.raw and self._groups[value] == {value}
        return (
            channels.of_pixels(self._seen[value]) if is_alone and self._may_widen(value) else None
        )

    def _plain(self, value: str) -> Layout:
        return self._pixels(value) or Layout.divided(self._scale(value), self._divisor(value))

    def _layout(self, value: str) -> Layout:
        return self._plain(value).doubled() if value in self._doubled else self._plain(value)

    def _rounded(self, value: str) -> Floats:
        """What the bytes hold of the rows that calibration kept."""
        layout = self._layout(value)
        return layout.rounded(layout.held(self._seen[value].rows))

    def _bytes(self, value: str) -> list[str]:
        """The value in uint8, its step and its zero, as quantised operators take them."""
        step, zero = scale_inputs(self._editor, value, "bytes", self._plain(value).scale)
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
        editor, divisor = self._editor, self._divisor(value)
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
            bias = kernel.bias(rows, self._plain(step.inputs[0]).scale.step)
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


def _sharing_channels(steps: Sequence[FusedLayer]) -> dict[str, frozenset[str]]:
    """For each value, those that must have its divisor, because an Add or a pooling joins them."""
    groups = {each.value: frozenset([each.value]) for step in steps for each in step.activations}
    for step in steps:
        if step.node.op_type != "Conv":
            joined = groups[step.output].union(*(groups[name] for name in step.inputs))
            groups.update(dict.fromkeys(joined, joined))
    return groups
