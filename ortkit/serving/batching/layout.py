"""Where a model's inputs hold their rows and their padded dims."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortkit._util.text import suggest
from ortkit.errors import ModelError, OptionsError
from ortkit.memory.spec import TensorSpec
from ortkit.session.signature import Signature

# Exporters make up a new name for each free dim, which then says no more than none would.
_MADE_UP_NAME = re.compile(r"unk__\d+|.*_dynamic_axes_\d+|.*DynamicDimension\.\d+")
# PyTorch's dynamo may give one dim several such names, but never gives two dims one.
_SYMBOL = re.compile(r"s\d+")


@dataclass(frozen=True)
class Stacked:
    """An input that has the batch dim. Merged requests lie one after another along `axis`."""

    axis: int
    padded: Mapping[int, int]
    """Each axis that may be padded, with the index of its dim in `Layout.dims`."""
    fills: Mapping[int, Any]
    """The value that pads each of those axes."""


@dataclass(frozen=True)
class Layout:
    stacked: Mapping[str, Stacked]
    """The other inputs are shared: requests merge only if they agree on them."""
    dims: tuple[str, ...]
    """The dims that may be padded."""
    rowless: Mapping[str, str]
    """The outputs whose declared type leaves no place for rows, each with why."""
    renamed: Mapping[str, str]
    """The inputs that may have the batch dim under another name, each with that name."""


def find_layout(signature: Signature, pad: Mapping[str, Any]) -> Layout:
    """Raises ModelError if no two requests could ever be merged."""
    for name, spec in signature.inputs.items():
        if spec.kind != "tensor":
            raise _refusal(f"its input {name!r} is a {spec.kind}, and only tensors can be merged")
    _check_names(pad, signature.inputs)
    dims = tuple(pad)
    stacked = {}
    batch = _batch_name(signature, dims)
    for name, axis in _batch_axes(signature, batch, dims).items():
        spec = signature.inputs[name]
        padded = {i: dims.index(dim) for i, dim in enumerate(spec.shape or ()) if dim in dims}
        fills = {i: _fill(name, spec, dims[dim], pad[dims[dim]]) for i, dim in padded.items()}
        stacked[name] = Stacked(axis, padded, fills)
    for index, dim in enumerate(dims):
        if not any(index in each.padded.values() for each in stacked.values()):
            raise OptionsError(f"pad names {dim!r}, which no input with a batch dim has.")
    shared = _shared_dims(signature, stacked)
    reasons = {name: _why_rowless(name, spec, shared) for name, spec in signature.outputs.items()}
    rowless = {name: reason for name, reason in reasons.items() if reason}
    if len(rowless) == len(signature.outputs):
        raise _refusal(next(iter(rowless.values())))
    return Layout(stacked, dims, rowless, _renamed(signature, batch, dims))


def _check_names(pad: Mapping[str, Any], inputs: Mapping[str, TensorSpec]) -> None:
    named = [dim for spec in inputs.values() for dim in spec.shape or () if isinstance(dim, str)]
    for dim in pad:
        if dim not in named:
            raise OptionsError(f"pad names {dim!r}, which is no free dim. {suggest(dim, named)}")
        if _says_batch(dim):
            raise OptionsError(f"pad names {dim!r}, the dim along which requests merge. Remove it.")


def _batch_axes(signature: Signature, batch: str | None, padded: tuple[str, ...]) -> dict[str, int]:
    renamed = _renamed(signature, batch, padded)
    axes = {}
    for name, spec in signature.inputs.items():
        shape = spec.shape or ()
        if batch is not None and shape.count(batch) > 1:
            raise _refusal(f"its input {name!r} has the batch dim {batch!r} twice")
        if batch is not None and batch in shape:
            axes[name] = shape.index(batch)
        elif batch is not None and name in renamed and _are_synonyms(batch, renamed[name]):
            axes[name] = shape.index(renamed[name])
        elif shape and shape[0] not in padded and _is_nameless(shape[0]):
            axes[name] = 0
    if not axes:
        inputs = "; ".join(f"{name!r} is {spec}" for name, spec in signature.inputs.items())
        raise _refusal(f"no input has a free batch dim ({inputs or 'it has no inputs'})")
    return axes if batch else {**_only_free_axes(signature), **axes}


def _renamed(signature: Signature, batch: str | None, padded: tuple[str, ...]) -> dict[str, str]:
    """For inputs without `batch`, a dim that calls itself the batch, or one that only leads."""
    shapes = {name: spec.shape or () for name, spec in signature.inputs.items()}
    taken = {*padded, *(dim for shape in shapes.values() for dim in shape[1:])}
    renamed = {}
    for name, shape in shapes.items():
        for axis, dim in enumerate(() if batch in shape else shape):
            is_named = isinstance(dim, str) and not _is_nameless(dim)
            if is_named and (_says_batch(str(dim)) or (axis == 0 and dim not in taken)):
                renamed[name] = str(dim)
    return renamed


def _are_synonyms(batch: str, dim: str) -> bool:
    return _says_batch(dim) or bool(_SYMBOL.fullmatch(batch) and _SYMBOL.fullmatch(dim))


def _only_free_axes(signature: Signature) -> dict[str, int]:
    """Where no dim is named, a recurrent state's one free axis is its batch, though not first."""
    axes = {}
    for name, spec in signature.inputs.items():
        free = {axis: dim for axis, dim in enumerate(spec.shape or ()) if not isinstance(dim, int)}
        if len(free) == 1 and _is_nameless(*free.values()):
            (axes[name],) = free
    return axes


def _batch_name(signature: Signature, padded: tuple[str, ...]) -> str | None:
    """A dim that calls itself the batch, or else one that leads an input and, best, an output."""
    shapes = [
        [dim for dim in spec.shape or () if dim not in padded] for spec in signature.inputs.values()
    ]
    for dim in (dim for shape in shapes for dim in shape):
        if isinstance(dim, str) and _says_batch(dim):
            return dim
    leading = [dim for shape in shapes for dim in shape[:1] if isinstance(dim, str)]
    leading = [dim for dim in leading if not _is_nameless(dim)]
    of_outputs = {spec.shape[0] for spec in signature.outputs.values() if spec.shape}
    return min(leading, key=lambda dim: dim not in of_outputs, default=None)


def _says_batch(dim: str) -> bool:
    return "batch" in dim.lower()


def _is_nameless(dim: int | str | None) -> bool:
    return dim is None or (isinstance(dim, str) and _MADE_UP_NAME.fullmatch(dim) is not None)


def _fill(name: str, spec: TensorSpec, dim: str, value: Any) -> Any:
    """`value` in the input's dtype. For strings, 0 stands for the empty one."""
    if spec.dtype.kind == "O":
        if isinstance(value, str) or value == 0:
            return value or ""
    elif not isinstance(value, str):
        with np.errstate(all="ignore"):
            cast = np.array(value).astype(spec.dtype)
        if cast.item() == value or (spec.dtype.kind == "f" and np.isfinite(cast)):
            return cast
    raise OptionsError(
        f"pad fills {dim!r} with {value!r}, which input {name!r}, {spec}, cannot hold. Try 0."
    )


def _shared_dims(signature: Signature, stacked: Collection[str]) -> set[object]:
    """The named dims that only inputs without a batch dim have."""
    dims = {name: spec.shape or () for name, spec in signature.inputs.items()}
    named = {dim for shape in dims.values() for dim in shape if not _is_nameless(dim)}
    return {dim for dim in named if not any(dim in dims[name] for name in stacked)}


def _why_rowless(name: str, spec: TensorSpec, shared: Collection[object]) -> str | None:
    if spec.kind == "sequence" and spec.key_dtype is not None:
        return None  # classifiers give a map for each row
    if spec.kind != "tensor":
        return f"its output {name!r} is a {spec.kind}, which cannot be split into rows"
    if spec.shape is not None and all(isinstance(dim, int) or dim in shared for dim in spec.shape):
        return f"its output {name!r} is {spec}, with no batch dim"
    return None


def _refusal(reason: str) -> ModelError:
    return ModelError(
        f"This model cannot be batched: {reason}. Leave batching out, or export the model with "
        "a batch dim on its inputs and outputs."
    )
