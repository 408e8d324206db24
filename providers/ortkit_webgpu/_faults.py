"""The nodes that the library computes wrongly, as of 0.5.0, and the settings that avoid that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortkit.errors import ProviderError
from ortkit.plugin import ModelInfo

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
_KEEPS_SHAPE = ("Cast", "Identity", "DequantizeLinear", "QuantizeLinear")

_Shapes = Mapping[str, tuple[int, ...]]


def avoid(model: ModelInfo, options: Mapping[str, str], session_options: Any) -> dict[str, str]:
    """The provider options for this model. ProviderError if none make its answers right."""
    structure = model.structure
    if structure is None:
        return _for_unreadable(model.source, options)
    on_cpu: list[str] = []
    disabled: set[str] = set()
    walks = [_walk(structure.graph.node, _weights(structure.graph), "graph")]
    walks += [_walk(function.node, {}, "function") for function in structure.functions]
    for node, shapes, place in (each for walk in walks for each in walk):
        # A branch's nodes on the CPU read the GPU's values before they are computed, unless the
        # If is on the CPU too. Loop and Scan always are.
        is_wrong = node.op_type == "If"
        if node.op_type in ("Conv", "FusedConv") and len(node.input) > 1:
            conv = _Conv(node, shapes.get(node.input[1], ()))
            is_wrong = conv.is_wrong_in_any_layout()
            if conv.is_wrong_channels_last():
                options = _channels_first(options)
        if node.op_type == "Pad":  # fused into a Conv, it could make any of its wrong cases
            disabled.add("Pad_Fusion")
        if is_wrong:
            on_cpu.append(_name_for_the_library(node, place))
            if place == "body":  # folding an If renames the nodes of its branch
                disabled.add("ConstantFolding")
    _disable(session_options, disabled)
    names = "\n".join(filter(None, [options.get("forceCpuNodeNames"), *on_cpu]))
    return {**options, "forceCpuNodeNames": names} if names else dict(options)


class _Conv:
    """`weights` is empty if their shape is unknown, and the worst is then assumed."""

    def __init__(self, node: NodeProto, weights: tuple[int, ...]) -> None:
        self._attributes = {each.name: each for each in node.attribute}
        self._weights = weights if len(weights) > 2 else ()
        self._kernel = self._weights[2:] or self._integers("kernel_shape")
        self._is_grouped = "group" in self._attributes and self._attributes["group"].i > 1

    def is_wrong_in_any_layout(self) -> bool:
        """A kernel of one item becomes a matrix product, which leaves out padding at the end."""
        is_plain = all(size == 1 for size in (*self._kernel, *self._integers("strides")))
        return not self._is_grouped and is_plain and self._pads_only_the_end()

    def is_wrong_channels_last(self) -> bool:
        if self._is_grouped:
            return False
        if not self._weights:
            return True
        # So does a kernel as large as its input. "SAME_UPPER" pads only the end for a kernel of 2.
        auto_pad = self._attributes["auto_pad"].s if "auto_pad" in self._attributes else b""
        if self._pads_only_the_end() or (auto_pad == b"SAME_UPPER" and max(self._kernel) == 2):
            return True
        # Its shader reads input channels in threes, and finds the right ones only for the first.
        outputs, inputs = self._weights[:2]
        in_threes = inputs > 3 and inputs % 3 == 0 and inputs % 4 != 0 and outputs % 4 == 0
        is_product = max((*self._kernel, *self._integers("strides"))) == 1
        return in_threes and (not is_product or any(self._integers("pads")))

    def _pads_only_the_end(self) -> bool:
        """And by enough to add to the output."""
        pads = self._integers("pads")
        starts, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        strides = self._integers("strides") or (1,) * len(ends)
        return not any(starts) and any(a >= b for a, b in zip(ends, strides, strict=False))

    def _integers(self, name: str) -> tuple[int, ...]:
        return tuple(self._attributes[name].ints) if name in self._attributes else ()


def _walk(
    nodes: Iterable[NodeProto], known: _Shapes, place: str
) -> Iterator[tuple[NodeProto, _Shapes, str]]:
    """Each node at any depth, with the shapes of the weights that it can read, and its place."""
    shapes = dict(known)
    for node in nodes:
        if node.op_type == "Constant" and node.output and node.attribute:
            shapes[node.output[0]] = tuple(node.attribute[0].t.dims)
        elif node.op_type in _KEEPS_SHAPE and node.output and node.input:
            shapes[node.output[0]] = shapes.get(node.input[0], ())
        yield node, shapes, place
        for body in (each.g for each in node.attribute if each.HasField("g")):
            inside = place if place == "function" else "body"
            yield from _walk(body.node, shapes | _weights(body), inside)


def _weights(graph: GraphProto) -> dict[str, tuple[int, ...]]:
    unknown: dict[str, tuple[int, ...]] = {value.name: () for value in graph.input}
    return unknown | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def _name_for_the_library(node: NodeProto, place: str) -> str:
    if place == "function":  # whose nodes the runtime renames
        fix = "Inline the model's functions with onnx.inliner"
    elif not node.name or "\n" in node.name:
        fix = "Give the node a name"
    else:
        return str(node.name)
    raise ProviderError(
        f"Provider 'webgpu' would give wrong answers for the {node.op_type} that computes "
        f"{', '.join(map(repr, node.output))}, and cannot leave it to the CPU. "
        f"{fix}, or use another provider."
    )


def _channels_first(options: Mapping[str, str]) -> dict[str, str]:
    if options.get("preferredLayout") == "NHWC":
        raise ProviderError(
            "Provider 'webgpu' could give wrong answers for a Conv of this model in the layout "
            "NHWC. Leave out the option preferredLayout."
        )
    return {"preferredLayout": "NCHW", **options}


def _for_unreadable(source: Path | bytes, options: Mapping[str, str]) -> dict[str, str]:
    """An .ort file shows only its strings. A damaged file is for the runtime to refuse."""
    data = source if isinstance(source, bytes) else source.read_bytes()
    if data[4:8] != b"ORTM":
        return dict(options)
    if b"then_branch\0" in data:
        raise ProviderError(
            "Provider 'webgpu' would give wrong answers for an If in an .ort file. "
            "Use its .onnx original, or another provider."
        )
    return _channels_first(options) if b"Conv\0" in data else dict(options)


def _disable(session_options: Any, optimizers: set[str]) -> None:
    if not optimizers:
        return
    try:
        given = [session_options.get_session_config_entry(_DISABLED_OPTIMIZERS)]
    except RuntimeError:  # as the runtime says that there is no such entry
        given = []
    names = ";".join(filter(None, [*given, *sorted(optimizers)]))
    session_options.add_session_config_entry(_DISABLED_OPTIMIZERS, names)
