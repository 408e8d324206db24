"""What the original's answers show of one output: its kind, its spread and its commonest class."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortkit.accuracy import metrics
from ortkit.measure import classes, ctc, ties
from ortkit.measure.classes import Origin, Scores
from ortkit.measure.spread import Spread
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.samples.padding import Padding, real_values

_MOST_LABELS_COUNTED = 100_000
_ONLY_CLASSES_FROM = 1000  # channels
_BACKGROUND_SHARE = 0.8
_LINES = {"logit": 0, "prob": 0.5, "sigmoid": 0.5}
_CONFIDENT = 10  # times as likely as the class that took its place
_HIGHEST_FILLER = -9999
_STEPS = re.compile(r"seq|time|frame|token|step|len|^[tl]$", re.IGNORECASE)


class Decisions(NamedTuple):
    """The classes that two versions pick in one sample, with one item for each position."""

    old: Array
    new: Array
    old_probability: Array
    """What the original gave to its own pick."""
    new_probability: Array
    """What the original gave to the new pick."""
    expected_probability: Array
    """The same, on average over errors of that size. See `ties`."""


class Output:
    """One output of the original. It learns from each answer that it studies."""

    def __init__(
        self, name: str, spec: TensorSpec, origin: Origin, inputs: Collection[TensorSpec]
    ) -> None:
        self.name, self.spec, self._origin, self._inputs = name, spec, origin, inputs
        self._free_dims = {d for each in inputs for d in each.shape or () if isinstance(d, str)}
        self.is_labels = False
        self.scores: Scores | None = None
        self.spread: Spread | None = None
        self.is_one_number = False
        """Whether each row of a batch has a single number."""
        self.rows = self.positions = 0
        """How many rows of batches were studied, and how many tokens, pixels or rows in all."""
        self._picks, self._changes = Counter[Any](), 0
        self._filler: tuple[float, float] | None = None

    @property
    def axis(self) -> int | None:
        """That of its channels, if it has more than one."""
        spread = self.spread
        if spread and self.scores and self.scores.axis in spread.axes:
            return self.scores.axis
        return classes.channel_axis(self._origin, spread.shape, spread.axes) if spread else None

    @property
    def channels(self) -> int:
        return self.spread.shape[self.axis] if self.spread and self.axis is not None else 1

    @property
    def has_classes(self) -> bool:
        return self.is_labels or self.scores is not None

    @property
    def may_have_classes(self) -> bool:
        """Whether a top class can be read from it at all."""
        return bool(self._picks)

    @property
    def acts_as_classes(self) -> bool:
        """Whether it is surely scores whose top class changes. Only those get wider limits.

        Numbers with offsets have one winner. A guess is enough only for very many channels.
        """
        if self.scores is None or (self.scores.is_a_guess and self.channels < _ONLY_CLASSES_FROM):
            return False
        return len(self._picks) > 1

    @property
    def blank(self) -> int | None:
        """That of CTC scores, which are batch by frames by symbols, or by symbols by frames."""
        if not (self.acts_as_classes and self.spread and len(self.spread.shape) == 3):
            return None
        # A tagger's tokens and a detector's fixed list of boxes are each an answer of their own.
        takes_signal = all(each.dtype.kind == "f" for each in list(self._inputs)[:1])
        has_frames = self.axis in (1, 2) and self.spread.axes == [self.axis]
        is_fit = takes_signal and has_frames and self.positions > self.rows
        return ctc.find_blank(self._picks, self._changes, self.channels) if is_fit else None

    @property
    def _commonest(self) -> tuple[Any, int]:
        """The class that was picked most often, and how often."""
        return (self._picks.most_common(1) or [(None, 0)])[0]

    def unstudied(self) -> Output:
        return Output(self.name, self.spec, self._origin, self._inputs)

    def classify(self, answers: Sequence[Any]) -> None:
        """Decides what kind of output it is, from the first few answers that have values."""
        if self.spread or self.is_labels:
            return
        if not (arrays := [each for each in map(self.as_array, answers) if each.size]):
            return
        first = arrays[0]
        self.is_labels = classes.are_labels(arrays, self._origin)
        if not self.is_labels:
            pooled = self._free_axes(first.ndim)
            self.spread, self._filler = Spread(first, pooled), _find_filler(arrays)
            self.is_one_number = all(e.size == (len(e) if 0 in pooled else 1) for e in arrays)
            alike = [each for each in arrays if each.ndim == first.ndim]
            self.scores = classes.find_scores(self.name, alike, self._origin, self.axis)

    def study(self, value: Any, padding: Sequence[Padding]) -> None:
        array = self.as_array(value)
        if not array.size:
            return
        real = self.real(array, padding)
        if self.spread:
            self.spread.add(self.without_filler(array), counted(array, real))
        self.rows += self._count_rows(array)
        self.positions += (array.size if real is None else int(real.sum())) // self._width(array)
        picks = self._pick(array, real)
        if picks is not None and len(self._picks) < _MOST_LABELS_COUNTED:
            self._changes += int((picks[1:] != picks[:-1]).sum())
            found, counts = np.unique(picks, return_counts=True)
            self._picks.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))

    def as_array(self, value: Any) -> Array:
        """One of its values, with floats in place of integers that are not labels."""
        array = _as_numbers_or_labels(value)
        return array.astype(np.float64) if self.spread and array.dtype.kind in "iub" else array

    def without_filler(self, array: Array) -> Array:
        """With a usual value where a mask left one like -1e9, which would dwarf any error."""
        if self._filler is None:
            return array
        filler, usual = self._filler
        return np.where(array == filler, usual, array)

    def real(self, value: Any, padding: Sequence[Padding]) -> Array | None:
        """True where the output is not padding, or None if none of it is."""
        return real_values(value, value, self.spec, padding) if padding else None

    def decisions(self, a: Array, b: Array, real: Array | None) -> Decisions | None:
        """None if the output cannot be read as classes."""
        old, new = self._pick(a, real), self._pick(b, real)
        if old is None or new is None:
            return None
        if not self.scores or self._class_axis(a) is None:
            same = np.asarray(old == new, np.float64)
            return Decisions(old, new, np.ones(old.shape), same, same)
        if (blank := self.blank) is not None:
            new = ctc.retimed(old, new, blank)
        first = self._probabilities(rows := self._rows(a, real))
        whole, part = (first[np.arange(len(first)), picks] for picks in (old, new))
        if blank is not None:  # a frame that tips over may only move a letter, which loses nothing
            return Decisions(old, new, whole, part, part)
        are_logits, commonest = not self.scores.are_probabilities, self._commonest[0]
        loss = ties.expected_loss(
            first, rows, self._rows(b, real), commonest, are_logits=are_logits
        )
        # A confident change is no matter of luck, and counts in full.
        return Decisions(
            old, new, whole, part, np.where(part * _CONFIDENT < whole, part, whole - loss)
        )

    def away(self, decisions: Decisions) -> tuple[Array, Array]:
        """Which decisions are not the commonest class, and which are false alarms on it.

        Only a background has false alarms, and there one counts as much as a miss.
        """
        commonest, count = self._commonest
        is_background = count >= _BACKGROUND_SHARE * self._picks.total()
        is_other = np.asarray(decisions.old != commonest)
        return is_other, is_background & ~is_other & (decisions.new != commonest)

    def _pick(self, array: Array, real: Array | None) -> Array | None:
        if self._class_axis(array) is not None:
            return np.asarray(self._rows(array, real).argmax(1))
        values = array.ravel() if real is None else array[real]
        if self.is_labels:
            return values
        # One score decides between two classes, and only its name tells where the line is.
        line = next((line for word, line in _LINES.items() if word in self.name.lower()), None)
        return None if line is None or metrics.is_text(array) else values > line

    def _probabilities(self, rows: Array) -> Array:
        if not (self.scores and self.scores.are_probabilities):
            with np.errstate(invalid="ignore"):
                rows = np.exp(rows - rows.max(1, keepdims=True))
                rows /= rows.sum(1, keepdims=True)
        return np.asarray(np.fmax(rows, 0))  # which also drops a NaN

    def _class_axis(self, array: Array) -> int | None:
        axis = self.scores.axis if self.scores else self.axis
        return axis if axis is not None and axis < array.ndim else None

    def _width(self, array: Array) -> int:
        axis = self._class_axis(array)
        return 1 if axis is None else int(array.shape[axis])

    def _rows(self, array: Array, real: Array | None) -> Array:
        """The scores of each position that is not padding."""

        def as_rows(each: Array) -> Array:
            return np.moveaxis(each, self._class_axis(array) or 0, -1).reshape(
                -1, self._width(array)
            )

        if real is None:
            return as_rows(array)
        return np.where(as_rows(real), as_rows(array), -np.inf)[as_rows(real).any(1)]

    def _free_axes(self, rank: int) -> set[int]:
        """The axes that hold the rows of a batch, or the positions of an input."""
        declared = self._declared(rank)
        free = {axis for axis, dim in enumerate(declared) if dim in self._free_dims}
        has_rows = rank > 0 and (not isinstance(declared[0], int) or self._is_fixed_batch(declared))
        return free | {0} if has_rows else free

    def _is_fixed_batch(self, declared: Sequence[object]) -> bool:
        """Whether it has one number for each row of the inputs, which fix how many there are."""
        shapes = [each.shape for each in self._inputs if each.shape and len(each.shape) > 1]
        is_column = all(dim == 1 for dim in declared[1:])
        return is_column and {shape[0] for shape in shapes} == {declared[0]}

    def _count_rows(self, array: Array) -> int:
        """The steps of one sequence are one row, even where they come first."""
        names = [dim if isinstance(dim, str) else "" for dim in self._declared(array.ndim)]
        for axis, name in enumerate(names):
            if "batch" in name.lower():
                return int(array.shape[axis])
        is_batch = 0 in self._free_axes(array.ndim) and not _STEPS.search(names[0])
        return len(array) if is_batch else 1

    def _declared(self, rank: int) -> Sequence[object]:
        shape = self.spec.shape or ()
        return shape if len(shape) == rank else [None] * rank


def _find_filler(arrays: Sequence[Array]) -> tuple[float, float] | None:
    """A very low value that comes up again and again, and the median of the others."""
    lowest = min(float(each.min(where=np.isfinite(each), initial=0)) for each in arrays)
    if lowest > _HIGHEST_FILLER or sum(int((each == lowest).sum()) for each in arrays) < 2:
        return None
    others = np.concatenate([each[np.isfinite(each) & (each > lowest)] for each in arrays])
    return lowest, float(np.median(others)) if others.size else 0


def _as_numbers_or_labels(value: Any) -> Array:
    """Any output as one array. Numbers become floats that numpy computes quickly with."""
    array = classes.as_array(value)
    array = metrics.flatten_pair(value, value)[0] if array is None else array
    is_ready = classes.is_labels(array) or array.dtype in (np.float32, np.float64)
    return array if is_ready else array.astype(np.float32)


def counted(values: Array, real: Array | None) -> Array | None:
    """Where the values are finite and not padding, or None if they all are."""
    if (finite := np.isfinite(values)).all():
        return real
    return finite if real is None else finite & real
