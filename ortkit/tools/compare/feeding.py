"""Giving B the inputs that were found for A, though it may declare them differently."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ortkit._util.text import format_names, format_shape
from ortkit.analysis.ports import read_port
from ortkit.bench.target import Feeds
from ortkit.errors import InputError
from ortkit.memory.spec import TensorSpec
from ortkit.samples import InputFlags
from ortkit.samples.convert import convert

Specs: TypeAlias = Mapping[str, TensorSpec]


class Adapter:
    """From A's inputs to B's. Raises InputError if B takes one that A has nothing for."""

    def __init__(self, a: Specs, b: Specs) -> None:
        self._a, self._b = a, b
        self.sources = {name: name for name in b if name in a}
        """For each of B's inputs, the one of A's that it is given."""
        only_a = [name for name in a if name not in b]
        only_b = [name for name in b if name not in a and not b[name].optional]
        # Two renamed inputs could be crossed, and the result would look like a mismatch.
        if len(only_a) == len(only_b) == 1:
            self.sources[only_b[0]] = only_a[0]
        elif only_b:
            fix = "Give them the same names." if only_a else "Swap A and B."
            raise InputError(
                f"Both sides run on A's inputs, and B also needs {format_names(only_b)}. "
                f"A takes {format_names(a) or 'none'}. {fix}"
            )
        for name, source in self.sources.items():
            if a[source].kind != b[name].kind:
                raise InputError(self._misfit(name, "They cannot run on the same inputs."))

    def fitting(self, flags: InputFlags) -> InputFlags:
        """`flags`, with the sizes that B has fixed for dims that A leaves free."""
        if flags.path or flags.shapes or flags.values or not all("=" in dim for dim in flags.dims):
            return flags  # they may have set those dims already
        given = {dim.rpartition("=")[0].strip() for dim in flags.dims}
        fixed = (f"{dim}={size}" for dim, size in dict(self._fixed()).items() if dim not in given)
        return replace(flags, dims=(*flags.dims, *fixed))

    def adapt(self, feeds: Feeds) -> dict[str, Any]:
        # Any other feed replaces a default of A's, and so must replace B's.
        replaced = {name: value for name, value in feeds.items() if name not in self._a}
        return replaced | {name: self._value(name, feeds[a]) for name, a in self.sources.items()}

    def admits(self, values: Feeds) -> bool:
        """Whether B takes the shapes of these values, which may be for only some of A's inputs."""
        arrays = ((name, values.get(source)) for name, source in self.sources.items())
        return all(self._b[n].admits(a.shape) for n, a in arrays if isinstance(a, np.ndarray))

    def remarks(self) -> Iterator[str]:
        for name, source in self.sources.items():
            if name != source:
                yield f"B's input {name!r} was given the values of A's {source!r}."
            if (dtype := self._b[name].dtype) != self._a[source].dtype:
                yield f"Input {name!r} was converted to {dtype} for B, outside the timings."
        if unused := [name for name in self._a if name not in self.sources.values()]:
            yield f"B does not take {format_names(unused)}, which A does."

    def _fixed(self) -> Iterator[tuple[str, int]]:
        for name, source in self.sources.items():
            free, fixed = read_port(source, self._a[source], None).shape, self._b[name].shape
            if free and fixed and len(free) == len(fixed):
                for dim, size in zip(free, fixed, strict=True):
                    if isinstance(dim, str) and isinstance(size, int):
                        yield dim, size

    def _value(self, name: str, value: Any) -> Any:
        spec = self._b[name]
        if isinstance(value, np.ndarray) and not spec.admits(value.shape):
            fix = "Choose a shape that both take, with --dim or --shape."
            raise InputError(self._misfit(name, f"It has {format_shape(value.shape)} here. {fix}"))
        if spec.dtype == self._a[self.sources[name]].dtype:
            return value
        return convert(value, read_port(name, spec, None), f"A's values for B's input {name!r}")

    def _misfit(self, name: str, more: str) -> str:
        a, b = self._a[self.sources[name]], self._b[name]
        return f"Input {name!r} is {a} in A and {b} in B. {more}"
