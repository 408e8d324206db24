"""Where a model's inputs hold their rows and padded dims, and the sizes to pad them to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortkit._util.text import suggest
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.batch import find_batch_axes
from ortkit.analysis.coupling import Padding
from ortkit.analysis.dims import Basis, Kind
from ortkit.errors import ModelError, OptionsError
from ortkit.memory.spec import TensorSpec
from ortkit.model.names import meaningful_name
from ortkit.options import Batching
from ortkit.serving.batch_key import MergePlan
from ortkit.serving.batching.plans import Plans, find_plans
from ortkit.session.signature import Signature


@dataclass(frozen=True)
class Layout:
    axes: Mapping[str, int]
    """The batch axis of each input that has one. Requests merge only if they agree on the rest."""
    padding: Padding
    """For the same inputs, each axis that may be padded, with its dim and the value to pad with."""
    dims: tuple[str, ...]
    """The dims that may be padded. Every tuple of sizes has this order."""
    renamed: Mapping[str, str]
    """The inputs that may have the batch dim under another name, each with that name."""
    plans: Plans
    row_buckets: Sequence[int]
    size_buckets: Sequence[Sequence[int]]
    most_rows: int
    """How many of its requests' rows a merged run may hold."""

    @property
    def has_buckets(self) -> bool:
        return bool(self.row_buckets) or any(self.size_buckets)

    def resized(self, name: str, shape: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """An input's shape with its padded dims at these sizes."""
        resized = list(shape)
        for axis, (dim, _) in self.padding.get(name, {}).items():
            resized[axis] = sizes[self.dims.index(dim)]
        return resized


def round_up(size: int, buckets: Sequence[int]) -> int:
    """The smallest bucket that holds `size`. A size beyond them all stays as it is."""
    return next((bucket for bucket in buckets if bucket >= size), size)


def find_layout(analysis: ModelAnalysis, signature: Signature, batching: Batching) -> Layout | None:
    """None if the batch is fixed, and `split` may still apply.

    Raises ModelError if no two requests could ever be merged, and OptionsError for a bad dim.
    """
    inputs, pad, dims = signature.inputs, batching.pad, tuple(batching.pad)
    for name, spec in inputs.items():
        if spec.kind != "tensor":
            raise _refusal(f"its input {name!r} is a {spec.kind}, and only tensors can be merged")
    _check_pad(dims, analysis)
    outputs = {n: analysis.corrected_output(n, spec) for n, spec in signature.outputs.items()}
    batch = find_batch_axes(analysis, outputs, dims)
    if not batch.axes:
        if batching.split:
            return None
        listed = "; ".join(f"{name!r} is {spec}" for name, spec in inputs.items())
        raise _refusal(f"no input has a free batch dim ({listed or 'it has no inputs'})")
    padding = {}
    for name in batch.axes:
        spec, shape = inputs[name], inputs[name].shape or ()
        if batch.name and shape.count(batch.name) > 1:
            raise _refusal(f"its input {name!r} has the batch dim {batch.name!r} twice")
        padded = {axis: str(dim) for axis, dim in enumerate(shape) if dim in dims}
        padding[name] = {i: (dim, _fill(name, spec, dim, pad[dim])) for i, dim in padded.items()}
    for dim in dims:
        if not any(dim in (inputs[name].shape or ()) for name in batch.axes):
            raise OptionsError(f"pad names {dim!r}, which no input with a batch dim has.")
    shared = _shared_dims(signature, batch.axes)
    rowless = {n: why for n, spec in outputs.items() if (why := _why_rowless(n, spec, shared))}
    if len(rowless) == len(outputs):
        raise _refusal(next(iter(rowless.values())))
    rows = _row_buckets(analysis, batch.axes, batching)
    sizes = [batching.buckets.get(dim, ()) for dim in dims]
    most_rows = min(batching.max_batch, max(rows, default=batching.max_batch))
    with_rows = [name for name in outputs if name not in rowless]
    plans = _plans(analysis, batch.axes, padding, with_rows, batching)
    plans = replace(plans, obstacles={**plans.obstacles, **rowless})
    return Layout(batch.axes, padding, dims, batch.renamed, plans, rows, sizes, most_rows)


def _check_pad(dims: Collection[str], analysis: ModelAnalysis) -> None:
    named = [d for spec in analysis.specs.values() for d in spec.shape or () if isinstance(d, str)]
    for dim in dims:
        if dim not in named:
            raise OptionsError(f"pad names {dim!r}, which is no free dim. {suggest(dim, named)}")
        if (known := analysis.signature.dims.get(dim)) and known.basis is Basis.STATED:
            raise OptionsError(f"pad names {dim!r}, the dim along which requests merge. Remove it.")


def _row_buckets(analysis: ModelAnalysis, axes: Mapping[str, int], batching: Batching) -> list[int]:
    """Raises OptionsError for buckets of a dim that is not padded, or beyond the model's limit."""
    ports = analysis.ports
    batch_dims = {port.dim_name(axes[port.name]) for port in ports if port.name in axes}
    named = {dim for port in ports for dim in port.shape or () if isinstance(dim, str)} | batch_dims
    # A placeholder such as "dynamic" is no name to the analysis, but it is what the user sees.
    declared = {shape[i] for name, i in axes.items() if (shape := analysis.specs[name].shape)}
    rows: set[int] = set()
    for dim, sizes in batching.buckets.items():
        known = analysis.signature.dims.get(dim)
        most = analysis.max_length if known and known.kind is Kind.TOKENS else None
        if dim in batch_dims or dim in declared:
            rows.update(sizes)
        elif dim not in named:
            advice = suggest(dim, sorted(named))
            raise OptionsError(f"buckets names {dim!r}, which is no free dim. {advice}")
        elif dim not in batching.pad:
            raise OptionsError(
                f"buckets names {dim!r}, so pad must say what fills it. Add pad={{{dim!r}: 0}}."
            )
        elif most and sizes[-1] > most:
            raise OptionsError(
                f"buckets pads {dim!r} to {sizes[-1]}, and the model has positions for {most}. "
                "List no larger size."
            )
    return sorted(rows)


def _plans(
    analysis: ModelAnalysis,
    axes: Mapping[str, int],
    padding: Padding,
    outputs: list[str],
    batching: Batching,
) -> Plans:
    for port in analysis.ports:
        if (axis := axes.get(port.name, -1)) in port.usage.layout.time_axes:
            reason = (
                f"it has no batch dim, as {port.dim_name(axis)!r} of input {port.name!r} is the "
                "time axis of a recurrent layer"
            )
            return Plans([], dict.fromkeys(outputs, reason))
    if not batching.verify:
        return Plans([MergePlan(tuple(batching.pad), outputs)])
    return find_plans(analysis, axes, padding, outputs)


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


def _shared_dims(signature: Signature, stacked: Collection[str]) -> Collection[object]:
    """The named dims that only inputs without a batch dim have."""
    dims = {name: spec.shape or () for name, spec in signature.inputs.items()}
    named = {dim for shape in dims.values() for dim in shape if meaningful_name(dim)}
    return named - {dim for name in stacked for dim in dims[name]}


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
