"""The sizes that runs are padded up to, so that a pool runs few distinct shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ortkit._util.text import suggest
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.dims import Kind
from ortkit.errors import OptionsError
from ortkit.options import Batching


@dataclass(frozen=True)
class Buckets:
    rows: Sequence[int]
    """Those of the batch dim, in ascending order."""
    sizes: Sequence[Sequence[int]]
    """The same for each dim in `Batching.pad`."""
    most_rows: int
    """How many of its requests' rows a merged run may hold."""

    def __bool__(self) -> bool:
        return bool(self.rows) or any(self.sizes)


def round_up(size: int, buckets: Sequence[int]) -> int:
    """The smallest bucket that holds `size`. A size beyond them all stays as it is."""
    return next((bucket for bucket in buckets if bucket >= size), size)


def find_buckets(
    analysis: ModelAnalysis, batch_axes: Mapping[str, int], batching: Batching
) -> Buckets:
    """Raises OptionsError for a dim that cannot be padded, or a size that the model cannot take."""
    ports = analysis.ports
    batch_dims = {port.dim_name(batch_axes[port.name]) for port in ports if port.name in batch_axes}
    named = {dim for port in ports for dim in port.shape or () if isinstance(dim, str)}
    # A placeholder such as "dynamic" is no name to the analysis, but it is what the user sees.
    declared = {shape[i] for name, i in batch_axes.items() if (shape := analysis.specs[name].shape)}
    rows: set[int] = set()
    for dim, sizes in batching.buckets.items():
        if dim in batch_dims or dim in declared:
            rows.update(sizes)
        elif dim not in named:
            known = sorted(named | batch_dims)
            raise OptionsError(
                f"buckets names {dim!r}, which is no free dim. {suggest(dim, known)}"
            )
        elif dim not in batching.pad:
            raise OptionsError(
                f"buckets names {dim!r}, so pad must say what fills it. Add pad={{{dim!r}: 0}}."
            )
        elif sizes[-1] > (most := _longest(analysis, dim) or sizes[-1]):
            raise OptionsError(
                f"buckets pads {dim!r} to {sizes[-1]}, and the model has positions for {most}. "
                "List no larger size."
            )
    padded = [batching.buckets.get(dim, ()) for dim in batching.pad]
    return Buckets(sorted(rows), padded, min(batching.max_batch, max(rows or [batching.max_batch])))


def _longest(analysis: ModelAnalysis, dim: str) -> int | None:
    known = analysis.signature.dims.get(dim)
    return analysis.max_length if known and known.kind is Kind.TOKENS else None
