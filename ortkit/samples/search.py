"""Finding inputs that the model accepts and can be timed on."""

import itertools
import re
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from ortkit.analysis.dims import EXTENTS, Kind
from ortkit.errors import InputError
from ortkit.memory.spec import TensorSpec
from ortkit.samples.attempts import SMALLEST_REALISTIC, halved, plans
from ortkit.samples.explain import (
    Rejection,
    broken_demands,
    cause,
    describe_failure,
    describe_rejections,
)
from ortkit.samples.flags import InputFlags
from ortkit.samples.overrides import read_overrides
from ortkit.samples.plan import Plan
from ortkit.samples.refusals import TooLarge
from ortkit.samples.trial import REJECTIONS, checked_feeds, run_seconds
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
_SHORTEST_EXTENT = 8  # smaller numbers in an error are mostly axes and ranks
_SIZE_IN_MESSAGE = re.compile(r"(?<![\w.:/-])\d{1,6}(?![\w/]|\.\d)")  # not "file.cc:12" or "Add_3"
_TEXT_LINES = ((48, 320), (32, 320))


def find_workload(session: Session, flags: InputFlags) -> Workload:
    """Inputs that `session` was seen to accept. Raises InputError if there are none."""
    analysis = analysis_of(session)
    attempts = plans(*read_overrides(flags, analysis, default_specs(session)), analysis)
    plan, seconds, rejections = _first_accepted(attempts, session)
    remarks = tuple(describe_rejections(rejections, plan))
    return Workload(_shrink_if_slow(plan, seconds, session), session, seconds * 1000, remarks)


def default_specs(session: Session) -> dict[str, TensorSpec]:
    """The inputs that have a default, which a feed may replace."""
    feedable = model_of(session).signature.feedable.items()
    return {n: replace(spec, optional=True) for n, spec in feedable if n not in session.inputs}


def _first_accepted(
    attempts: Iterator[Plan], session: Session
) -> tuple[Plan, float, list[Rejection]]:
    rejections: list[Rejection] = []
    graph = analysis_of(session).graph
    deadline = time.monotonic() + MOST_SEARCH_SECONDS
    for plan in _in_order(attempts, rejections):
        try:
            return plan, run_seconds(session, checked_feeds(plan, graph)), rejections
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
    likely = [plan for plan in others if not _is_last_resort(plan)]
    last = [plan for plan in others if _is_last_resort(plan)][:_MOST_LAST_RESORTS]
    rest = itertools.chain(
        _plans_with_equal_lengths(first),
        likely[:_ATTEMPTS_BEFORE_HINTS],
        _plans_for_text_lines(first),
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
        hints = () if isinstance(error, TooLarge) else _plans_from_message(rejected, cause(error))
        for plan in hints:
            if plan.sizes not in tried:
                tried.append(plan.sizes)
                yield plan
                pending.append(rejections[-1])


def _shrink_if_slow(plan: Plan, seconds: float, session: Session) -> Plan:
    """Halve the guessed sizes while a run takes too long and the model still accepts them."""
    batch = [plan.size(dim) for dim in plan.signature.of_kind(Kind.BATCH)]
    budget = MOST_SECONDS_PER_ITEM * max(batch) if batch else MOST_SECONDS_PER_CALL
    while seconds > budget and (sizes := _smaller_sizes(plan)):
        # A first run pays for warming up, so one that is only a little slow is repeated.
        if seconds < 10 * budget and (seconds := run_seconds(session, plan.feeds())) <= budget:
            break
        reason = f"halved, as a run took {seconds:.1f} s (set it with --dim to compare machines)"
        smaller = plan.resized(sizes, reason)
        try:
            plan, seconds = smaller, run_seconds(session, smaller.feeds())
        except REJECTIONS:
            break
    return plan


def _smaller_sizes(plan: Plan) -> dict[str, int]:
    return {
        dim.name: halved(plan.size(dim))
        for dim in plan.signature.of_kind(*SMALLEST_REALISTIC)
        if plan.is_guessed(dim) and halved(plan.size(dim)) >= SMALLEST_REALISTIC[dim.kind]
    }


def _plans_from_message(rejected: Plan, message: str) -> Iterator[Plan]:
    """Plans with the sizes that an error points to, since it often names the one it expected."""
    in_use = {size for shape in rejected.shapes().values() for size in shape}
    numbers = [int(number) for number in _SIZE_IN_MESSAGE.findall(message)]
    for kind, names in _open_dims(rejected).items():
        scaled = _in_proportion(rejected.sizes[names[0]], numbers) if kind in EXTENTS else ()
        for size in dict.fromkeys([*scaled, *numbers]):
            if size not in in_use and size >= (_SHORTEST_EXTENT if kind in EXTENTS else 1):
                yield rejected.resized(dict.fromkeys(names, size), "from the model's own error")


def _plans_for_text_lines(rejected: Plan) -> Iterator[Plan]:
    """A model that refuses squares may read lines of text, which are low and wide."""
    sides = _open_dims(rejected).get(Kind.SIDE, [])
    for line in _TEXT_LINES if len(sides) == 2 else ():
        yield rejected.resized(dict(zip(sides, line, strict=True)), "shaped like a line of text")


def _plans_with_equal_lengths(rejected: Plan) -> Iterator[Plan]:
    """Ids and features may run side by side, though their lengths are named apart."""
    open_dims = _open_dims(rejected)
    tokens, names = open_dims.get(Kind.TOKENS), []
    # A number for each step, such as a pitch, looks like a row of features.
    for kind in (Kind.FRAMES, Kind.FEATURES):
        if tokens and kind in open_dims:
            names += open_dims[kind]
            sizes = dict.fromkeys(names, rejected.sizes[tokens[0]])
            yield rejected.resized(sizes, f"the same as {tokens[0]}")


def _is_last_resort(plan: Plan) -> bool:
    """Whether a length was guessed as 1, which broadcasting lets through where it is wrong."""
    lengths = plan.signature.of_kind(Kind.TOKENS, Kind.FRAMES)
    is_decoding = bool(plan.past)
    return not is_decoding and any(d.name in plan.reasons and plan.size(d) == 1 for d in lengths)


def _open_dims(plan: Plan) -> dict[Kind, list[str]]:
    """The dims that neither the user nor the graph has settled, by kind."""
    names: dict[Kind, list[str]] = {}
    for dim in plan.signature.dims.values():
        if plan.is_guessed(dim) and dim.kind is not Kind.BATCH:
            names.setdefault(dim.kind, []).append(dim.name)
    return names


def _in_proportion(size: int, numbers: list[int]) -> Iterator[int]:
    """If strides reduced `size` to one of the last two numbers, the size that gives the other."""
    for got, wanted in itertools.permutations(numbers[-2:], 2):
        if 1 < got < size and size % got == 0:
            yield size // got * wanted
