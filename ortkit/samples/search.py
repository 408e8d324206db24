"""Finding inputs that the model accepts and can be timed on."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ortkit.analysis.dims import Kind
from ortkit.errors import InputError
from ortkit.memory.spec import TensorSpec
from ortkit.samples.attempts import plans
from ortkit.samples.explain import (
    Rejection,
    broken_demands,
    cause,
    describe_failure,
    describe_rejections,
)
from ortkit.samples.flags import InputFlags
from ortkit.samples.hints import (
    is_last_resort,
    plans_for_text_lines,
    plans_from_message,
    plans_with_equal_lengths,
)
from ortkit.samples.memory import TooLarge
from ortkit.samples.overrides import read_overrides
from ortkit.samples.plan import Plan
from ortkit.samples.sizes import SMALLEST_REALISTIC, halved
from ortkit.samples.trial import REJECTIONS, Trial
from ortkit.samples.workload import Workload
from ortkit.session import Session, analysis_of, model_of

MOST_ATTEMPTS = 100
MOST_SEARCH_SECONDS = 60
_ATTEMPTS_BEFORE_HINTS = 3
_MOST_HINTS = 20
_MOST_LAST_RESORTS = 3
# A whole benchmark runs several hundred items, or a few dozen calls if there is no batch dim.
MOST_SECONDS_PER_ITEM = 0.4
MOST_SECONDS_PER_CALL = 4.0


def find_workload(session: Session, flags: InputFlags) -> Workload:
    """Inputs that `session` was seen to accept. Raises InputError if there are none."""
    analysis = analysis_of(session)
    defaults = {n: spec for n, spec in feedable(session).items() if n not in session.inputs}
    attempts = plans(*read_overrides(flags, analysis, defaults), analysis)
    trial = Trial(session, analysis.graph)
    plan, seconds, rejections = _first_accepted(attempts, trial)
    remarks = tuple(describe_rejections(rejections, plan))
    return Workload(_shrink_if_slow(plan, seconds, trial), trial, seconds * 1000, remarks)


def feedable(session: Session) -> Mapping[str, TensorSpec]:
    """All that `session.run` takes: its inputs, and as optional ones those that have a default."""
    return {
        name: spec if name in session.inputs else replace(spec, optional=True)
        for name, spec in model_of(session).signature.feedable.items()
    }


def _first_accepted(attempts: Iterator[Plan], trial: Trial) -> tuple[Plan, float, list[Rejection]]:
    rejections: list[Rejection] = []
    deadline = time.monotonic() + MOST_SEARCH_SECONDS
    for plan in _in_order(attempts, rejections):
        try:
            return plan, trial.seconds(trial.feeds(plan)), rejections
        except REJECTIONS as error:
            # Shrinking the other dims to fit the user's sizes would time a different workload.
            has_set_sizes = plan.sizes.keys() != plan.reasons.keys()
            if isinstance(error, TooLarge) and not rejections and (has_set_sizes or not plan.sizes):
                raise
            rejections.append((plan, error))
        if time.monotonic() > deadline or any(broken_demands(plan)):
            break
    raise InputError(describe_failure(rejections)) from rejections[0][1]


def _in_order(attempts: Iterator[Plan], rejections: list[Rejection]) -> Iterator[Plan]:
    """The likeliest plans, those that their rejections hint at, the rest, and last resorts.

    The caller adds to `rejections` before it asks for the next plan.
    """
    first = next(attempts)
    yield first
    others = list(itertools.islice(attempts, MOST_ATTEMPTS))
    likely = [plan for plan in others if not is_last_resort(plan)]
    last = [plan for plan in others if is_last_resort(plan)][:_MOST_LAST_RESORTS]
    rest = itertools.chain(
        plans_with_equal_lengths(first),
        likely[:_ATTEMPTS_BEFORE_HINTS],
        plans_for_text_lines(first),
        itertools.islice(_hinted(rejections), _MOST_HINTS),
        likely[_ATTEMPTS_BEFORE_HINTS:],
    )
    yield from itertools.islice(rest, MOST_ATTEMPTS - 1 - len(last))
    yield from last


def _hinted(rejections: list[Rejection]) -> Iterator[Plan]:
    """Plans that errors point to. Getting past one error often reveals the next."""
    pending = deque(rejections)
    tried = [plan.sizes for plan, _ in rejections]
    while pending:
        rejected, error = pending.popleft()
        hints = () if isinstance(error, TooLarge) else plans_from_message(rejected, cause(error))
        for plan in hints:
            if plan.sizes not in tried:
                tried.append(plan.sizes)
                yield plan
                pending.append(rejections[-1])


def _shrink_if_slow(plan: Plan, seconds: float, trial: Trial) -> Plan:
    """Halve the guessed sizes while a run takes too long and the model still accepts them."""
    batch = [plan.size(dim) for dim in plan.signature.of_kind(Kind.BATCH)]
    budget = MOST_SECONDS_PER_ITEM * max(batch) if batch else MOST_SECONDS_PER_CALL
    while seconds > budget and (sizes := _smaller_sizes(plan)):
        # A first run pays for warming up, so one that is only a little slow is repeated.
        if seconds < 10 * budget and (seconds := trial.seconds(plan.feeds())) <= budget:
            break
        reason = f"halved, as a run took {seconds:.1f} s (set it with --dim to compare machines)"
        smaller = plan.resized(sizes, reason)
        try:
            plan, seconds = smaller, trial.seconds(smaller.feeds())
        except REJECTIONS:
            break
    return plan


def _smaller_sizes(plan: Plan) -> dict[str, int]:
    return {
        dim.name: halved(plan.size(dim))
        for dim in plan.signature.of_kind(*SMALLEST_REALISTIC)
        if plan.is_guessed(dim) and halved(plan.size(dim)) >= SMALLEST_REALISTIC[dim.kind]
    }
