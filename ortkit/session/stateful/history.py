"""The tokens that a state has seen, and the mask and positions that follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ortkit._util.text import format_shape
from ortkit.analysis.state import StateLayout
from ortkit.errors import InputError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec


class History(NamedTuple):
    length: int = 0
    """The tokens seen in each row, padding included. For a model without tokens, the steps."""
    real: Array | None = None
    """[rows, length], False for padding. None if there is no padding."""
    first_position: int = 0
    is_guess: bool = False
    """True after a reset to plain arrays, until a step's mask and positions say what they hold."""

    def counts(self, rows: int) -> Array:
        """How many real tokens each row has."""
        return np.full(rows, self.length) if self.real is None else self.real.sum(axis=1)

    def mask(self, rows: int) -> Array:
        return np.ones((rows, self.length), bool) if self.real is None else self.real

    def extended(self, count: int, real: Array | None = None) -> History:
        """After `count` more tokens, of which those in `real` are not padding."""
        if real is not None:
            real = np.concatenate([self.mask(len(real)), real], axis=1)
        elif self.real is not None:
            real = np.concatenate([self.real, np.ones((len(self.real), count), bool)], axis=1)
        return History(self.length + count, real, self.first_position)

    def next_mask(self, rows: int, count: int, real: Array | None, *, packs: bool) -> Array:
        """The mask of a step. A cache that `packs` has each row's real tokens at its front."""
        if packs and self.real is not None:
            return np.arange(self.length + count) < self.counts(rows)[:, None] + count
        return self.extended(count, real).mask(rows)

    def part(self, rows: Array | slice, length: int) -> History:
        real = None if self.real is None else self.real[rows, :length]
        return self._replace(length=length, real=_if_padded(real))


NO_HISTORY = History()


class TokenFeeds:
    """Makes the inputs that say where a step's tokens stand, and checks those of the caller."""

    def __init__(self, layout: StateLayout, specs: Mapping[str, TensorSpec]) -> None:
        self._inputs = inputs = layout.tokens
        self._specs = specs
        made = (inputs.mask, inputs.positions, inputs.places, inputs.write_index)
        self.names = frozenset(filter(None, (*made, inputs.last_index, inputs.total)))
        width = (specs[inputs.mask].shape or ())[1] if inputs.mask else None
        self.fixed_width = width if isinstance(width, int) else None
        changing = [link for link in layout.links if not link.is_constant]
        self._is_window = any(link.is_window for link in changing)
        self._has_recurrence = any(link.token_axis is None for link in changing)
        self._is_hybrid = self._has_recurrence and any(k.token_axis is not None for k in changing)
        self._grows = all(link.growing_axis is not None for link in changing)

    def read(
        self, given: Mapping[str, Array], history: History, rows: int, count: int, held: int
    ) -> tuple[History, Array | None]:
        """The history before a step, and which of the step's tokens are real if not all are.

        `held` is how many tokens the cache holds, which under a window is fewer than were seen.
        """
        inputs, real = self._inputs, None
        if inputs.mask and inputs.mask in given:
            history, real = self._read_mask(given[inputs.mask], history, rows, count, held)
        elif (last := given.get(inputs.last_index or "")) is not None and last.size == rows:
            counts = last.reshape(rows, 1) + 1
            if not history.length:
                real = _if_padded(np.arange(count) < counts)
            elif history.is_guess:
                history = history._replace(real=_if_padded(np.arange(held) < counts - count))
        elif history.is_guess and history.real is not None:
            raise InputError(
                "The state had padding, and plain arrays do not say where theirs is. Feed "
                f"{inputs.mask or inputs.last_index!r} to this step, or move rows with reorder."
            )
        if real is not None or history.real is not None:
            self._check_padding(history.extended(count, real).mask(rows))
        if given.keys() - {inputs.mask}:
            history = self._check_positions(given, history, rows, count, real)
        return history, real

    def make(
        self, history: History, rows: int, count: int, real: Array | None, held: int
    ) -> dict[str, Array]:
        """All of these inputs, for a step of `count` tokens."""
        inputs, total = self._inputs, history.length + count
        made = self._positions(history, rows, count, real)
        if inputs.mask:
            mask = history.next_mask(rows, count, real, packs=inputs.packs)
            if self._is_window and not inputs.packs:
                mask = mask[:, total - held - count :]
            if self.fixed_width:
                mask = np.pad(mask, [(0, 0), (0, self.fixed_width - mask.shape[1])])
            made[inputs.mask] = mask
        return {name: value.astype(self._specs[name].dtype) for name, value in made.items()}

    def _positions(
        self, history: History, rows: int, count: int, real: Array | None
    ) -> dict[str, Array]:
        inputs, length, made = self._inputs, history.length, {}
        if inputs.positions:
            steps = np.arange(count) if real is None else real.cumsum(axis=1) - 1
            positions = np.maximum(history.counts(rows)[:, None] + steps, 0)
            made[inputs.positions] = positions + history.first_position
        if inputs.places:
            made[inputs.places] = np.arange(length, length + count)
        if inputs.write_index:
            made[inputs.write_index] = np.full(rows, length)
        if name := inputs.last_index:
            last = history.counts(rows) + (count if real is None else real.sum(axis=1)) - 1
            made[name] = last[:, None] if len(self._specs[name].shape or ()) == 2 else last
        if name := inputs.total:
            made[name] = np.full([1] * len(self._specs[name].shape or ()), length + count)
        return made

    def _read_mask(
        self, mask: Array, history: History, rows: int, count: int, held: int
    ) -> tuple[History, Array | None]:
        name, real = self._inputs.mask, mask == 1
        if not real.all() and mask[~real].any():
            raise InputError(f"Input {name!r} must hold only 1 for a token and 0 for padding.")
        if history.is_guess and (self._is_window or not self._grows):
            used = np.flatnonzero(real.any(axis=0)) if self.fixed_width else [mask.shape[1] - 1]
            history = History(max(int(max(used, default=0)) + 1 - count, 0), is_guess=True)
        length = history.length
        if self._is_window and not self._inputs.packs and mask.shape[1] == held + count:
            length = held
        if self.fixed_width and not real[:, length + count :].any():
            real = real[:, : length + count]
        if real.shape != (rows, length + count):
            raise InputError(
                f"Input {name!r} has shape {format_shape(mask.shape)}, but it must cover the "
                f"{length} tokens seen and the {count} new, as [{rows}, {length + count}]. "
                "Leave it out, and the state makes it. To go back, call rewind or reset."
            )
        past = real[:, :length]
        if history.is_guess:
            history = History(length, _if_padded(past), is_guess=True)
        elif not (past == history.mask(rows)[:, history.length - length :]).all():
            raise InputError(
                f"Input {name!r} marks other padding among the first {length} tokens than earlier "
                "steps did. Leave it out, and the state makes it."
            )
        return history, _if_padded(real[:, length:])

    def _check_padding(self, real: Array) -> None:
        """Refuse padding that would make a row differ from the same text alone."""
        inputs = self._inputs
        resumes = real[:, 1:] > real[:, :-1]
        has_gaps = (resumes.sum(axis=1) + real[:, 0] > 1).any()
        if inputs.packs and (self._is_window or self._has_recurrence):
            why = "padding would stay in its sliding window or its recurrent state"
        elif inputs.counts_padding and resumes.any():
            why = "it takes no positions, and counts padding as text. Export it with position_ids"
        elif inputs.recalls_padding and resumes.any():
            why = "padding would stay in its recurrent state. Give texts of one length"
        elif self._is_hybrid and has_gaps:
            why = "padding between tokens would move its recurrent state on. Pad on the left"
        elif self._is_window and has_gaps:
            why = "padding between tokens would use up its sliding window. Pad on the left"
        else:
            return
        raise InputError(f"This model cannot take that padding: {why}, or use a state per text.")

    def _check_positions(
        self,
        given: Mapping[str, Array],
        history: History,
        rows: int,
        count: int,
        real: Array | None,
    ) -> History:
        inputs, before = self._inputs, history.first_position
        for name, expected in self._positions(history, rows, count, real).items():
            value = given.get(name, expected)
            if name == inputs.positions and value.shape in (expected.shape, (1, count)):
                gaps = (value - expected)[... if real is None else real].ravel()
                # Some models count from 1 or 2, and plain arrays may continue any text.
                if gaps.size and (history.is_guess or not history.length):
                    history = history._replace(first_position=before + int(gaps[0]))
                fits = (gaps == history.first_position - before).all()
            elif history.is_guess and not self._grows and value.size:
                length = int(value.max()) - int(expected.max()) + history.length
                history, fits = history._replace(length=length), True
            else:
                fits = np.array_equal(value.ravel(), expected.ravel())
            if not fits:
                raise InputError(
                    f"Input {name!r} is {_brief(value)}, but after {history.length} tokens it "
                    f"must be {_brief(expected)}. Leave it out, and the state makes it."
                )
        return history


def _if_padded(real: Array | None) -> Array | None:
    return None if real is None or real.all() else real


def _brief(array: Array) -> str:
    return " ".join(np.array2string(array, threshold=12, separator=", ").split())
