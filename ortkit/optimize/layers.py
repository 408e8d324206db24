"""Finding the layers that cost the accuracy, in few trials. This module knows only their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

Block: TypeAlias = tuple[str, ...]
"""A layer, or several that are lowered or left together."""

_LEAST_SHARE_TO_DIVIDE = 1 / 24  # of the whole error


class _Group(NamedTuple):
    blocks: Sequence[Block]
    error: float


def in_blocks(work: Mapping[str, float], together: Iterable[Sequence[str]]) -> dict[Block, float]:
    """The work of each block, in the layers' order."""
    joined = {name: tuple(n for n in some if n in work) for some in together for name in some}
    blocks = dict.fromkeys(joined.get(name, (name,)) for name in work)
    return {block: sum(work[name] for name in block) for block in blocks}


def flatten(blocks: Iterable[Block]) -> list[str]:
    return [name for block in blocks for name in block]


def rank(
    work: Mapping[Block, float],
    error_of: Callable[[Sequence[Block]], float],
    has_time: Callable[[], bool],
) -> list[Block]:
    """The blocks, with those first that cause the most error for the work that they save.

    `error_of` measures the model with only some blocks lowered. A few usually cause most of the
    error, so the group with the most is halved again and again.
    """
    groups = [_Group(list(work), 0)]
    while has_time() and (divisible := [each for each in groups if len(each.blocks) > 1]):
        worst = max(divisible, key=lambda each: each.error)
        if worst.error < _LEAST_SHARE_TO_DIVIDE * sum(each.error for each in groups):
            break
        middle = len(worst.blocks) // 2
        groups.remove(worst)
        groups += (_Group(h, error_of(h)) for h in (worst.blocks[:middle], worst.blocks[middle:]))
        if not any(each.error for each in groups):
            break
    groups.sort(key=lambda each: -each.error / sum(work[block] for block in each.blocks))
    return [block for each in groups for block in sorted(each.blocks, key=work.__getitem__)]


def close_in(count: int, passes: Callable[[int], bool], has_time: Callable[[], bool]) -> None:
    """Tries how many of `count` ranked blocks to leave, until the fewest that pass are found.

    Small counts come first, doubling until one passes:
    agreement is noisy, and a chance failure at a large count would rule out all below it.
    """
    failing, passing = 0, count
    while passing - failing > 1 and has_time():
        middle = (failing + passing) // 2
        tried = min(middle, max(1, 2 * failing)) if passing == count else middle
        failing, passing = (failing, tried) if passes(tried) else (tried, passing)
