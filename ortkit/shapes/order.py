"""Putting nodes in an order in which they can run, since the runtime takes them in any."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from ortkit.model.flow import reads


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
            pending += [(producers[n], False) for n in reads(listed[index]) if n in producers]
