"""How each tensor of a model's state starts, and how a step changes its shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from ortkit.analysis import tracing
from ortkit.analysis.equal_dims import EqualDims, named_shapes, solve
from ortkit.analysis.ports import mentions
from ortkit.analysis.state import attention, branch, names
from ortkit.analysis.state.tokens import TokenInputs, find_token_inputs
from ortkit.errors import ShapeError
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.model.graph import Graph, attribute
from ortkit.model.names import dim_label, without_placeholder
from ortkit.shapes import Operators
from ortkit.shapes.algebra import for_real_sizes
from ortkit.shapes.formula import Dim, Formula, symbol

_LONG = (2**24, 2**25)

_Specs: TypeAlias = Mapping[str, TensorSpec]
_Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


@dataclass(frozen=True)
class Link:
    """An output, and the input that it is in the next step."""

    output: str
    input: str
    empty_shape: tuple[Dim | None, ...] | None
    """Its dims before the first step. None stands for a dim, or a rank, that is not known."""
    growing_axis: int | None = None
    next_length: Dim | None = None
    """The likely size of the growing axis after a step."""
    is_constant: bool = False
    """Whether steps that read it leave it as it is, as they do a cross-attention cache."""
    in_place: attention.InPlace | None = None
    is_overwritten: bool = False
    """Whether it is a cache of fixed size, a part of which its operator can replace in place."""
    token_axis: int | None = None
    """The axis that has a place for each token: the one that grows, or that of a fixed cache."""
    is_window: bool = False
    """Whether it is known to drop old tokens."""
    batch_axis: int | None = None


@dataclass(frozen=True)
class StateLayout:
    links: tuple[Link, ...]
    flag: branch.Flag | None
    dims: Mapping[str, tuple[str, int]]
    """For each name in the links' formulas, an input and the axis of it that has this size."""
    tied: Mapping[str, Dim] = field(default_factory=dict)
    """The empty state's dims that follow from the feeds' dims, and from those listed earlier."""
    tokens: TokenInputs = field(default_factory=TokenInputs)
    rows: tuple[str, int] | None = None
    """An input that is fed, and its axis, that must have as many rows as the state."""

    def sources_of(self, dim: Dim | None) -> list[tuple[str, int]]:
        """The inputs, each with an axis, whose sizes a formula is made of."""
        return [self.dims[name] for name in dim.names] if isinstance(dim, Formula) else []

    def evaluate(self, dim: Dim, shapes: Mapping[str, Shape]) -> int:
        """A formula's value, where the inputs have these shapes. An absent one's dims are 1."""
        if isinstance(dim, int):
            return dim
        sizes = {}
        for name in dim.names:
            source, axis = self.dims[name]
            if source in shapes:
                sizes[name] = shapes[source][axis]
            else:
                sizes[name] = self.evaluate(self.tied.get(name, 1), shapes)
        return max(0, dim.evaluate(sizes))


def describe_state(
    graph: Graph | None,
    inputs: _Specs,
    outputs: _Specs,
    links: Mapping[str, str],
    operators: Operators,
) -> StateLayout:
    """The layout of the state that `links` makes, from outputs to inputs."""
    state = set(links.values())
    fed = {name: spec for name, spec in inputs.items() if name not in state}
    flag = branch.find_flag(graph, state, fed) if graph else None
    if graph and flag:
        graph = branch.with_state_read(graph, flag)
    reader = _Reader(graph, inputs, fed, outputs, operators)
    found = [reader.link(output, name) for output, name in links.items()]
    found = _sharing_lengths(found, reader.shapes)
    tied = reader.tie(found)
    # The first step of a merged decoder reads no state, so any size will do.
    unsized = 0 if flag else None
    found = [_with_tied(link, tied, reader.shapes, unsized) for link in found]
    # Keys and values must have one size, so either all growing caches have spare room or none has.
    rules = [link.in_place for link in found if link.growing_axis is not None]
    if len({rule and rule.total_from for rule in rules}) > 1:
        found = [replace(link, in_place=None) for link in found]
    found = [replace(link, batch_axis=reader.batch_axis(link)) for link in found]
    found = reader.sharing_batches(found, tied)
    has_encoder = any(link.is_constant for link in found)
    tokens = find_token_inputs(graph, fed, links, reader.new_tokens(found), has_encoder)
    if graph and (mask := tokens.mask) and any(link.token_axis is not None for link in found):
        recurrent = (k.output for k in found if k.token_axis is None and not k.is_constant)
        is_masked = all(tracing.is_made_from(graph, output, mask) for output in recurrent)
        tokens = tokens._replace(recalls_padding=not is_masked)
    rows = (tokens.new[0], 0) if tokens.new and tokens.new[1] else reader.fed_rows(found, tied)
    return StateLayout(tuple(found), flag, reader.dims, tied, tokens, rows)


class _Reader:
    def __init__(
        self,
        graph: Graph | None,
        inputs: _Specs,
        fed: _Specs,
        outputs: _Specs,
        operators: Operators,
    ) -> None:
        self._graph, self._inputs, self._fed, self._outputs = graph, inputs, fed, outputs
        self.shapes = named_shapes(inputs, partial(_label, fed))
        self.dims = {
            dim: (name, axis)
            for name, shape in reversed(self.shapes.items())
            for axis, dim in enumerate(shape)
            if isinstance(dim, str)
        }
        self._of_state = {dim for dim, (name, _) in self.dims.items() if name not in fed}
        self._equal_dims = graph and EqualDims(graph, self.shapes, operators)
        self._added: set[Dim | None] = set()

    def link(self, output: str, name: str) -> Link:
        graph, shape = self._graph, self.shapes.get(name)
        is_constant = graph is not None and branch.is_left_alone(graph, output, name)
        if shape is None:
            return Link(output, name, None, is_constant=is_constant)
        after = self._shape_after(output, len(shape))
        axis, in_place, token_axis, window = None, None, None, None
        is_overwritten = graph is not None and attention.is_scattered_into(graph, output, name)
        origin = graph and attention.attention_behind(graph, output, name)
        if graph and origin and self._equal_dims and len(shape) >= 4:
            after[-4:] = map(self._plain, attention.added_by_a_step(origin, self._equal_dims))
            token_axis, window = len(shape) - 2, attention.window_of(origin)
            self._added.add(after[-2])
            if window is not None:
                after[-2] = window
            elif isinstance(past := shape[-2], str):
                axis, added = len(shape) - 2, after[-2]
                after[axis] = None if added is None else symbol(past) + added
                in_place = attention.in_place(graph, origin, name, self._fed)
            else:
                is_overwritten = attention.may_share_a_buffer(graph, origin, name)
        elif not is_constant:
            token_axis = axis = self._growing_axis(output, name, after)
            if graph and (node := graph.producer(output, "TensorScatter")):
                token_axis = attribute(node, "axis", -2) % len(shape)
        empty = (
            0 if index == axis else self._size(output, name, index, None if is_constant else dim)
            for index, dim in enumerate(after)
        )
        length = None if axis is None else after[axis]
        link = Link(output, name, tuple(empty), axis, length, is_constant, in_place, is_overwritten)
        is_window = window is not None or (isinstance(length, Formula) and bool(_limit(length)))
        return replace(link, token_axis=token_axis, is_window=is_window)

    def batch_axis(self, link: Link) -> int | None:
        """A free axis that is named for the batch, or else an early one that the feeds size."""
        shape = self.shapes.get(link.input, ())
        free = [i for i, dim in enumerate(shape) if isinstance(dim, str) and i != link.token_axis]
        named = [axis for axis in free if mentions(self._dim(link.input, axis), "batch|b|beams?")]
        early = [axis for axis in free if axis < 2 and (axis == 0 or not link.is_constant)]
        dims = link.empty_shape or ()
        sized = [axis for axis in early if isinstance(dims[axis], Formula)]
        return next(iter(named or sized or [axis for axis in early if dims[axis] is None]), None)

    def sharing_batches(self, links: Sequence[Link], tied: Mapping[str, Dim]) -> list[Link]:
        """Give a link with no batch axis the axis that is named or sized as another's batch is."""

        def marks(link: Link, axis: int) -> set[str | Formula]:
            name, size = self._dim(link.input, axis), tied.get(str(self.shapes[link.input][axis]))
            found: set[str | Formula] = {size} if isinstance(size, Formula) else set()
            return found | {name} if without_placeholder(name or None) else found

        known = {m for k in links if k.batch_axis is not None for m in marks(k, k.batch_axis)}

        def with_axis(link: Link) -> Link:
            shape = self.shapes.get(link.input, ())
            free = (i for i, d in enumerate(shape) if isinstance(d, str) and i != link.token_axis)
            return replace(link, batch_axis=next((i for i in free if marks(link, i) & known), None))

        return [with_axis(link) if link.batch_axis is None else link for link in links]

    def fed_rows(self, links: Sequence[Link], tied: Mapping[str, Dim]) -> tuple[str, int] | None:
        """The feed's axis that the graph ties the state's batch to, or that has the same name."""
        for link in links:
            if link.batch_axis is not None and not link.is_constant:
                dim = tied.get(str(self.shapes[link.input][link.batch_axis]))
                labels = dim.names if isinstance(dim, Formula) else ()
                for label in (*labels, self._dim(link.input, link.batch_axis)):
                    if len(labels) < 2 and label in self.dims and label not in self._of_state:
                        return self.dims[label]
        return None

    def new_tokens(self, links: Sequence[Link]) -> tuple[str, int] | None:
        """The input, and its axis, that has an item for each token that a step adds to a cache."""
        no_past = dict.fromkeys(self._of_state, 0)
        for dim in {link.next_length for link in links} | self._added:
            if isinstance(dim, Formula) and len(fed := dim.names - self._of_state) == 1:
                [label] = fed
                with suppress(ShapeError):
                    if [dim.evaluate(no_past | {label: count}) for count in (1, 2)] == [1, 2]:
                        sized = (n for n in self._fed if label in self.shapes.get(n, ()))
                        name = min(sized, key=names.is_annotation)
                        return name, self.shapes[name].index(label)
        return None

    def tie(self, links: Sequence[Link]) -> dict[str, Dim]:
        """The sizes of the state's dims: as some link shows, or as the graph's operators demand."""
        tied: dict[str, Dim] = {}
        for link in links:
            shape = self.shapes.get(link.input, ())
            for label, size in zip(shape, link.empty_shape or (), strict=True):
                if isinstance(label, str) and size is not None:
                    tied.setdefault(label, size)
        while self._equal_dims and (unsized := self._of_state - tied.keys()):
            solutions = (
                (name, solve(equation, name))
                for equation in self._equal_dims.equations
                for name in equation.names & unsized
                if equation.names & unsized == {name} and equation.names <= self.dims.keys()
            )
            found = {name: solution[0] // solution[1] for name, solution in solutions if solution}
            if not found:
                break
            tied |= found
        return tied

    def _shape_after(self, output: str, rank: int) -> list[Dim | None]:
        inferred = self._equal_dims.shape(output) if self._equal_dims else ()
        return list(map(self._plain, inferred)) if len(inferred) == rank else [None] * rank

    def _plain(self, dim: Dim | None) -> Dim | None:
        if not isinstance(dim, Formula):
            return dim
        is_of_inputs = dim.names <= self.dims.keys()
        return for_real_sizes(dim, self._of_state, broadcasts=False) if is_of_inputs else None

    def _growing_axis(self, output: str, name: str, after: Sequence[Dim | None]) -> int | None:
        """The axis along which steps append, if the state may start with nothing along it."""
        shape, axes = self.shapes[name], set()
        for axis, (label, dim) in enumerate(zip(shape, after, strict=True)):
            if isinstance(label, str) and isinstance(dim, Formula) and label in dim.names:
                added = dim - symbol(label)
                is_trimmed = isinstance(added, Formula) and label in added.names
                # A window over keys may start empty. One for a convolution has to start full.
                is_of_keys = names.is_attention_cache(f"{name} {label}")
                if added != 0 and (not is_trimmed or (is_of_keys and not self._is_convolved(name))):
                    axes.add(axis)
            elif isinstance(label, str) and dim is None and mentions(self._dim(name, axis), "past"):
                axes.add(axis)
        for origin in tracing.origins(self._graph, output) if self._graph and not axes else ():
            if origin.node and origin.operator == "Concat" and name in origin.node.input:
                axes.add(attribute(origin.node, "axis", 0) % len(shape))
        return axes.pop() if len(axes) == 1 else None

    def _is_convolved(self, name: str) -> bool:
        return self._graph is not None and tracing.is_convolved(self._graph, name)

    def _size(self, output: str, name: str, axis: int, after: Dim | None) -> Dim | None:
        """The size of an axis that does not grow, from the feeds' dims alone."""
        if isinstance(label := self.shapes[name][axis], int):
            return label
        if after is not None and (isinstance(after, int) or after.names.isdisjoint(self._of_state)):
            return after
        if isinstance(after, Formula) and self._is_convolved(name) and (full := _limit(after)):
            return full
        declared, dims = self._dim(name, axis), self._outputs[output].shape or ()
        # Exporters reuse dim names, but one that an input shares with its output can be trusted.
        keeps_size = after == symbol(label) or (after is None and declared in dims[axis : axis + 1])
        return symbol(declared) if keeps_size and declared in self.dims else None

    def _dim(self, name: str, axis: int) -> str:
        return str((self._inputs[name].shape or ())[axis] or "")


def _limit(dim: Formula) -> int | None:
    """The size at which a window stops growing, if it does."""
    with suppress(ShapeError):
        first, second = (dim.evaluate(dict.fromkeys(dim.names, size)) for size in _LONG)
        return first if first == second else None
    return None


def _label(fed: _Specs, name: str, axis: int, dim: str | None) -> str:
    """The state's dims get other names than the feeds', so that inference shows which grow."""
    if dim is None or without_placeholder(dim) is None:
        return dim_label(name, axis)
    return dim if name in fed else f"{dim} (axis {axis} of the state)"


def _sharing_lengths(links: Sequence[Link], shapes: _Shapes) -> list[Link]:
    """Where inference lost a cache's next length, it is likely that of one with the same dim."""
    growing = {k: shapes[k.input][k.growing_axis] for k in links if k.growing_axis is not None}
    known = {label: k.next_length for k, label in growing.items() if k.next_length is not None}
    # Equal formulas become one object, so that a step can tell cheaply that it has their value.
    formulas = {link.next_length: link.next_length for link in links}
    lengths = {k: formulas[k.next_length or known.get(label)] for k, label in growing.items()}
    return [replace(link, next_length=lengths.get(link)) for link in links]


def _with_tied(link: Link, tied: Mapping[str, Dim], shapes: _Shapes, unsized: int | None) -> Link:
    if link.empty_shape is None:
        return link
    dims = (
        size if size is not None else symbol(str(label)) if label in tied else unsized
        for size, label in zip(link.empty_shape, shapes[link.input], strict=True)
    )
    return replace(link, empty_shape=tuple(dims))
