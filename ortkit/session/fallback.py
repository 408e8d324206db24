"""What a provider has left to the CPU: a refusal, a warning, or the whole model on the CPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

from ortkit._util.text import format_names, printable, warn_caller
from ortkit.device.selection import SlowerError
from ortkit.errors import ProviderError
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.session.loaded import PYTHON, LoadedModel
from ortkit.session.plan import LoadPlan, has_one_shape

SHAPE_ARITHMETIC = {
    *("Shape", "Size", "Range", "ConstantOfShape", "Cast", "Identity", "Where", "If", "Loop"),
    *("Gather", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Reshape", "Transpose"),
    *("Expand", "Tile", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Floor"),
    *("Ceil", "Sqrt", "Pow", "Reciprocal", "ReduceProd", "Equal", "Less", "Greater", "Not", "And"),
}
"""What GPU providers leave to the CPU in ordinary models. Knowing that none of these is a layer
saves such a load from importing `ortkit.ops` and onnx."""


def check_fallback(plan: LoadPlan, model: LoadedModel, *, cpu_is_allowed: bool) -> None:
    """Warn if the CPU computes layers, or every node.

    Raises:
        SlowerError: The CPU computes most of the layers, and may have the whole model. That saves
            copying each layer's values from the device and back. The model is then closed.
    """
    if plan.is_on_cpu:
        return
    name, label = plan.provider.name, printable(plan.source.label)
    layers = layers_among(model.native.cpu_nodes)
    problem = describe_layers_on_cpu(name, label, layers)
    has_copies = not plan.device.memory_info.host_readable
    if layers and has_copies and _are_most_of_the_work(layers, plan):
        problem += (
            ". That is most of the work, so the model is faster on the CPU alone. "
            "If it is quantised, give this provider its float32 or float16 form."
        )
        if cpu_is_allowed:
            model.close()
            raise SlowerError(problem)
        warn_caller(problem)
    elif model.native.cpu_nodes and model.native.placement.keys() <= {CPU_RUNTIME_NAME, PYTHON}:
        warn_caller(
            f"Provider {name!r} supports none of the nodes of {label}, so all of them run on the "
            f"CPU.{_on_free_dims(plan)}"
        )
    elif layers:
        warn_caller(f"{problem}, which is slow.{_on_free_dims(plan)}")


def left_to_cpu(plan: LoadPlan, nodes: Sequence[tuple[str, str]]) -> ProviderError:
    named = format_names(f"{op_type} {name}".strip() for op_type, name in nodes)
    return ProviderError(
        f"Provider {plan.provider.name!r} leaves nodes of {printable(plan.source.label)} to the "
        f"CPU, and cpu_fallback is off: {named}. Replace them, or turn it on.{_on_free_dims(plan)}"
    )


def _on_free_dims(plan: LoadPlan) -> str:
    """A sentence to add, if free dims may be why the provider refused nodes."""
    outline = plan.model.outline if plan.provider.info.static_shapes else None
    if outline is None or has_one_shape(outline, plan.options.dims):
        return ""
    free = [name for name in outline.dim_names if name not in plan.options.dims]
    fix = f"Give {format_names(free)} a size in dims" if free else "Export the model with those"
    return f" It takes only fixed dims. {fix}."


def layers_among(nodes: Iterable[tuple[str, str]]) -> Counter[str]:
    """How many layers there are of each operator, given each node's operator and name."""
    return Counter(op_type for op_type, _ in nodes if _is_layer(op_type))


def describe_layers_on_cpu(provider: str, label: str, layers: Counter[str]) -> str:
    left = f"{layers.total()} of the layers of {label}"
    return f"Provider {provider!r} leaves {left} to the CPU ({format_names(layers)})"


def _is_layer(op_type: str) -> bool:
    return op_type not in SHAPE_ARITHMETIC and op_type in _layer_types()


@cache
def _layer_types() -> set[str]:
    """The operators that do most of a model's work. The runtime lists nodes without domains."""
    from ortkit.ops import OPS, Trait  # imports onnx

    traits = Trait.PRODUCT | Trait.PACKED_PRODUCT | Trait.ATTENTION | Trait.RECURRENT | Trait.COSTLY
    traits |= Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION
    return {name for op in OPS.values() if op.has(traits) for name in op.names.split()}


def _are_most_of_the_work(on_cpu: Counter[str], plan: LoadPlan) -> bool:
    """A layer's work is taken to be the size of its weights.

    Layers are matched by operator, because the runtime's nodes need not have the graph's names.
    """
    graph = plan.model.graph
    if graph is None:
        return False
    counts, work = Counter[str](), Counter[str]()
    for node in graph.nodes:
        if _is_layer(node.op_type):
            shapes = filter(None, map(graph.constant_shape, node.input))
            counts[node.op_type] += 1
            work[node.op_type] += sum(map(math.prod, shapes)) or 1
    left = sum(work[name] * min(1, on_cpu[name] / count) for name, count in counts.items())
    return left > work.total() / 2
