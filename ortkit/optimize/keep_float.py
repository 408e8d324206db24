"""--keep-float: the nodes that the user wants left in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from onnx import NodeProto

from ortkit._util.text import suggest
from ortkit.errors import OptionsError
from ortkit.model.graph import Graph
from ortkit.rewrite.fusion.one_token import name_of_whole
from ortkit.rewrite.precision import layer_name

# int8 takes these into the convolution before them, so they stay in float32 only if that does.
_AFTER_A_CONVOLUTION = ("Add", "BatchNormalization", "Clip", "MaxPool", "Relu")


def matching(graphs: Iterable[Graph], patterns: Sequence[str]) -> set[str]:
    """The nodes whose name or first output matches a pattern, each by its `layer_name`."""
    nodes = (node for graph in graphs for node in graph.nodes)
    names = [(name, layer_name(node)) for node in nodes for name in _names(node)]
    found = set[str]()
    for pattern in patterns:
        layers = {
            layer
            for name, layer in names
            if name and (name == pattern or fnmatchcase(name, pattern))
        }
        if not layers:
            advice = suggest(pattern, (name for name, _ in names if name))
            raise OptionsError(
                f"--keep-float {pattern!r} matches no node. {advice} A * stands for any text."
            )
        found |= layers
    return found


def _names(node: NodeProto) -> tuple[str, ...]:
    """Where two branches give a value one name, the working copy adds underscores to one."""
    return node.name, layer_name(node).rstrip("_"), layer_name(node)


def to_leave(kept: Iterable[str], original: Graph, fused: Graph) -> set[str]:
    """The nodes of `fused` that compute the original's nodes `kept`."""
    remaining = set(map(name_of_whole, fused.made_by))

    def readers(value: str) -> Iterable[str]:
        is_gone = value not in remaining
        return (name for node, _ in original.readers(value) for name in node.output if is_gone)

    def sources(value: str) -> Iterable[str]:
        node = fused.producer(value)
        inputs = node.input if node else ()
        return (name for name in inputs if name_of_whole(name) not in original.made_by)

    def before(value: str) -> Iterable[str]:
        node = fused.producer(value, *_AFTER_A_CONVOLUTION)
        kinds = ("Conv", *_AFTER_A_CONVOLUTION)
        return (name for name in node.input if fused.producer(name, *kinds)) if node else ()

    wanted = _closure(kept, readers)
    found = (name for name in fused.made_by if name_of_whole(name) in wanted)
    return _closure(_closure(found, sources), before) & fused.made_by.keys()


def _closure(values: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    reached, pending = set[str](), list(values)
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += neighbours(value)
    return reached
