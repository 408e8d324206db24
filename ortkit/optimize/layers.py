"""Finding the layers that cost the accuracy, in few trials. This module knows only their names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_MOST_SHARE_IN_A_GROUP = 1 / 24  # of the whole error; a group with less is not worth dividing


class _Group(NamedTuple):
    layers: Sequence[str]
    error: float


def rank(
    work: Mapping[str, float],
    error_of: Callable[[Sequence[str]], float],
    has_time: Callable[[], bool],
) -> list[str]:
    """The layers, with those first that cause the most error for the work that they save.

    `error_of` measures the model with only some layers lowered. A few layers usually cause most
    of the error, so the group with the most is halved again and again.
    """
    groups = [_Group(list(work), 0)]
    while has_time() and (divisible := [each for each in groups if len(each.layers) > 1]):
        worst = max(divisible, key=lambda each: each.error)
        if worst.error < _MOST_SHARE_IN_A_GROUP * sum(each.error for each in groups):
            break
        middle = len(worst.layers) // 2
        groups.remove(worst)
        groups += (_Group(h, error_of(h)) for h in (worst.layers[:middle], worst.layers[middle:]))
        if not any(each.error for each in groups):
            break
    groups.sort(key=lambda each: -each.error / sum(work[name] for name in each.layers))
    return [name for each in groups for name in sorted(each.layers, key=work.__getitem__)]


def fewest_to_leave(
    count: int, passes: Callable[[int], bool], has_time: Callable[[], bool]
) -> None:
    """Bisects for the fewest of `count` ranked layers to leave. Leaving none is known to fail."""
    failing, passing = 0, count
    while passing - failing > 1 and has_time():
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(middle) else (middle, passing)
