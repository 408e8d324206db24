"""One node as the built-in rules see it. Asking for what is not known raises UndecidedError."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ortkit.memory.dtypes import Array
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.shapes.algebra import at_most
from ortkit.shapes.formula import Dim, Formula, UndecidedError
from ortkit.shapes.value import Value

Dims: TypeAlias = "Sequence[Dim | None]"
ShapeRule: TypeAlias = Callable[["Call"], Sequence[Dims]]
"""Gives the shapes of a node's first outputs."""


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    output_count: int
    opset: int
    sizes: Mapping[Dim, None]
    """The formulas that some tensor in scope has for a dim."""

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Value:
        if index >= len(self.inputs) or (value := self.inputs[index]) is None:
            raise UndecidedError(f"it lacks input {index}")
        return value

    def shape(self, index: int = 0) -> list[Dim]:
        if (shape := self.input(index).shape) is None:
            raise UndecidedError(f"the rank of input {index} is not known")
        return list(shape)

    def axis(self, default: int, rank: int | None = None) -> int:
        """The attribute `axis`, counted from the front of input 0."""
        return range(len(self.shape()) if rank is None else rank)[int(self.get("axis", default))]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def items(self, index: int) -> Array:
        """The contents of a small input as objects, each None if it is not known."""
        value, shape = self.input(index), self.shape(index)
        if value.contents is not None:
            return value.contents.astype(object)
        sizes = [dim for dim in shape if isinstance(dim, int)]
        if sizes != shape or math.prod(sizes) > MOST_VALUES_KEPT:
            raise UndecidedError(f"the contents of input {index} are not known")
        return np.full(sizes, None)

    def argument(self, index: int, attribute: str = "") -> list[Any] | None:
        """The items of an input, or else of the attribute that older opsets had in its place."""
        if self.has(index):
            return list(self.items(index).flat)
        given = self.get(attribute)
        return given if given is None or isinstance(given, list) else [given]

    def numbers(self, index: int, attribute: str = "") -> list[Any] | None:
        """An argument that is of no use unless all of it is known."""
        items = self.argument(index, attribute)
        if any(item is None or isinstance(item, Formula) for item in items or ()):
            raise UndecidedError(f"the contents of input {index} are not known")
        return items

    def is_size(self, number: Dim) -> bool:
        """Whether `number` is certain not to be negative."""
        return number in self.sizes or at_most(0, number)

    def select(self, *indices: int, **attributes: Any) -> Call:
        """The same call with only these inputs, and with these attributes changed."""
        inputs = [self.inputs[index] if self.has(index) else None for index in indices]
        return replace(self, inputs=inputs, attributes={**self.attributes, **attributes})
