"""Putting nodes in an order in which they can run, since the runtime takes them in any."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from ortkit.shapes.protos import bodies


def in_order(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node after those that it reads from, and otherwise as listed. Cycles are cut."""
    listed = list(nodes)
    producers = {name: index for index, node in enumerate(listed) for name in node.output if name}
    reached: set[int] = set()
    pending = [(index, False) for index in reversed(range(len(listed)))]
    while pending:
        index, is_ready = pending.pop()
        if is_ready:
            yield listed[index]
        elif index not in reached:
            reached.add(index)
            pending.append((index, True))
            pending += [(producers[n], False) for n in _reads(listed[index]) if n in producers]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for body in bodies(node):
        own = {each.name for each in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        yield from (name for inner in body.node for name in _reads(inner) if name not in own)
        yield from (each.name for each in body.output if each.name not in own)
