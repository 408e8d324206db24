"""What a scenario is given, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ortkit.bench.budget import Budget
from ortkit.bench.inputs import NotApplicable, Workload
from ortkit.bench.report import Finding, Result, Skip
from ortkit.bench.settings import Settings
from ortkit.bench.stats import summarize
from ortkit.bench.target import Feeds, Target
from ortkit.bench.timing import Call, time_in_turn
from ortkit.errors import InputError, RunError

END_TO_END = "end_to_end"
COMPUTE = "compute"

_LONGEST_QUOTE = 240


@dataclass(frozen=True)
class Case:
    """One row of the report: a call to time, with its inputs already made."""

    name: str
    items: int
    call: Call
    path: str = END_TO_END


@dataclass(frozen=True)
class Outcome:
    results: Sequence[Result]
    findings: Sequence[Finding] = ()
    skipped: Sequence[Skip] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Context:
    """The model, its inputs and the means to time them, as one scenario sees them."""

    target: Target
    coarse_target: Target | None
    workload: Workload
    settings: Settings
    budget: Budget
    scenario: str
    on_progress: Callable[[float], None]

    def require_batch_dim(self) -> None:
        if not self.workload.batch_axes:
            raise NotApplicable("the model has no free batch dim")

    def admit(self, items: int, items_per_round: int, *, asked_for: bool, flag: str) -> None:
        """Raises NotApplicable for a case that costs too much. `flag` is how to insist on it."""
        asked_for = asked_for or self.scenario in self.settings.scenarios
        if items != self.workload.items:
            self.require_batch_dim()
        excess = None
        if not asked_for:
            excess = self.budget.excess_time(items_per_round, self.target.callers)
        with or_not_applicable("the model fails on more than one item per call"):
            excess = excess or self.budget.excess_memory(items, asked_for=asked_for)
        if excess:
            raise NotApplicable(excess if asked_for else f"{excess}; {flag} runs it anyway")

    def feeds(self, items: int) -> Feeds:
        """So many items, which the model has just been seen to accept; or NotApplicable."""
        if items == self.workload.items:
            return self.workload.feeds()
        with or_not_applicable(f"the model fails on {items} items per call"):
            feeds = self.workload.feeds(items)
            self.target.run(feeds)
        return feeds

    def measure(self, cases: Sequence[Case]) -> list[Result]:
        """Times the cases in turn, as the flags ask."""
        timings = time_in_turn(
            [case.call for case in cases],
            iterations=self.settings.iterations,
            warmup=self.settings.warmup,
            callers=self.target.callers,
            on_progress=self.on_progress,
        )
        return [
            summarize(self.scenario, case.name, case.path, case.items, rounds)
            for case, rounds in zip(cases, timings, strict=True)
        ]


@dataclass(frozen=True)
class Scenario:
    """`run` raises NotApplicable, with the reason, for a model that it cannot measure."""

    name: str
    run: Callable[[Context], Outcome]


@contextmanager
def or_not_applicable(reason: str) -> Iterator[None]:
    """For a first try at something that a sound model may refuse."""
    try:
        yield
    except (InputError, RunError) as error:
        quote = " ".join(str(error).split()).rstrip(".")
        if len(quote) > _LONGEST_QUOTE:
            quote = f"{quote[:_LONGEST_QUOTE]}..."
        raise NotApplicable(f"{reason}: {quote}") from error
