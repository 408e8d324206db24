"""Finding the convolutions, sums and poolings that can run on bytes, one after another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from ortkit.model import flow
from ortkit.rewrite import affine
from ortkit.rewrite.editing import sole_reader
from ortkit.rewrite.int8.calibration import Activation
from ortkit.rewrite.int8.operators import (
    FIRST_OPSET_POOLING_BYTES,
)
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel

_MOST_IN_A_BLOCK = 5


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
    """The convolutions of each residual block.

    One that is left alone in a block gains little, as its input and its output are still rounded.
    The first layer is in no block, because in float32 it reads its input unrounded.
    """
    block: list[str] = []
    for step in steps[1:]:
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
