"""Inputs that a model is known to accept, at any batch size that the benchmark asks for."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit._util.files import write_atomically
from ortkit._util.json_values import plain
from ortkit._util.text import printable
from ortkit.analysis.dims import EXTENTS, Kind
from ortkit.analysis.roles import PAYLOADS, Role
from ortkit.analysis.signature import Input
from ortkit.errors import InputError, OrtkitError
from ortkit.samples.attempts import halved
from ortkit.samples.explain import describe_sizes
from ortkit.samples.padding import Padding, find_padding
from ortkit.samples.plan import Plan
from ortkit.samples.refusals import file_errors
from ortkit.samples.trial import REJECTIONS, checked_feeds, run_seconds
from ortkit.session import Session, analysis_of

# Inputs whose values state the size of another input.
_MEASURES = (Role.LENGTH, Role.LAST_POSITION, Role.PAST_LENGTH, Role.OFFSETS, Role.SHAPE)
_SEED_BITS = 32


@dataclass(frozen=True)
class InputNote:
    """An input that was fed."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    source: str
    """Why it has these values."""
    sha256: str | None = None
    """Of the values, if the user gave them."""


class NotApplicable(OrtkitError):
    """A scenario cannot apply to this model. The message is the reason."""


class Workload:
    """Inputs for a model, at any batch size. Only `feeds()` is known to run."""

    def __init__(
        self, plan: Plan, session: Session, first_run_ms: float, remarks: tuple[str, ...]
    ) -> None:
        inputs = plan.signature.inputs
        self.plan, self._session = plan, session
        self._graph = analysis_of(session).graph  # feeds are still made once the session is closed
        self.first_run_ms = first_run_ms
        """How long the first accepted run took."""
        self.notes = tuple(_note(plan, each) for each in inputs)
        self.batch_axes: Mapping[str, int] = {
            each.name: each.batch_axis for each in inputs if each.batch_axis is not None
        }
        """The batch axis of each input that has one."""
        self.items = _count_items(plan)
        """The batch size of `feeds()`."""
        self.generated = not plan.overrides.from_file
        stored = plan.overrides.from_file & self.batch_axes.keys()
        counts = (plan.overrides.given[name].shape[self.batch_axes[name]] for name in stored)
        self.rows = max(counts, default=self.items)
        """How many rows of --inputs there are to fill a batch with."""
        self.guesses = (*describe_sizes(plan), *remarks)
        if stored:
            self.guesses += (f"batches of more than {self.rows} repeat the rows of --inputs",)

    def of_samples(self, label: str, alike: Sequence[Plan], remarks: Sequence[str]) -> "Workload":
        """The workload of the first of some samples of one shape. The others fill its batches."""
        plan, overrides = alike[0], alike[0].overrides
        seconds = run_seconds(self._session, checked_feeds(plan, self._graph))
        rows = {
            each.name: np.concatenate([other.feed(each) for other in alike], each.batch_axis)
            for each in plan.signature.inputs
            if each.name in overrides.from_file and each.batch_axis is not None
        }
        sources = overrides.sources | dict.fromkeys(overrides.from_file, f"from --inputs, {label}")
        overrides = replace(overrides, given=overrides.given | rows, sources=sources)
        first_run_ms = max(seconds * 1000, self.first_run_ms * (plan.sizes == self.plan.sizes))
        workload = Workload(replace(plan, overrides=overrides), self._session, first_run_ms, ())
        filling = ["batches hold samples of one shape, repeated if there are too few"] * bool(rows)
        workload.guesses = (*remarks, *describe_sizes(plan), *filling)
        return workload

    def feeds(self, items: int | None = None) -> dict[str, Any]:
        """Make seeded feeds, by input name.

        Args:
            items: The batch size. By default, `self.items`.

        Raises:
            NotApplicable: The batch size differs, and the model has no free batch dim.
            InputError: `items` is below 1, or the feeds cannot fit in memory.
        """
        if items is None or items == self.items:
            return self.plan.feeds()
        if items < 1:
            raise InputError(f"A batch holds 1 item or more, not {items}.")
        if not self.batch_axes:
            raise NotApplicable("the model has no free batch dim")
        return checked_feeds(_with_items(self.plan, items), self._graph)

    def request(self, number: int) -> dict[str, Any]:
        """Make the feeds of request `number`: values of its own, or one row of --inputs."""
        overrides = self.plan.overrides
        seed = overrides.seed + (number << _SEED_BITS)
        rows = {
            name: np.take(value, [number % value.shape[axis]], axis)
            for name, value in overrides.given.items()
            if (axis := self.batch_axes.get(name)) is not None
        }
        if not overrides.from_file & rows.keys():
            return replace(self.plan, overrides=replace(overrides, seed=seed)).feeds()
        overrides = replace(overrides, seed=seed, given=overrides.given | rows)
        return _with_items(replace(self.plan, overrides=overrides), 1).feeds()

    def shorten(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Cut `feeds` along a free dim other than the batch.

        Returns:
            The shorter feeds, and a description such as "length 64 -> 16".

        Raises:
            NotApplicable: There is no such dim, or the model rejects shorter inputs.
        """
        if self._shorter is None:
            lengths = {dim.name for dim in self.plan.signature.of_kind(*EXTENTS)}
            if next(_shorter_sizes(self.plan), None) or lengths & self.plan.derived.keys():
                raise NotApplicable("the model rejects shortened inputs")
            raise NotApplicable("the model has no free dim, besides the batch, to shorten")
        cuts = (
            f"{printable(name)} {self.plan.sizes[name]} -> {size}"
            for name, size in list(self._shorter.items())[:2]
        )
        return _cut(self.plan, feeds, self._shorter), ", ".join(cuts)

    def variations(self) -> Iterator[dict[str, Any]]:
        """Feeds unlike `feeds()`, which the model may refuse: masked, shorter, in a batch."""
        feeds = self.feeds()
        masks = [each for each in self.plan.signature.inputs if each.role is Role.MASK]
        if names := [each.name for each in masks if each.port.kind == "tensor" and each.axes]:
            for at_start in (False, True):
                yield feeds | {name: _padded(feeds[name], at_start) for name in names}
        with suppress(NotApplicable):
            yield self.shorten(feeds)[0]
        with suppress(NotApplicable, InputError):
            yield self.feeds(self.items + 2)

    def padding(self) -> list[Padding]:
        """What the masks and lengths in `feeds()` mark as padded."""
        return list(find_padding(self.plan))

    def save(self, path: Path) -> None:
        """Write `feeds()` as an .npz. Sequences and maps are not saved."""
        feeds = self.feeds().items()
        arrays = {name: value for name, value in feeds if isinstance(value, np.ndarray)}
        if not arrays:
            raise InputError("--save-inputs: the model has no tensor inputs to save.")
        # Not np.savez, whose own argument names would clash with an input called "file".
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)
        with file_errors(f"--save-inputs: cannot write {printable(str(path))}"):
            write_atomically(path, buffer.getvalue())

    @cached_property
    def _shorter(self) -> dict[str, int] | None:
        for sizes in _shorter_sizes(self.plan):
            try:
                run_seconds(self._session, _cut(self.plan, self.feeds(), sizes))
            except REJECTIONS:
                continue
            return sizes
        return None


def _note(plan: Plan, each: Input) -> InputNote:
    dtype = each.port.dtype_name
    given = plan.overrides.given.get(each.name, plan.overrides.fills.get(each.name))
    origin = plan.source(each), None if given is None else _digest(given)
    if each.port.kind == "tensor":
        return InputNote(each.name, plan.shape(each), dtype, *origin)
    values = plan.feed(each)
    shape = (len(values), *(values[0].shape if values and each.port.kind == "sequence" else ()))
    return InputNote(each.name, shape, f"{each.port.kind} of {dtype}", *origin)


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "O":
        return array.astype(str)
    # .npy has no name for bfloat16 and the like, but float32 holds them all exactly.
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _digest(values: Any) -> str:
    is_numbers = isinstance(values, np.ndarray) and values.dtype.kind not in "OUT"
    data = values.tobytes() if is_numbers else json.dumps(plain(values)).encode()
    return hashlib.sha256(data).hexdigest()


def _count_items(plan: Plan) -> int:
    inputs = sorted(plan.signature.inputs, key=lambda each: each.role not in PAYLOADS)
    for each in inputs:
        if each.batch_axis is not None:
            return plan.shape(each)[each.batch_axis]
    leading = {each.fixed_batch for each in inputs if each.role in PAYLOADS and len(each.axes) > 1}
    return max(1, leading.pop()) if len(leading) == 1 else 1


def _padded(mask: NDArray[Any], at_start: bool) -> NDArray[Any]:
    """The mask with a third of its positions hidden."""
    padded = mask.copy()
    (padded if at_start else padded[..., ::-1])[..., : mask.shape[-1] // 3] = 0
    return padded


def _with_items(plan: Plan, items: int) -> Plan:
    return plan.resized({dim.name: items for dim in plan.signature.of_kind(Kind.BATCH)})


def _shorter_sizes(plan: Plan) -> Iterator[dict[str, int]]:
    """Ways to cut about three quarters of the work, or failing that, half."""
    for kind in EXTENTS:
        names = [dim.name for dim in plan.signature.of_kind(kind) if dim.name in plan.sizes]
        sizes = {name: plan.sizes[name] for name in names if plan.sizes[name] >= 4}
        sizes = {name: size for name, size in sizes.items() if name not in plan.derived}
        half = {name: halved(size) for name, size in sizes.items()}
        quarter = {name: max(2, size // 4) for name, size in sizes.items()}
        if sizes:
            yield from (half, quarter) if kind in (Kind.SIDE, Kind.GRID) else (quarter, half)


def _cut(plan: Plan, feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    totals = {dim.name for dim in plan.signature.of_kind(Kind.TOTAL)}
    kept = {name: size for name, size in plan.sizes.items() if name not in totals}
    short = replace(plan, sizes={**kept, **sizes})
    cut = dict(feeds)
    for each in plan.signature.inputs:
        if each.port.kind == "tensor":
            window = [slice(size) for size in short.shape(each)]
            if each.batch_axis is not None:
                window[each.batch_axis] = slice(None)
            cut[each.name] = array = np.array(feeds[each.name][(*window, ...)])
            if each.role in _MEASURES:
                np.minimum(array, short.generated(each, array.shape), out=array)
    return cut
