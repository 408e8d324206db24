"""Scores for CTC, as speech and text recognisers give: in each frame, a symbol or a blank.

The answer is the transcript, which is what is left once repeats and then blanks are dropped.
The frame in which a symbol appears is no part of it, and the smallest change can move that.
"""

from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np

from ortkit.memory.dtypes import Array

_FEWEST_SYMBOLS, _LEAST_BLANK_SHARE, _MOST_FRAMES_OF_A_SYMBOL = 20, 0.3, 3
_MOST_RETIMED, _STRETCH = 4, 12  # frames: about a letter, and about a word


def find_blank(picks: Counter[Any], changes: int, classes: int) -> int | None:
    """The blank, if the top classes are brief symbols of an alphabet with one class between them.

    `changes` is how often the top class differed from that of the frame before.
    """
    [(blank, count)] = picks.most_common(1)
    are_brief = 2 * (picks.total() - count) <= _MOST_FRAMES_OF_A_SYMBOL * changes
    is_common = count >= _LEAST_BLANK_SHARE * picks.total()
    return blank if classes >= _FEWEST_SYMBOLS and is_common and are_brief else None


def retimed(old: Array, new: Array, blank: int) -> Array:
    """The picks `new`, with the timing of `old` wherever a few frames spell the same."""

    def spelt(picks: Array) -> list[int]:
        return [symbol for symbol, _ in groupby(picks.tolist()) if symbol != blank]

    result = new.copy()
    for start, end in np.flatnonzero(np.diff(old != new, prepend=0, append=0)).reshape(-1, 2):
        around = slice(max(start - 1, 0), end + 1)
        if end - start <= _MOST_RETIMED and spelt(old[around]) == spelt(new[around]):
            result[around] = old[around]
    return result


def stretch_errors(old: Array, new: Array, blank: int, squares: Array) -> Array:
    """The squared errors to judge, from those of the frames. Each array is rows by frames.

    A frame that is misspelt counts by itself, and one that is only retimed does not count. Scores
    swing at the edges of any letter, so the other frames are averaged over a short stretch.
    """
    found = []
    for before, after, row in zip(old, new, np.nan_to_num(squares), strict=True):
        is_misspelt, width = retimed(before, after, blank) != before, min(_STRETCH, len(row))
        counted = np.where(is_misspelt | (before == after), row, 0)
        found += [row[is_misspelt], np.convolve(counted, np.ones(width) / width, "valid")]
    return np.concatenate(found)
