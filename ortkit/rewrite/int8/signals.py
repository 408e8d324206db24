"""The inputs whose values may be of any size, and what in the graph follows them.

Ids can only pick from a table, so calibration sees their range. It vouches for nothing that follows
a signal, even behind a LayerNorm or a Tanh: one wild feature makes the first give a spike, and a
quiet input makes the second quiet too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper

from ortkit import ops
from ortkit.analysis.roles import COMPANIONS, Role, find_role
from ortkit.errors import OrtkitError
from ortkit.model import flow
from ortkit.ops import Trait
from ortkit.rewrite import bodies
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8.calibration import Activation, Loudness, Observed, RunSamples
from ortkit.rewrite.precision import layer_name, weighted_layers
from ortkit.rewrite.showing import arrays_of, showing
from ortkit.rewrite.working import WorkingModel
from ortkit.shapes import Edge

_SAMPLES_PROBED, _FAINT, _LITTLE = 4, 1 / 256, 1 / 4


class Signals:
    """A model's float inputs, and its integer pixels or sound. A decoder's cache is not one."""

    def __init__(self, model: WorkingModel) -> None:
        self._model, self._graph = model, model.graph
        layers = [node for node, _ in weighted_layers(model)]
        self._layers = set(map(layer_name, layers))
        self._attentions = set(flow.producers(filter(self._is_attention, self._graph.nodes)))
        self._ports = {}
        for port in model.analysis.ports:
            role = find_role(port)
            if role is Role.CACHE:  # which holds what the model itself gave
                reached = self._graph.downstream([port.name], skip=self._attentions)
                if reached.isdisjoint(node.input[0] for node in layers):
                    continue
            if port.category == "float" or role in (Role.PIXELS, Role.WAVEFORM):
                self._ports[port.name] = port
        self.followers = self.reached()
        self.raw = self.reached(self._layers)
        """The followers that no layer has mixed yet."""
        self.unbounded = self.followers | self._drifting()
        """The values whose range calibration cannot vouch for."""

    @property
    def activations(self) -> list[Activation]:
        """What calibration must observe for `describe`."""
        ports = self._ports.values()
        return [
            Activation(p.name, None) for p in ports if p.kind == "tensor" and p.dtype.kind in "fiu"
        ]

    def reached(self, barriers: Collection[str] = ()) -> set[str]:
        """The values that follow a signal without passing through any of `barriers`."""
        return self._graph.downstream(self._ports, skip=barriers)

    def describe(self, value: str, seen: Mapping[Activation, Observed]) -> str:
        """The signals that a value follows, each with the range that it was calibrated on."""
        parts = []
        for name in self._ports:
            if value in self._graph.downstream([name]):
                found = seen.get(Activation(name, None))
                span = f" from {found.low[0]:.3g} to {found.high[0]:.3g}" if found else ""
                parts.append(f"input {name!r}{span}")
        return " and ".join(parts) or "the samples' inputs"

    def magnifier_of(self, layer: NodeProto) -> str | None:
        """What makes a layer's error grow with its input, before the next layer, if anything does.

        Rounding adds noise in proportion to a row's size. A Relu or a product passes that on in
        proportion too, but the result of an "attention" or a "saturation" does not grow with it.
        """
        name = layer_name(layer)
        reached = self._graph.downstream([name], skip=self._layers - {name})
        if not reached.isdisjoint(self._attentions):
            return "attention"
        readers = (node for value in reached for node, _ in self._graph.readers(value))
        saturates = any(ops.has(node, Trait.SATURATES | Trait.RECURRENT) for node in readers)
        return "saturation" if saturates else None

    def needed_loudness(self, value: str, run: RunSamples) -> Loudness | None:
        """How the signals must be loud enough, if rounding a quiet `value` would spoil the outputs.

        A model that turns a faint signal up needs some swing, as it may take an offset away first.
        One that gives next to nothing for silence, as without biases, needs some peak. In others,
        the error is no larger a part of the answer than usual.
        """
        outputs = [name for name in self._graph.outputs if name in self._graph.downstream([value])]

        def results(gain: float) -> Iterator[dict[str, Any]]:
            version = showing(self._turned_down(gain), [value])
            for found in islice(run(version), _SAMPLES_PROBED):
                shown = [np.zeros(0, np.float32), *arrays_of(self._model, value, found)]
                inner = {value: np.concatenate(shown, axis=None)}
                yield {name: np.asarray(found[name]) for name in outputs} | inner

        try:
            runs = [list(results(gain)) for gain in (1, _FAINT, 0)]
        except OrtkitError:  # the original refuses silence too
            return "swing"
        vanishing, turned_up = set(), set()
        for name in (value, *outputs):
            arrays = [[each[name] for each in found] for found in runs]
            shapes = {tuple(array.shape for array in some) for some in arrays}
            if len(shapes) == 1 and all(array.dtype.kind == "f" for array in arrays[0]):
                usual, faint, silent = (np.concatenate(some, axis=None) for some in arrays)
                if _size(silent) < _size(usual) * _LITTLE:
                    vanishing.add(name)
                if not _size(faint - silent) <= _size(usual - silent) * _LITTLE:  # or a NaN
                    turned_up.add(name)
        if not turned_up.isdisjoint(outputs):
            return "swing"
        return "peak" if value in vanishing and not vanishing.isdisjoint(outputs) else None

    def _drifting(self) -> set[str]:
        """The values that grow or shrink with an integer, a length or a number of iterations.

        A sum of embeddings grows with the text, for example. A lookup, a norm or attention brings
        such a value back into a known range.
        """
        graph, analysis = self._graph, self._model.analysis

        def free_dims(value: str) -> int:
            shape = analysis.shapes.get(value, Edge()).shape or ()
            return sum(not isinstance(dim, int) for dim in shape)

        integers = (port for port in analysis.ports if port.category == "int")
        starts = [port.name for port in integers if find_role(port) not in COMPANIONS]
        for body in bodies.scopes(self._model.proto.graph)[1:]:
            starts += [value.name for value in body.graph.input]
        ends = set(self._attentions)
        for node in self._model.nodes:
            op = ops.of(node)
            if op.has(Trait.LOOKS_UP) and graph.constant_shape(node.input[0]):
                ends.update(node.output)
            elif op.has(Trait.LAYER_NORM):
                ends.add(node.output[0])
            elif node.op_type == "CumSum" or (
                op.has(Trait.REDUCES) and free_dims(node.output[0]) < free_dims(node.input[0])
            ):
                starts += node.output
        return graph.downstream(starts, skip=ends)

    def _turned_down(self, gain: float) -> WorkingModel:
        editor, proto = Editor(self._model, "gain"), ModelProto()
        proto.CopyFrom(self._model.proto)
        ports = [p for p in self._ports.values() if p.kind == "tensor" and p.dtype.kind == "f"]
        names = {port.name: editor.name(port.name, "quiet") for port in ports}
        for node in flow.all_nodes(proto.graph.node):
            node.input[:] = [names.get(name, name) for name in node.input]
        for port in ports:
            factor = editor.name(port.name, "factor")
            proto.graph.initializer.append(self._model.store(factor, port.dtype.type(gain)))
            proto.graph.node.insert(
                0, helper.make_node("Mul", [port.name, factor], [names[port.name]])
            )
        return self._model.with_proto(proto)

    def _is_attention(self, node: NodeProto) -> bool:
        if ops.has(node, Trait.PRODUCT) or node.op_type == "Einsum":
            return not any(map(self._graph.constant_shape, node.input))
        return bool(node.op_type.endswith("Attention"))


def _size(values: NDArray[Any]) -> float:
    """The L1 norm, under which flat probabilities are as large as sharp ones."""
    return float(np.abs(values).sum(dtype=float))
