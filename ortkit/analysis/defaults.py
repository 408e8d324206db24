"""Inputs that have a default: an initializer of the same name, which a feed may replace."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ortkit.analysis.model import ModelAnalysis
from ortkit.analysis.ports import Port, read_port, tensor_specs
from ortkit.analysis.roles import Role, find_role
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph

_OVERRIDABLE_SINCE = 4  # the IR version


def default_specs(graph: Graph) -> dict[str, TensorSpec]:
    """The declared types of the inputs that have a default."""
    if graph.model.ir_version < _OVERRIDABLE_SINCE:
        return {}
    return tensor_specs(each for each in graph.model.graph.input if each.name not in graph.inputs)


def fed_defaults(
    analysis: ModelAnalysis,
    defaults: Mapping[str, TensorSpec],
    names: Collection[str],
    dim_flags: Sequence[str],
) -> Iterator[Port]:
    """Those of `defaults` that are in `names`, or have a dim of their own that --dim sets."""
    shared = {dim for port in analysis.ports for dim in port.shape or () if isinstance(dim, str)}
    dims = {text.rpartition("=")[0].strip() for text in dim_flags} - shared
    # The runtime does not tell a scalar from an unknown rank.
    declared = default_specs(analysis.graph) if analysis.graph and defaults else {}
    for name, given in defaults.items():
        spec = declared.get(name, given)
        bare = read_port(name, spec, None)
        if name in names or any(bare.dim_name(axis) in dims for axis in range(bare.rank)):
            yield _read_port(name, spec, analysis.graph, shared)


def _read_port(name: str, spec: TensorSpec, graph: Graph | None, shared: set[str]) -> Port:
    """As `read_port`. A free dim that no required input has keeps the size of the default."""
    port = read_port(name, spec, graph)
    default = graph.constant_shape(name) if graph else None
    if default is None or (port.shape is not None and len(default) != port.rank):
        return port
    layout = replace(port.usage.layout, rank=len(default))
    port = replace(port, usage=replace(port.usage, layout=layout))
    if find_role(port) in (Role.NUMBERS, Role.PIXELS, Role.WEIGHTS):
        dims = port.shape or (None,) * len(default)
        layout.is_weights |= shared.isdisjoint(dims)
        layout.sizes |= {i: (n,) for i, n in enumerate(default) if n and dims[i] not in shared}
    return port
