"""Pairing outputs with the inputs that they are fed back to, from the strongest evidence down."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Literal, TypeAlias

from ortkit._util.text import format_names
from ortkit.analysis import tracing
from ortkit.analysis.equal_dims import EqualDims, named_shapes
from ortkit.analysis.state import names
from ortkit.memory.spec import TensorSpec, shapes_conflict
from ortkit.model.graph import Graph
from ortkit.shapes import Operators
from ortkit.shapes.formula import Dim, Formula, bounds, symbol

Evidence: TypeAlias = Literal["graph", "names", "shapes", "given"]
_Specs: TypeAlias = Mapping[str, TensorSpec]
_Candidates: TypeAlias = Mapping[str, Collection[str]]
"""For each output, the inputs that it might be fed back to."""


@dataclass
class FoundLinks:
    inputs: dict[str, str] = field(default_factory=dict)
    """By output."""
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """By output."""
    doubts: list[str] = field(default_factory=list)
    """A sentence for each choice that cannot be made."""

    @property
    def guessed(self) -> list[str]:
        """The outputs that only their shapes link, as they would a latent to its noise."""
        return [output for output, evidence in self.evidence.items() if evidence == "shapes"]


def find_links(
    graph: Graph | None,
    inputs: _Specs,
    outputs: _Specs,
    defaults: Collection[str],
    operators: Operators,
) -> FoundLinks:
    """The links of a model. `defaults` are those of `inputs` that a run may leave out."""
    search = _Search(graph, inputs, outputs, defaults, operators)
    if len(inputs) > 1:  # the only input is what the caller feeds
        search.run()
    return search.found


def may_continue(output: TensorSpec, input_: TensorSpec) -> bool:
    """Whether the declared types let an output be fed as an input."""
    is_same_type = (output.kind, output.dtype) == (input_.kind, input_.dtype)
    return is_same_type and not shapes_conflict(output.shape, input_.shape)


class _Search:
    def __init__(
        self,
        graph: Graph | None,
        inputs: _Specs,
        outputs: _Specs,
        defaults: Collection[str],
        operators: Operators,
    ) -> None:
        self.found = FoundLinks()
        self._graph, self._defaults, self._operators = graph, defaults, operators
        self._all_inputs, self._first = inputs, (next(iter(outputs), ""), next(iter(inputs), ""))
        # Those that are not linked yet.
        self._inputs = {name: spec for name, spec in inputs.items() if spec.kind == "tensor"}
        self._outputs = {name: spec for name, spec in outputs.items() if name not in inputs}
        self._upstream = cache(lambda name: tracing.upstream(graph, name) if graph else set())

    def run(self) -> None:
        graph = self._graph
        if graph:
            continued = self._candidates(partial(tracing.continued_by_operator, graph))
            self._link(_certain(continued), "graph")
            self._link(_certain(self._state_candidates(partial(_carried, graph))), "graph")
        self._link_by_names()
        if graph:
            # Where both would fit, what is appended to comes first.
            first = {
                output: [name for name in found[:1] if _is_appended_to(graph, output, name)]
                for output, found in self._state_candidates(partial(_carried, graph)).items()
            }
            self._link(_certain(first), "graph")
            self._doubt_additions(graph)
            if not self.found.doubts:
                self._link_by_shapes(graph)
            self._doubt_partial_caches(graph)

    def _link(self, pairs: Mapping[str, str], evidence: Evidence) -> None:
        for output, name in pairs.items():
            self.found.inputs[output], self.found.evidence[output] = name, evidence
            del self._outputs[output], self._inputs[name]

    def _candidates(self, find: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
        return {
            output: [
                name
                for name in find(output)
                if name in self._inputs and may_continue(spec, self._inputs[name])
            ]
            for output, spec in self._outputs.items()
        }

    def _may_be_state(self, name: str) -> bool:
        return name not in self._defaults and not names.is_data(name)

    def _state_candidates(self, find: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
        if len(self._outputs) < 2:  # the only one left is the model's result
            return {}
        return self._candidates(lambda output: filter(self._may_be_state, find(output)))

    def _doubt_additions(self, graph: Graph) -> None:
        for output, each in self._state_candidates(partial(_only_added_to, graph)).items():
            if each:
                self.found.doubts.append(
                    f"Output {output!r} adds to {format_names(each)}, so it may be a cache."
                )

    def _leaves_data(self, pairs: Mapping[str, str]) -> bool:
        """Whether, with these links, the caller would still have data to feed."""
        left = self._inputs.keys() - {*self._defaults, *pairs.values()}
        return not all(map(names.is_annotation, left))

    def _doubt_partial_caches(self, graph: Graph) -> None:
        for output, name in self.found.inputs.items():
            is_fixed = all(isinstance(dim, int) for dim in self._all_inputs[name].shape or ())
            if not is_fixed and name in tracing.put_after(graph, output, as_a_whole=True):
                self.found.doubts.append(
                    f"Output {output!r} holds only what a step adds to {name!r}, not all of it."
                )

    def _link_by_names(self) -> None:
        by_stem = defaultdict(list)
        for name in self._inputs:
            by_stem[names.stem(name)].append(name)
        named = self._candidates(
            lambda o: (n for n in by_stem[names.stem(o)] if names.mean_state(o, n))
        )
        pairs = _certain(named)
        if not self._leaves_data(pairs):
            if len(pairs) > 1:
                self.found.doubts.append(
                    f"Each of {format_names(pairs.values())} is named like an output, but one of "
                    "them has to be the data."
                )
            return
        # If each of two outputs is made only from the other's namesake, the names are crossed.
        graph = self._graph
        apart = {o: n for o, n in pairs.items() if graph and not tracing.is_made_from(graph, o, n)}
        for output, name in apart.items():
            for other, other_name in apart.items():
                if other_name in self._upstream(output) and name in self._upstream(other):
                    self.found.doubts.append(
                        f"Output {output!r} is named after {name!r}, and made from {other_name!r}."
                    )
                    pairs.pop(output, None)
        self._link(pairs, "names")

    def _link_by_shapes(self, graph: Graph) -> None:
        """What is left, such as the state of a cell that was exported as plain arithmetic."""
        alike = self._alike()
        options = {o: [n for n in each if self._recurs(o, n)] for o, each in alike.items()}
        gated = {o: tracing.gated(graph, o).intersection(each) for o, each in options.items()}
        pairs = _paired_up(graph, options, _certain(gated))
        # The first output and input are usually the result and the data, whatever their shapes.
        is_suspect = self._first in pairs.items() or len(pairs) == len(self._outputs)
        if is_suspect or not self._leaves_data(pairs):
            pairs = _certain(gated)
        if self._leaves_data(pairs) and len(pairs) < len(self._outputs):
            self._link({o: n for o, n in pairs.items() if not self._outgrows(o, n)}, "shapes")
        if self.found.inputs and self._has_only_its_data_left():
            return
        for output, each in (alike if self.found.inputs else options).items():
            free = [name for name in each if name in self._inputs]
            if free and output in self._outputs:
                self.found.doubts.append(
                    f"Output {output!r} could be fed as {format_names(free)}, and may be state."
                )

    def _has_only_its_data_left(self) -> bool:
        return len(self._outputs) < 2 or len(self._inputs.keys() - self._defaults) < 2

    def _alike(self) -> dict[str, list[str]]:
        """For each output, the inputs that might be state and that can take its shape."""
        inputs = [name for name in self._inputs if self._may_be_state(name)]
        if not self.found.inputs:
            alike = self._candidates(lambda o: (n for n in inputs if n in self._upstream(o)))
        elif self._has_only_its_data_left():
            return {}
        else:
            # Beside known state, what comes first is the result, and the data.
            result, data = self._first
            alike = self._candidates(lambda o: (n for n in inputs if n != data and o != result))
        if not any(alike.values()):
            return {}
        return {
            output: [
                name for name in each if _fits(self._equal_dims.shape(output), self._inputs[name])
            ]
            for output, each in alike.items()
        }

    @cached_property
    def _equal_dims(self) -> EqualDims:
        assert self._graph
        return EqualDims(self._graph, named_shapes(self._all_inputs), self._operators)

    def _outgrows(self, output: str, name: str) -> bool:
        """Whether an output is as long as an input and something more, along some axis."""
        labels = named_shapes({name: self._inputs[name]}).get(name, ())
        return any(
            label in dim.names and dim != symbol(label) and bounds(dim - symbol(label))[0] >= 0
            for dim, label in zip(self._equal_dims.shape(output), labels, strict=False)
            if isinstance(dim, Formula) and isinstance(label, str)
        )

    def _recurs(self, output: str, name: str) -> bool:
        """Whether an output is made from an input, and either is connected to another value."""
        sources = self._upstream(output)
        others = (other for other in (*self._outputs, *self.found.inputs) if other != output)
        return name in sources and (
            len(sources) > 1 or any(name in self._upstream(other) for other in others)
        )


def _carried(graph: Graph, output: str) -> list[str]:
    """The inputs that the graph shows an output to carry on."""
    if _only_added_to(graph, output):
        return []
    return tracing.carried_on(graph, output) or tracing.put_after(graph, output, as_a_whole=False)


def _only_added_to(graph: Graph, output: str) -> list[str]:
    """The inputs that an output joins or scatters into, if nothing else shows one to be a cache."""
    scattered = [n for n in tracing.scattered(graph, output) if not tracing.is_convolved(graph, n)]
    found = tracing.joined(graph, output) or scattered
    return [] if len(found) == 1 and tracing.is_attended(graph, found[0]) else found


def _is_appended_to(graph: Graph, output: str, name: str) -> bool:
    is_joined = any(origin.operator == "Concat" for origin in tracing.origins(graph, output))
    return is_joined or tracing.is_convolved(graph, name)


def _paired_up(graph: Graph, options: _Candidates, known: Mapping[str, str]) -> dict[str, str]:
    """Extend the `known` pairs by elimination: each pair that is settled narrows the rest."""
    pairs = dict(known)
    while True:
        taken = set(pairs.values())
        left = {o: [n for n in each if n not in taken] for o, each in options.items()}
        left = {output: each for output, each in left.items() if each and output not in pairs}
        stems = {o: [n for n in each if names.stem(n) == names.stem(o)] for o, each in left.items()}
        found = _certain(stems) or _certain(left)
        # With as many of each, the question is only which goes with which.
        if not found and len(left) == len({name for each in left.values() for name in each}):
            blended = {o: set(each) & set(tracing.blended(graph, o)) for o, each in left.items()}
            # A first layer's state is made from no other, and a later one's from the earlier.
            found = _certain({o: each for o, each in left.items() if len(each) == 1})
            found = found or _certain(blended)
        if not found:
            return pairs
        pairs |= found


def _certain(candidates: _Candidates) -> dict[str, str]:
    """The pairs in which neither side has another candidate."""
    uses = Counter(name for each in candidates.values() for name in each)
    return {
        output: name
        for output, each in candidates.items()
        for name in each
        if len(each) == uses[name] == 1
    }


def _fits(inferred: Sequence[Dim | None], input_: TensorSpec) -> bool:
    """A batch may be declared as 1 on one side, and left free on the other."""
    if not inferred or input_.shape is None:
        return True
    return len(inferred) == len(input_.shape) and all(
        dim in (size, None) or (size == 1 and not isinstance(dim, int))
        for dim, size in zip(inferred, input_.shape, strict=True)
        if isinstance(size, int)
    )
