"""What a scenario is given, and what it gives back."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass

from ortkit.bench.budget import Budget
from ortkit.bench.settings import Settings
from ortkit.bench.stats import summarize
from ortkit.bench.target import BenchTarget, Feeds
from ortkit.errors import InputError, OptionsError, RunError
from ortkit.report.formats.bench import Finding, Result, Skip
from ortkit.samples import Mix, NotApplicable, Workload
from ortkit.serving import Pool
from ortkit.session import Session
from ortkit.timing.rounds import Call, Round, time_in_turn

END_TO_END = "end_to_end"
COMPUTE = "compute"

_LONGEST_QUOTE = 240


@dataclass(frozen=True)
class Case:
    """A call to time, which becomes one row of the report. Make its inputs beforehand."""

    name: str
    """Its name in the report."""
    items: int
    """How many items one call handles."""
    call: Call
    """What is timed."""
    path: str = END_TO_END
    """What the time covers, by default "end_to_end"."""


@dataclass(frozen=True)
class Outcome:
    """What a scenario adds to the report."""

    results: Sequence[Result]
    """The timings, as `Context.measure` and `Context.record` give them."""
    findings: Sequence[Finding] = ()
    """What the scenario concludes from them."""
    _: KW_ONLY
    skipped: Sequence[Skip] = ()
    warnings: Sequence[str] = ()
    """Sentences to add to the report's warnings."""


@dataclass(frozen=True)
class Context:
    """What a scenario is given: the model, valid inputs for it, and methods to time calls.

    Only the members in the API reference are for plugins.
    """

    target: BenchTarget
    coarse_target: BenchTarget | None
    mix: Mix
    settings: Settings
    """Its `iterations`, `warmup` and `rates` are those flags, or None where they were not given."""
    seed: int
    """--seed, or its default."""
    workload: Workload
    budget: Budget
    scenario: str
    on_progress: Callable[[float], None]
    """Shows progress, from 0 to 1."""
    keep_if_stopped: Callable[[Callable[[], Outcome]], None]
    deadline: float = math.inf
    """By `perf_counter`, when a scenario that was not asked for should have ended."""

    @property
    def session(self) -> Session:
        """The model, opened as the flags ask. The benchmark closes it."""
        return self.target.session

    @property
    def pool(self) -> Pool:
        """The model as a pool. The benchmark closes it.

        Raises:
            OptionsError: No pool was opened. Give the Scenario `serves=True`.
        """
        if self.target.pool is None:
            raise OptionsError(f"The {self.scenario} scenario has no pool. It needs serves=True.")
        return self.target.pool

    @property
    def callers(self) -> int:
        """--callers, or its default."""
        return self.target.callers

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
            excess = self.budget.excess_time(items_per_round, self.target.callers, self.deadline)
        with or_not_applicable("the model fails on more than one item per call"):
            excess = excess or self.budget.excess_memory(items, asked_for=asked_for)
        if excess:
            raise NotApplicable(excess if asked_for else f"{excess}; {flag} runs it anyway")

    def feeds(self, items: int | None = None) -> Feeds:
        """Make inputs that the model accepts.

        Args:
            items: The batch size. By default, the one that the input flags give.

        Returns:
            A value for each input, by name.

        Raises:
            NotApplicable: The model cannot run on that many items.
        """
        if items in (None, self.workload.items):
            return self.workload.feeds()
        with or_not_applicable(f"the model fails on {items} items per call"):
            feeds = self.workload.feeds(items)
            self.target.run(feeds)
        return feeds

    def requests(self) -> Sequence[Feeds]:
        """Make the feeds of many different requests, in each of the shapes that --dim lists."""
        return self.mix.requests()

    def measure(self, cases: Sequence[Case]) -> list[Result]:
        """Time the cases in alternating rounds, following --iterations, --warmup and --callers.

        Args:
            cases: The calls to time. With several callers, each must be thread-safe.

        Returns:
            A Result for each case, in order.

        Example:
            feeds = context.feeds()
            [result] = context.measure([Case("run", 1, lambda: context.session.run(feeds))])
        """

        def results(timings: Sequence[Sequence[Round]]) -> list[Result]:
            return [
                summarize(self.scenario, case.name, case.path, case.items, rounds)
                for case, rounds in zip(cases, timings, strict=True)
            ]

        def on_round(done: float, timings: Sequence[Sequence[Round]]) -> None:
            self.keep_if_stopped(lambda: Outcome(results(timings)))
            self.on_progress(done)

        return results(
            time_in_turn(
                [case.call for case in cases],
                iterations=self.settings.iterations,
                warmup=self.settings.warmup,
                callers=self.target.callers,
                on_round=on_round,
                deadline=self.deadline,
            )
        )

    def record(
        self,
        case: str,
        samples_ms: Sequence[float],
        wall_ms: float,
        *,
        items: int = 1,
        path: str = END_TO_END,
    ) -> Result:
        """Summarise calls that the scenario timed itself.

        Args:
            case: The row's name in the report.
            samples_ms: The latency of each call.
            wall_ms: The time that all the calls took together, which gives the throughput.
            items: How many items one call handles.
            path: What the time covers.

        Returns:
            The Result to put in the Outcome.

        Raises:
            NotApplicable: There are no samples.
        """
        if not len(samples_ms):
            raise NotApplicable(f"{case} has no samples")
        samples = tuple(map(float, samples_ms))
        return summarize(self.scenario, case, path, items, [Round(samples, wall_ms)])


@dataclass(frozen=True)
class Scenario:
    """A way to measure a model, which a plugin returns from `ortkit_scenarios`.

    Raises:
        OptionsError: The name has a character that is not allowed.

    Example:
        def run(context):
            feeds = context.feeds()
            return Outcome(context.measure([Case("run", 1, lambda: context.session.run(feeds))]))

        scenario = Scenario("plain", run)
    """

    name: str
    """What --scenario takes, made of a-z, 0-9, '-' and '_'."""
    run: Callable[[Context], Outcome]
    """Takes the measurements, or raises NotApplicable with the reason why it cannot."""
    _: KW_ONLY
    serves: bool = False
    """Whether it gets a pool and runs once on all shapes together. Otherwise, once for each."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9_-]+", self.name):
            raise OptionsError(
                f"A scenario cannot be named {self.name!r}. Use a-z, 0-9, '-' and '_'."
            )


@contextmanager
def or_not_applicable(reason: str) -> Iterator[None]:
    """Turn the model's refusal of an input or a run into NotApplicable."""
    try:
        yield
    except (InputError, RunError) as error:
        quote = " ".join(str(error).split()).rstrip(".")
        if len(quote) > _LONGEST_QUOTE:
            quote = f"{quote[:_LONGEST_QUOTE]}..."
        raise NotApplicable(f"{reason}: {quote}") from error
