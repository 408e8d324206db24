"""The order in which to give up speed for accuracy, and how far along it to try.

This module knows layers only by their names, and never runs a model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from ortkit.rewrite.precision import Form

Block: TypeAlias = tuple[str, ...]
"""A layer, or several that change their form together."""

_MOST_TRIALS = 6
_AIM, _CLOSE_ENOUGH = 0.85, 0.75  # of the error that the limits allow
_LARGEST_EXCESS = 30  # a ruined version's figures say little of how far it is from passing
_UNKNOWN_EXCESS, _SHARE_OF_A_TRIAL = 4, 1 / 3  # for one that gave no figures, as by refusing
_LEAST_SAVING = 0.02  # of what the whole pass saves: a trial for less is not worth its time
_CAUTION = 0.7
_NEAR_MISS, _SMALL_COST = 3, 0.05  # a few changed answers can cause such an excess
_TINY = 1e-30


class Step(NamedTuple):
    """Moves some layers to a finer form, or to float32."""

    forms: Mapping[str, int | None]
    """The index of each one's new form. None is float32."""
    error: float
    """The estimated error that it removes."""
    cost: float
    """The share that it gives up, of the time that the pass saves."""


def in_blocks(layers: Iterable[str], together: Iterable[Sequence[str]]) -> list[Block]:
    """Each of these layers in one block. Groups of `together` that overlap are joined."""
    blocks: dict[str, Block] = {name: (name,) for name in layers}
    for some in together:
        joined = tuple(dict.fromkeys(each for name in some for each in blocks.get(name, ())))
        blocks.update(dict.fromkeys(joined, joined))
    return list(dict.fromkeys(blocks.values()))


def rank(
    blocks: Iterable[Block],
    forms: Mapping[str, Sequence[Form]],
    sensitivity: Mapping[str, float],
    savings: Mapping[str, float],
) -> list[Step]:
    """Steps from every layer's fastest form to float32, the most error for the least time first.

    `savings` is each layer's share of the time that the pass saves.
    """
    steps = (step for block in blocks for step in _steps(block, forms, sensitivity, savings))
    return sorted(steps, key=_value, reverse=True)


def _steps(
    block: Block,
    forms: Mapping[str, Sequence[Form]],
    sensitivity: Mapping[str, float],
    savings: Mapping[str, float],
) -> Iterator[Step]:
    """One block's, each worth less than the last. A form that is a poor bargain is passed over."""
    levels = []
    for level in range(max(len(forms[name]) for name in block)):
        chosen = {name: min(level, len(forms[name]) - 1) for name in block}
        error = sum(forms[name][i].noise * sensitivity[name] for name, i in chosen.items())
        cost = sum(forms[name][i].cost * savings[name] for name, i in chosen.items())
        levels.append(Step(chosen, error, cost))
    levels.append(Step(dict.fromkeys(block), 0, sum(savings[name] for name in block)))
    while len(levels) > 1:
        now, *finer = levels
        steps = [Step(each.forms, now.error - each.error, each.cost - now.cost) for each in finer]
        yield (best := max(steps, key=_value))
        levels = finer[steps.index(best) :]


def _value(step: Step) -> float:
    return step.error / max(step.cost, _TINY)


def after(layers: Iterable[str], steps: Iterable[Step]) -> dict[str, int]:
    """The form of each layer that these steps do not take to float32."""
    forms: dict[str, int | None] = dict.fromkeys(layers, 0)
    for step in steps:
        forms |= step.forms
    return {name: form for name, form in forms.items() if form is not None}


def _cheap_counts(steps: Sequence[Step]) -> list[int]:
    """Two counts of the first steps, which together give up next to no speed.

    The smaller ends at the last of them that picks a finer form. The larger takes them all.
    """
    cheap = sum(cost < _SMALL_COST for cost in accumulate(each.cost for each in steps))
    finer = [n + 1 for n in range(cheap) if any(steps[n].forms.values())]
    return [finer[-1], cheap] if finer else []


def close_in(
    steps: Sequence[Step],
    excess: float,
    excess_after: Callable[[int], float],
    has_time: Callable[[bool], bool],
) -> bool:
    """Tries how many steps to take, for the fewest that pass. Returns False if time runs out.

    An excess is a version's error over what the limits allow, so 1 or less passes. It is taken to
    grow as a power of the estimated error, between the nearest two versions that were tried.

    Args:
        steps: From `rank`. Taking them all would change nothing, so that is never tried.
        excess: That with no steps taken, which failed.
        excess_after: Judges the version with so many steps taken.
        has_time: Whether there is time for a trial. It is told whether a version has passed.
    """
    errors = [sum(each.error for each in steps[count:]) for count in range(len(steps) + 1)]
    failing, passing, aim = 0, len(steps), _AIM
    found, trials = {failing: excess, passing: 0.0}, 0.0
    cheap_counts = _cheap_counts(steps)
    while trials < _MOST_TRIALS:
        has_passed, open_counts = passing < len(steps), range(failing + 1, passing)
        at_stake = sum(steps[count].cost for count in open_counts)
        is_close = has_passed and (found[passing] > _CLOSE_ENOUGH or at_stake < _LEAST_SAVING)
        if is_close or not open_counts:
            break
        if not has_time(has_passed):
            return False
        is_known, low = math.isfinite(found[failing]), found[passing]
        high = min(found[failing], _LARGEST_EXCESS) if is_known else _UNKNOWN_EXCESS
        wanted = errors[failing] * aim / high
        if low and errors[passing] > 0:
            share = math.log(aim / low) / math.log(high / low)
            wanted = errors[passing] * (errors[failing] / errors[passing]) ** share
        count = next((each for each in open_counts if errors[each] <= wanted), open_counts[-1])
        if not has_passed and trials >= _MOST_TRIALS // 2:  # the estimates have missed something
            count = max(count, open_counts[len(open_counts) // 2])
        is_near_miss = not has_passed and found[failing] < _NEAR_MISS
        cheap = [each for each in cheap_counts if is_near_miss and failing < each < count]
        count = min(cheap, default=count)
        found[count] = excess_after(count)
        is_known = math.isfinite(found[count])
        trials += 1 if is_known else _SHARE_OF_A_TRIAL
        if found[count] <= 1:
            passing, aim = count, _AIM
        else:
            failing = count
            if is_known and not (has_passed or cheap):  # the estimate was too hopeful
                aim *= _CAUTION
    return True
