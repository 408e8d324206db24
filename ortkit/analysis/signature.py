"""A model's inputs taken together: which free dims they share, and which input describes which."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ortkit.analysis.dims import EXTENTS, Basis, Dim, Kind, describe_axes
from ortkit.analysis.equal_dims import EqualDims, solve
from ortkit.analysis.limits import length_limits
from ortkit.analysis.ports import Port, mentions, words
from ortkit.analysis.roles import COMPANIONS, PAYLOADS, Role, find_role
from ortkit.analysis.usage import AxisUse
from ortkit.model.graph import Graph
from ortkit.shapes import Operators
from ortkit.shapes.formula import Formula, symbol

_CROSS_ATTENTION = "encoder|cross|memory|pixel|image"


@dataclass(frozen=True)
class Input:
    port: Port
    role: Role
    axes: tuple[int | Dim, ...]

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def dims(self) -> list[Dim]:
        return [axis for axis in self.axes if isinstance(axis, Dim)]

    @property
    def batch_axis(self) -> int | None:
        if self.port.kind != "tensor":
            return None
        batches = [dim for dim in self.dims if dim.kind is Kind.BATCH]
        return self.axes.index(max(batches, key=lambda dim: dim.basis)) if batches else None

    @property
    def fixed_batch(self) -> int:
        """How many items the input holds, if its batch dim is not free."""
        uses = self.port.usage.layout.uses
        batches = [axis for axis, use in uses.items() if use is AxisUse.BATCH]
        has_none = 0 in uses or (self.role is Role.PIXELS and len(self.axes) == 3)
        size = self.axes[batches[0]] if batches else 1 if has_none else self.axes[0]
        return size if isinstance(size, int) else 1

    @property
    def extents(self) -> list[int | Dim]:
        """The axes along which the content runs: its length, or its height and width."""
        free: list[int | Dim] = [dim for dim in self.dims if dim.kind in EXTENTS]
        fixed = [axis for axis in self.axes[-3:] if isinstance(axis, int)]
        if self.role is Role.PIXELS and len(free) < 2 and len(self.axes) > 2:
            return list(self.axes[-3:-1] if self.axes[-1] in (1, 3, 4) else self.axes[-2:])
        return free or ([max(fixed)] if fixed else [])


class InputSignature:
    """Inputs of known rank, in the model's order. With `graph`, also how it ties their dims."""

    def __init__(
        self,
        ports: Sequence[Port],
        max_length: int | None = None,
        graph: Graph | None = None,
        operators: Operators | None = None,
    ) -> None:
        self.max_length = max_length
        self.inputs = _share_dims([_describe(port) for port in ports])
        if any(each.batch_axis is not None for each in self.inputs):
            of_weights = {dim.name for dim in _dims_of(self.inputs, Role.WEIGHTS)}
            self.inputs = [_as_column(each, of_weights) for each in self.inputs]
        self._annotated: dict[str, str] = {}  # from a dim of a mask to the dim that it covers
        self._own_dims = {d for i in self.inputs if i.role not in COMPANIONS for d in i.dims}
        self._has_past = any(dim.kind is Kind.PAST for dim in _dims_of(self.inputs, Role.CACHE))
        self._subjects: dict[object, Input | None] = {}
        self.inputs = _share_dims([self._follow_subject(each) for each in self.inputs])
        self._subjects.clear()
        self.dims = {dim.name: dim for each in self.inputs for dim in each.dims}
        self.equations: list[Formula] = []
        """Formulas of the dims that come to 0 where the sizes fit each other."""
        self.limits: dict[str, int] = {}
        """The most that each length can be, with any past, if a table of positions bounds it."""
        lengths = [dim.name for dim in self.of_kind(Kind.TOKENS, Kind.FRAMES)]
        if graph:
            equal_dims = EqualDims(graph, self.shapes(), operators or Operators())
            self.equations = equal_dims.equations
            pasts = {dim.name for dim in self.of_kind(Kind.PAST)}
            self.limits = length_limits(graph, equal_dims, set(lengths), pasts)
            self._correct_batch_guesses(equal_dims.summed())
        if max_length and not self.limits:
            self.limits = dict.fromkeys(self._likeliest_positioned(lengths), max_length)
        tied = {name for equation in self.equations for name in equation.names}
        gaps = (symbol(a) - symbol(b) for a, b in self._annotated.items() if a not in tied)
        self.equations += [gap for gap in gaps if isinstance(gap, Formula)]

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Those of the tensors, with a name for each free dim."""
        return {
            each.name: tuple(axis if isinstance(axis, int) else axis.name for axis in each.axes)
            for each in self.inputs
            if each.port.kind == "tensor"
        }

    def of_kind(self, *kinds: Kind) -> list[Dim]:
        return [dim for dim in self.dims.values() if dim.kind in kinds]

    def has(self, role: Role) -> bool:
        return any(each.role is role for each in self.inputs)

    def subject(self, of: Input) -> Input | None:
        """The input that a mask, a length or the like describes: the one named most like it."""
        own = set(words(of.name))

        def likeness(other: Input) -> tuple[bool, int, bool, bool]:
            return (
                (other.role is Role.PIXELS) >= (of.role is Role.IMAGE_SIZE),
                len(own.intersection(words(other.name))),
                (other.role is Role.PIXELS) == (len(of.axes) > 2),
                len(other.axes) > 1,
            )

        key = frozenset(own), of.role, len(of.axes)  # numbered inputs all have the same words
        if key not in self._subjects:
            payloads = (each for each in self.inputs if each.role in PAYLOADS and each.extents)
            self._subjects[key] = max(payloads, key=likeness, default=None)
        return self._subjects[key]

    def _likeliest_positioned(self, lengths: list[str]) -> list[str]:
        """The length that a table of positions bounds, unless that could be one of several."""
        if len(lengths) > 1:
            lengths = list({dim.name for dim in _dims_of(self.inputs, Role.IDS)} & {*lengths})
        return lengths if len(lengths) == 1 else []

    def _correct_batch_guesses(self, summed: set[str]) -> None:
        """A leading dim is not the batch if the graph ties it to features, as it does a bias."""
        vectors = {dim.name for each in self.inputs if len(each.axes) == 1 for dim in each.dims}
        features = {dim.name for dim in self.of_kind(Kind.FEATURES, Kind.CHANNELS)}
        for equation in self.equations:
            for name in equation.names & self.dims.keys():
                dim, others = self.dims[name], equation.names - {name}
                is_guess = dim.kind is Kind.BATCH and dim.basis is Basis.POSITION
                if is_guess and (solution := solve(equation, name)):
                    is_fixed = (name in vectors or name in summed) and solution != (1, 1)
                    if others <= features if others else is_fixed:
                        self.dims[name] = replace(dim, kind=Kind.FEATURES, basis=Basis.GRAPH)
        self.inputs = _with_dims(self.inputs, self.dims)

    def _follow_subject(self, each: Input) -> Input:
        """Give a mask, or positions or segments, the lengths of the input that they describe."""
        if each.role not in COMPANIONS or (subject := self.subject(each)) is None:
            return each
        axes = list(each.axes)
        for index, extent in zip(range(len(axes))[::-1], subject.extents[::-1], strict=False):
            if isinstance(own := axes[index], Dim) and own.kind is not Kind.BATCH:
                axes[index] = self._follow(each, own, extent)
        if self._spans_past(each) and isinstance(last := each.axes[-1], Dim):
            # Some exports reuse the name of the new tokens' dim for this longer one.
            name = f"{each.name}[{len(axes) - 1}]" if self._is_shared(last) else last.name
            axes[-1] = Dim(name, Kind.TOTAL, Basis.NAME)
        return replace(each, axes=tuple(axes))

    def _follow(self, each: Input, own: Dim, extent: int | Dim) -> Dim:
        if self._is_shared(own):
            return own
        if isinstance(extent, int):
            is_vague = own.basis is Basis.POSITION
            return replace(own, demanded=(extent,)) if is_vague and extent > 1 else own
        if own.name.startswith(f"{each.name}["):
            return extent
        self._annotated[own.name] = extent.name
        return replace(extent, name=own.name)

    def _is_shared(self, dim: Dim) -> bool:
        return dim in self._own_dims

    def _spans_past(self, each: Input) -> bool:
        names = [each.name, *(dim.name for dim in each.dims[-1:])]
        return (
            each.role in (Role.MASK, Role.PADDING)
            and len(each.axes) > 1
            and not any(mentions(name, _CROSS_ATTENTION) for name in names)
            and self._has_past
        )


def _describe(port: Port) -> Input:
    role = find_role(port)
    return Input(port, role, describe_axes(port, role))


def _as_column(each: Input, of_weights: Collection[str]) -> Input:
    """Beside batched inputs, a vector of unknown meaning has one number for each row."""
    match each.role, each.axes:
        case Role.NUMBERS, (Dim(kind=Kind.COUNT, basis=Basis.POSITION) as dim,):
            if dim.name not in of_weights:
                return replace(each, axes=(replace(dim, kind=Kind.BATCH),))
    return each


def _dims_of(inputs: Sequence[Input], role: Role) -> Iterator[Dim]:
    return (dim for each in inputs if each.role is role for dim in each.dims)


def _share_dims(inputs: list[Input]) -> list[Input]:
    """Make dims of one name the same Dim: the one with the strongest basis."""
    secondary = {*COMPANIONS, Role.WEIGHTS}
    views = [(dim, each.role not in secondary) for each in inputs for dim in each.dims]
    views.sort(key=lambda view: (view[1], bool(view[0].demanded), view[0].basis), reverse=True)
    best: dict[str, Dim] = {}
    for dim, _ in views:
        best.setdefault(dim.name, dim)
    return _with_dims(inputs, best)


def _with_dims(inputs: list[Input], dims: Mapping[str, Dim]) -> list[Input]:
    return [
        replace(each, axes=tuple(dims[a.name] if isinstance(a, Dim) else a for a in each.axes))
        for each in inputs
    ]
