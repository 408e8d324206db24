"""Making a fused graph.

Its inputs, outputs, metadata, weights, masks and functions stay as the user's exporter wrote them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from onnx import ModelProto, NodeProto, helper

from ortkit import ops, runtime
from ortkit.model import flow
from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.graph import Graph, make_names_unique
from ortkit.model.reading import read_structure, read_whole
from ortkit.model.source import ModelSource
from ortkit.ops import Trait
from ortkit.rewrite import bodies
from ortkit.rewrite.editing import Editor, rebuild
from ortkit.rewrite.fusion import kernels, one_token
from ortkit.rewrite.fusion.layouts import Layouts, are_equal
from ortkit.rewrite.fusion.matching import Matcher
from ortkit.rewrite.fusion.outcome import NotFusedError, NothingToFuseError
from ortkit.rewrite.fusion.reshapes import simpler_reshapes
from ortkit.rewrite.fusion.resizes import resizes_as_products
from ortkit.rewrite.fusion.writing import Writer
from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel
from ortkit.shapes import Operators
from ortkit.shapes.graph import infer_if_possible

_NOTHING_FOUND = "the model has no float32 attention in a form that can be fused"


def fuse(model: WorkingModel, target: Target) -> WorkingModel:
    """The fused version. Raises NotFusedError."""
    editor = Editor(model, "fused")
    for node in _fused_nodes(model.proto, target, model.operators):
        editor.add_node(node)
    return editor.finish()


def rewrite(source: ModelSource, target: Target, operators: Operators) -> bytes:
    """The fused model. Raises NotFusedError."""
    with _as_refusal():
        structure = read_structure(source)
        make_names_unique(structure.graph)
        nodes = _fused_nodes(structure, target, operators)
        whole = read_whole(source, external_weights(source).locations)
        make_names_unique(whole.graph)
        rebuild(whole, nodes, [])
        return bytes(whole.SerializeToString())


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (NotFusedError, UnreachableError):
        raise
    except Exception as error:  # the graph may be unchecked so far, and malformed in any way
        raise NotFusedError(f"the graph cannot be rewritten: {runtime.explain(error)}") from error


@_as_refusal()
def _fused_nodes(model: ModelProto, target: Target, operators: Operators) -> list[NodeProto]:
    graph = Graph(model)
    if all(node.op_type != "Softmax" for node in graph.nodes):  # which saves inferring the shapes
        raise NothingToFuseError(_NOTHING_FOUND)
    if any(ops.has(node, Trait.QUANTISES) for node in graph.nodes):
        raise NothingToFuseError(
            "the model quantises its activations, which would magnify fusion's rounding"
        )
    layouts = Layouts(graph, infer_if_possible(model, operators, {}, fixed_weights=False)[1])
    blocks = list(Matcher(layouts).blocks())
    if not blocks:
        raise NothingToFuseError(_NOTHING_FOUND)
    runs, writer = cache(partial(kernels.runs_on, target)), Writer(layouts)
    scope_of = bodies.scope_of(model.graph)
    if not (fusable := {block.output: block for block in blocks if runs(block.kind)}):
        raise NothingToFuseError("the provider has no working kernel for fused attention")
    tails = list(one_token.find_tails(layouts, fusable))
    for output, block in fusable.items():
        writer.write(block, scope_of[output], next((e for e in tails if output in e.slots), None))
    narrowed = (node for tail in tails for node in one_token.narrowed(layouts, tail))
    # A later node for a value wins.
    nodes = [*simpler_reshapes(layouts), *writer.nodes, *narrowed]
    if target.runtime_name != runtime.CPU_RUNTIME_NAME:
        return nodes
    return [*_residuals_as_sums(layouts, blocks[0].output), *resizes_as_products(layouts), *nodes]


def _residuals_as_sums(layouts: Layouts, first: str) -> Iterator[NodeProto]:
    """A Sum for each Add after the value `first` whose result is only normalised.

    The runtime joins an Add and its norm into a SkipLayerNormalization. In version 1.32 on the CPU,
    that operator takes seven times as long as the two that it replaces. A Sum is never joined.
    """
    graph = layouts.graph
    later = graph.downstream([first])
    for node in graph.nodes:
        if flow.operator_name(node) == "Add" and node.output[0] in later:
            readers = {each.op_type for each, _ in graph.readers(node.output[0])}
            left, right = map(layouts.shape, node.input)
            is_residual = len(left) == len(right) > 0 and all(map(are_equal, left, right))
            if is_residual and readers in ({"LayerNormalization"}, {"ReduceMean", "Sub"}):
                yield helper.make_node("Sum", node.input, node.output, node.name)
