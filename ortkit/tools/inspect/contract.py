"""The result of an inspection. The fields are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from ortkit.shapes import Stop

Dims: TypeAlias = tuple[int | str | None, ...] | None


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    path: str
    producer: str = ""
    ir_version: int | None = None
    opsets: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Value:
    name: str
    type: str
    """All of the following in words, such as "sequence of float32"."""
    kind: str | None
    dtype: str | None
    shape: Dims


@dataclass(frozen=True, kw_only=True)
class InputFacts(Value):
    range: tuple[int, int] | None = None
    """The least and the greatest value that the graph can take."""
    demand: str | None = None
    """What the graph asks of the values, in words."""


@dataclass(frozen=True, kw_only=True)
class OutputFacts(Value):
    declared_shape: Dims = None
    random: bool = False
    shape_depends_on_values: bool = False


@dataclass(frozen=True, kw_only=True)
class DimFacts:
    name: str
    meaning: str
    size: int | None
    """As given by --dim."""
    max: int | None
    fits: tuple[int, ...]
    """Sizes that fit the weights."""


@dataclass(frozen=True)
class Parameters:
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Contract:
    schema: int = 1
    model: ModelFacts
    inputs: list[InputFacts]
    dims: list[DimFacts]
    outputs: list[OutputFacts]
    parameters: Parameters | None
    operators: dict[str, int]
    stops: list[Stop]
    problems: list[str]
    """Checks that failed: a shape function did, or a --dim does not fit the graph."""
    load_error: str | None
    bench_command: str | None
    """None if it is known that it would not run."""
