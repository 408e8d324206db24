"""Inputs that have a default: an initializer of the same name, which a feed may replace."""

from collections.abc import Collection, Mapping, Sequence

from ortkit.analysis.model import ModelAnalysis
from ortkit.analysis.ports import Port, follow_ports, read_port, tensor_specs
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
) -> list[Port]:
    """Those of `defaults` that are in `names`, or have a dim of their own that --dim sets.

    A free dim that no required input has keeps the size of the default.
    """
    graph = analysis.graph
    shared = {dim for port in analysis.ports for dim in port.shape or () if isinstance(dim, str)}
    dims = {text.rpartition("=")[0].strip() for text in dim_flags} - shared
    # The runtime does not tell a scalar from an unknown rank.
    declared = default_specs(graph) if graph and defaults else {}
    bare = (read_port(name, declared.get(name, spec), None) for name, spec in defaults.items())
    fed = (p.name for p in bare if p.name in names or dims & set(map(p.dim_name, range(p.rank))))
    ports = [read_port(name, declared.get(name, defaults[name]), graph) for name in fed]
    if graph and ports:
        follow_ports(graph, ports, analysis.model.operators())
        for port in ports:
            _size_as_default(port, graph.constant_shape(port.name), shared)
    return ports


def _size_as_default(port: Port, default: tuple[int, ...] | None, shared: set[str]) -> None:
    if default is None or (port.shape is not None and len(default) != port.rank):
        return
    layout = port.usage.layout
    layout.rank = len(default)
    if find_role(port) in (Role.NUMBERS, Role.PIXELS, Role.WEIGHTS):
        dims = port.shape or (None,) * len(default)
        layout.is_weights |= shared.isdisjoint(dims)
        layout.sizes |= {i: (n,) for i, n in enumerate(default) if n and dims[i] not in shared}
