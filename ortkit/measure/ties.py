"""The accuracy that errors of a given size lose on average, by tipping near-ties.

Which near-ties tip in a few hundred samples is luck, so the loss that is counted there may be half
or twice that on new data. The margins and the size of the errors are much steadier.
"""

from __future__ import annotations

import numpy as np

from ortkit.memory.dtypes import Array

_CONTENDERS = 5
_NEGLIGIBLE = 1e-6  # a class this unlikely may be masked, and its score says nothing of the errors


def expected_loss(
    probabilities: Array, old: Array, new: Array, commonest: object, *, are_logits: bool
) -> Array:
    """For each row of scores, the probability that is lost if its errors are drawn anew.

    A rival wins if the error in its margin, which is taken to be normal, exceeds that margin.
    An error for or against the `commonest` class keeps its sign, as a model may lean one way.
    """
    classes, shares = _likeliest(probabilities)
    old, new = (np.take_along_axis(each, classes, 1).astype(np.float64) for each in (old, new))
    rivals = np.where(shares > _NEGLIGIBLE, shares, 0)[:, 1:]
    with np.errstate(all="ignore"):
        if not are_logits:
            old, new = (np.log(np.fmax(each, _NEGLIGIBLE)) for each in (old, new))
        margins, after = (each[:, :1] - each[:, 1:] for each in (old, new))
        variance = np.nansum(rivals * np.square(after - margins), 1) / rivals.sum(1)
        # A margin can be negative if two scores round to the same probability.
        chances = _normal_tail(np.abs(margins) / np.sqrt(variance)[:, None])
    is_signed = (classes[:, :1] == commonest) | (classes[:, 1:] == commonest)
    chances = np.nan_to_num(chances) * (rivals > 0) * np.where(is_signed, 2 * (after < margins), 1)
    is_first_to_win = chances.copy()
    is_first_to_win[:, 1:] *= np.cumprod(1 - chances, 1)[:, :-1]
    return np.asarray(((shares[:, :1] - rivals) * is_first_to_win).sum(1))


def _likeliest(probabilities: Array) -> tuple[Array, Array]:
    """Each row's best classes from the first down, and their probabilities."""
    left, rows = probabilities.copy(), np.arange(len(probabilities))
    best = []
    for _ in range(min(_CONTENDERS, left.shape[1])):  # far quicker than sorting a vocabulary
        best.append(left.argmax(1))
        left[rows, best[-1]] = -1
    classes = np.stack(best, 1)
    return classes, np.take_along_axis(probabilities, classes, 1)


def _normal_tail(z: Array) -> Array:
    """Page's approximation (1977), since numpy has no error function."""
    return np.asarray((1 - np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z * z * z))) / 2)
