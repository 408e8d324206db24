"""What a model takes and gives, and the errors for calls that do not match."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy import ndarray

from ortkit._util.text import format_names, format_shape, suggest
from ortkit.errors import InputError, ModelError
from ortkit.memory.dtypes import BY_RUNTIME_NAME, element_of
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.model.outline import Outline
from ortkit.runtime import NativeSession


class Signature:
    def __init__(self, native: NativeSession, outline: Outline | None) -> None:
        declared = {**outline.outputs, **outline.inputs} if outline else {}

        def specs(arguments: Iterable[tuple[str, str, list[Any]]]) -> dict[str, TensorSpec]:
            # The runtime reports rank 0 and an unknown rank alike, so ask the file which it is.
            return {
                name: _spec(name, type_name, dims if dims or declared.get(name) == () else None)
                for name, type_name, dims in arguments
            }

        self.inputs = specs(native.inputs)
        self.outputs = specs(native.outputs)
        self.feedable = {**self.inputs, **specs(native.overridable)}
        """The inputs, and the weights that a feed may replace."""
        self.required = {name for name, spec in self.inputs.items() if not spec.optional}
        self.output_names = tuple(self.outputs)
        self.type_names = {name: kind for name, kind, _ in (*native.inputs, *native.overridable)}
        self.passed_through = self.outputs.keys() & self.feedable.keys()
        """Outputs that are also inputs, for which the runtime hands back the feed itself."""
        self._plain_dtypes = {
            name: spec.dtype
            for name, spec in self.inputs.items()
            if is_numeric_tensor(spec) and not is_beyond_numpy(spec)
        }
        self._scalars = [name for name, spec in self.inputs.items() if spec.shape == ()]

    def is_plain(self, feeds: Any) -> bool:
        """Whether the feeds can go to the runtime as they are, as those of most calls can.

        The runtime checks shapes itself, except where a scalar is declared.
        """
        if type(feeds) is not dict or len(feeds) != len(self.inputs):
            return False
        dtypes = self._plain_dtypes
        for name, value in feeds.items():
            if type(value) is not ndarray or value.dtype is not dtypes.get(name):
                return False
            if not value.flags.aligned:
                return False
        for name in self._scalars:  # noqa: SIM110 - a generator would slow every call
            if feeds[name].ndim:
                return False
        return True

    def check_names(
        self, feeds: object, required: Set[str] | None = None, hidden: Collection[str] = ()
    ) -> None:
        """A State fills some inputs itself. It says which are `required`, and which to hide."""
        required = self.required if required is None else required
        offered = (name for name in self.inputs if name not in hidden)
        if not isinstance(feeds, Mapping):
            raise InputError(
                f"Feeds are a dict from input names to values, not {type(feeds).__name__}. "
                f"The inputs are {format_names(offered)}."
            )
        for name in feeds:
            if name not in self.feedable:
                raise InputError(f"The model has no input {name!r}. {suggest(name, [*offered])}")
        if not required <= feeds.keys():
            name = next(name for name in self.inputs if name in required and name not in feeds)
            raise InputError(f"Input {name!r} is missing. It must be {self.inputs[name]}.")

    def select(self, outputs: Iterable[str] | None) -> Sequence[str]:
        """The output names that a caller asked for, each once."""
        if outputs is None:
            return self.output_names
        single = isinstance(outputs, str) or not isinstance(outputs, Iterable)
        names: list[Any] = [outputs] if single else list(outputs)
        for name in names:
            if not isinstance(name, str) or name not in self.outputs:
                raise InputError(f"The model has no output {name!r}. {suggest(name, self.outputs)}")
        if not names:
            raise InputError("outputs is empty. Name at least one, or pass None for all.")
        return tuple(dict.fromkeys(names))

    def check_shared_dims(self, shapes: Mapping[str, Shape]) -> None:
        """Raise if a named dim has two sizes.

        This is for explaining a failed run: exporters often give unrelated dims one name, so a
        disagreement alone is no reason to refuse.
        """
        first: dict[str, tuple[str, int]] = {}
        for name, shape in shapes.items():
            for dim, size in zip(self.feedable[name].shape or (), shape, strict=False):
                if isinstance(dim, str) and first.setdefault(dim, (name, size))[1] != size:
                    other, expected = first[dim]
                    raise InputError(
                        f"Input {name!r} has shape {format_shape(shape)}, so its {dim!r} is "
                        f"{size}, but input {other!r} makes it {expected}. Give it one size."
                    )


def is_numeric_tensor(spec: TensorSpec) -> bool:
    """Whether a value is always one block of memory, which is what IO binding can hold."""
    return spec.kind == "tensor" and not spec.optional and spec.dtype.kind != "O"


def is_beyond_numpy(spec: TensorSpec) -> bool:
    """Whether the runtime fails to convert this dtype from and to an array."""
    return not element_of(spec.dtype).in_numpy


def _spec(name: str, type_name: str, dims: list[int | str | None] | None) -> TensorSpec:
    """From a type such as "optional(seq(map(int64,tensor(float))))"."""
    *wrappers, item = type_name.rstrip(")").replace(",", "(").split("(")
    if item not in BY_RUNTIME_NAME or "sparse_tensor" in wrappers:
        raise ModelError(f"{name!r} has the type {type_name}, which ortkit cannot pass. Cast it.")
    optional = wrappers[0] == "optional"
    outer = wrappers[1 if optional else 0]
    key_dtype = None
    if "map" in wrappers:
        key_dtype = np.dtype(object if "string" in wrappers else np.int64)
    shape = None
    if outer == "tensor" and dims is not None:
        shape = tuple(None if dim in ("", "?") else dim for dim in dims)
    return TensorSpec(
        shape,
        BY_RUNTIME_NAME[item].dtype,
        kind="tensor" if outer == "tensor" else "map" if outer == "map" else "sequence",
        optional=optional,
        key_dtype=key_dtype,
    )
