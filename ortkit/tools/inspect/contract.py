"""The result of an inspection. The fields are the keys of its JSON."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ortkit.shapes import Stop

DeclaredDims: TypeAlias = tuple[int | str | None, ...] | None


def plain_dims(dims: Iterable[object] | None) -> DeclaredDims:
    """With each formula as text."""
    if dims is None:
        return None
    return tuple(dim if dim is None or isinstance(dim, int) else str(dim) for dim in dims)


@dataclass(frozen=True, kw_only=True)
class ModelHeader:
    path: str
    producer: str = ""
    ir_version: int | None = None
    opsets: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ValueFacts:
    name: str
    type: str
    """The kind, dtype and shape in words, such as "sequence of float32"."""
    kind: str | None
    dtype: str | None
    shape: DeclaredDims


@dataclass(frozen=True, kw_only=True)
class InputFacts(ValueFacts):
    range: tuple[int, int] | None = None
    """The least and the greatest value that the graph can take."""
    demand: str | None = None
    """What the graph asks of the values, in words."""
    optional: bool = False
    """Whether a run may leave it out."""
    has_default: bool = False
    """Whether the model holds values for it, which a feed replaces."""


@dataclass(frozen=True, kw_only=True)
class OutputFacts(ValueFacts):
    declared_shape: DeclaredDims = None
    random: bool = False
    shape_depends_on_values: bool = False


@dataclass(frozen=True, kw_only=True)
class DimFacts:
    name: str
    meaning: str
    size: int | None
    """As given by --dim."""
    max: int | None
    max_includes: tuple[str, ...]
    """Other dims, the largest of which counts towards `max`."""
    fits: tuple[int, ...]
    """Sizes that fit the weights."""


@dataclass(frozen=True, kw_only=True)
class LinkFacts:
    output: str
    input: str
    evidence: str
    """What the link was found from: "graph", "names" or "shapes"."""
    empty_shape: DeclaredDims
    """Before the first step. None stands for what `State.reset` must be given."""
    growing_axis: int | None
    constant: bool
    in_place: bool


@dataclass(frozen=True, kw_only=True)
class StateFacts:
    links: list[LinkFacts]
    branch_flag: str | None
    """The input that tells a merged decoder whether to read its caches."""
    doubts: list[str]
    """If there are any, `Session.stateful` has to be given the links."""


@dataclass(frozen=True)
class Parameters:
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Contract:
    schema: int = 1
    model: ModelHeader
    inputs: list[InputFacts]
    dims: list[DimFacts]
    outputs: list[OutputFacts]
    state: StateFacts | None = None
    """None if no output seems to be fed back."""
    metadata: dict[str, str] = field(default_factory=dict)
    parameters: Parameters | None = None
    operators: dict[str, int] = field(default_factory=dict)
    stops: list[Stop] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Checks that failed: a shape function did, or a --dim does not fit the graph."""
    load_error: str | None = None
    bench_command: str | None
    """None if the model is known not to run."""


@dataclass(frozen=True, kw_only=True)
class FolderContract:
    """The result for a folder of several models."""

    schema: int = 1
    folder: str
    models: list[Contract]
    unreadable: dict[str, str]
    """Why, by path."""
