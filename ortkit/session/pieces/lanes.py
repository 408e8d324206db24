"""Who runs each node: the session's provider, one of its chain, the CPU or a Python kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from onnx import ModelProto, NodeProto

from ortkit._util.text import suggest
from ortkit.device.selection import DeviceSelector
from ortkit.errors import ModelError, OptionsError, ShapeError
from ortkit.model import flow
from ortkit.model.cutting import ALONE, CPU
from ortkit.model.functions import inline
from ortkit.model.names import plain_domain
from ortkit.runtime import CPU_RUNTIME_NAME, short_name
from ortkit.runtime.fatal import GUARD_MARK
from ortkit.session.hook_context import HookContext
from ortkit.session.plan import LoadPlan
from ortkit.shapes import Operator, Shapes
from ortkit.shapes.graph import infer


class Lanes:
    """A lane is `CPU`, `ALONE`, or a provider's position in the chain. The session's own is 0."""

    def __init__(self, plan: LoadPlan, structure: ModelProto) -> None:
        """Raises OptionsError if `cpu_nodes` names something that the model lacks."""
        self._plan, self._operators = plan, plan.model.operators()
        self._opsets = flow.opset_versions(*structure.functions, structure)
        self._named = frozenset(plan.options.cpu_nodes)
        self._structure = self.expanded(structure)
        _check_names(self._structure, plan.options.cpu_nodes)
        self._chain = _chain(plan) if plan.provider.compiles else [plan]
        self._lanes = {tuple(n.output): self._choose(n) for n in self._structure.graph.node}

    @property
    def are_all_first(self) -> bool:
        return not any(self._lanes.values())

    @cached_property
    def shapes(self) -> Shapes:
        """The shape and dtype of every value in the expanded model."""
        dims, compiles = self._plan.options.dims, self._plan.provider.compiles
        try:
            return infer(
                self._structure, self._operators, dims=dims, strict=False, fixed_weights=compiles
            )
        except (ModelError, ShapeError):  # too deeply nested to infer, though it can still run
            return infer(ModelProto(), self._operators)

    def expanded(self, model: ModelProto) -> ModelProto:
        """The model with its functions inlined, except where a call has a lane of its own."""
        flat = inline(model, keep=lambda node: bool(self.kernel(node)) or self.is_named(node))
        if flat is not model and self._named:
            flat.functions.extend(model.functions)
        return flat

    def kernel(self, node: NodeProto) -> Operator | None:
        opset = self._opsets.get(plain_domain(node.domain), 1)
        found = self._operators.find(node.domain, node.op_type, opset)
        return found if found and found.kernel else None

    def of(self, node: NodeProto) -> int:
        """The lane of a node of the main graph, which takes its bodies along."""
        return self._lanes[tuple(node.output)]

    def is_named(self, node: NodeProto) -> bool:
        """Whether `cpu_nodes` names the node, or one in its bodies."""
        return any(not self._named.isdisjoint(_names(each)) for each in flow.all_nodes([node]))

    def plan(self, lane: int) -> LoadPlan:
        if lane != CPU or self._plan.is_on_cpu:
            return self._chain[max(lane, 0)]
        cpu = DeviceSelector(self._plan.provider.registry).named(short_name(CPU_RUNTIME_NAME))
        return self._plan.on(cpu, self._plan.options.replace(provider_options={}))

    def _choose(self, node: NodeProto) -> int:
        nodes = list(flow.all_nodes([node]))
        if any(map(self.kernel, nodes)):
            return ALONE
        if self.is_named(node) and not self._plan.is_on_cpu:
            return CPU
        for lane, plan in enumerate(self._chain):
            if all(self._takes(plan, each) for each in nodes):
                return lane
        return CPU

    def _takes(self, plan: LoadPlan, node: NodeProto) -> bool:
        if not plan.provider.compiles:  # the runtime moves refused nodes to the CPU by itself
            return True
        device_id = plan.device.info.device_id
        # An SDK may optimise a guard away, as a guard changes no value.
        return not is_guard(node) and plan.provider.supports(device_id, node, lambda: self.shapes)


def is_guard(node: NodeProto) -> bool:
    return GUARD_MARK in node.name


def _check_names(model: ModelProto, names: Sequence[str]) -> None:
    known = dict.fromkeys(
        name for node in flow.all_nodes(model.graph.node) for name in _names(node)
    )
    for name in names:
        if name not in known:
            raise OptionsError(
                f"cpu_nodes names {name!r}, and the model has no such node or operator. "
                f"{suggest(name, known, most=3)}"
            )


def _chain(plan: LoadPlan) -> list[LoadPlan]:
    """A plan for each provider that compiles, and one for all the runtime's that follow them."""
    with HookContext(plan.source, plan.device, plan.options, plan.entries, cached=False) as context:
        links, plans = plan.for_graph(context).links, [plan]
    for position, link in enumerate(links[1:], 1):
        plans.append(plan.on(link.device, link.options))
        if not link.provider.compiles:
            plans[-1] = plans[-1]._replace(then=links[position + 1 :])
            break
    return plans


def _names(node: NodeProto) -> tuple[str, ...]:
    return flow.node_name(node), node.op_type, flow.operator_name(node)
