"""Finding inputs that the model accepts and can be timed on."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ortkit.bench.inputs.attempts import plans, plans_from_message
from ortkit.bench.inputs.dims import Kind
from ortkit.bench.inputs.explain import Rejection, cause, describe_failure, describe_rejections
from ortkit.bench.inputs.flags import InputFlags
from ortkit.bench.inputs.memory import TooLarge
from ortkit.bench.inputs.plan import Plan
from ortkit.bench.inputs.ports import read_ports
from ortkit.bench.inputs.request import read_request
from ortkit.bench.inputs.sizes import SMALLEST_REALISTIC, halved
from ortkit.bench.inputs.trial import REJECTIONS, Trial
from ortkit.bench.inputs.workload import Workload
from ortkit.errors import InputError
from ortkit.model.demands import find_max_length
from ortkit.model.graph import read_graph
from ortkit.model.source import ModelSource

if TYPE_CHECKING:
    from ortkit.session import Session

MOST_ATTEMPTS = 100
MOST_SEARCH_SECONDS = 60
_ATTEMPTS_BEFORE_HINTS = 6
_MOST_HINTS = 12
# A whole benchmark runs several hundred items, or a few dozen calls if there is no batch dim.
MOST_SECONDS_PER_ITEM = 0.4
MOST_SECONDS_PER_CALL = 4.0


def find_workload(model: ModelSource, session: Session, flags: InputFlags) -> Workload:
    """Inputs that `session` was seen to accept. Raises InputError if there are none."""
    graph = read_graph(model)
    ports = read_ports(session, graph)
    request = read_request(flags, ports)
    trial = Trial(session, graph)
    max_length = find_max_length(graph) if graph else None
    plan, seconds, rejections = _first_accepted(plans(ports, request, max_length), trial)
    remarks = tuple(describe_rejections(rejections, plan))
    return Workload(_lighten(plan, seconds, trial), trial, seconds * 1000, remarks)


def _first_accepted(attempts: Iterator[Plan], trial: Trial) -> tuple[Plan, float, list[Rejection]]:
    rejections: list[Rejection] = []
    deadline = time.monotonic() + MOST_SEARCH_SECONDS
    for plan in itertools.islice(_with_hints(attempts, rejections), MOST_ATTEMPTS):
        try:
            return plan, trial.seconds(trial.feeds(plan)), rejections
        except REJECTIONS as error:
            # Squeezing the other dims to make room for the user's would time something else.
            has_set_sizes = plan.sizes.keys() != plan.reasons.keys()
            if isinstance(error, TooLarge) and not rejections and (has_set_sizes or not plan.sizes):
                raise
            rejections.append((plan, error))
        if time.monotonic() > deadline:
            break
    raise InputError(describe_failure(rejections)) from rejections[0][1]


def _with_hints(attempts: Iterator[Plan], rejections: list[Rejection]) -> Iterator[Plan]:
    """The likeliest plans, then those that the first rejection hints at, then the rest."""
    yield from itertools.islice(attempts, _ATTEMPTS_BEFORE_HINTS)
    plan, error = rejections[0]
    if not isinstance(error, TooLarge):
        yield from itertools.islice(plans_from_message(plan, cause(error)), _MOST_HINTS)
    yield from attempts


def _lighten(plan: Plan, seconds: float, trial: Trial) -> Plan:
    """Halve the guessed sizes while a run takes too long and the model still accepts them."""
    batch = [plan.size(dim) for dim in plan.signature.of_kind(Kind.BATCH)]
    budget = MOST_SECONDS_PER_ITEM * max(batch) if batch else MOST_SECONDS_PER_CALL
    while seconds > budget and (sizes := _smaller_sizes(plan)):
        # A first run pays for warming up, so a near miss gets a second one.
        if seconds < 10 * budget and (seconds := trial.seconds(plan.feeds())) <= budget:
            break
        reason = f"halved, as a run took {seconds:.1f} s (set it with --dim to compare machines)"
        lighter = plan.resized(sizes, reason)
        try:
            plan, seconds = lighter, trial.seconds(lighter.feeds())
        except REJECTIONS:
            break
    return plan


def _smaller_sizes(plan: Plan) -> dict[str, int]:
    return {
        dim.name: halved(plan.size(dim))
        for dim in plan.signature.of_kind(*SMALLEST_REALISTIC)
        if dim.name in plan.reasons
        and not dim.demanded
        and halved(plan.size(dim)) >= SMALLEST_REALISTIC[dim.kind]
    }
