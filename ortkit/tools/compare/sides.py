"""One side of a live comparison, which is loaded for each round and closed after it.

So only one side has threads at any time, and none can spin while the other is timed. Differences
between loads, such as where the weights lie in memory, average out.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ortkit.bench.target import BenchTarget, Feeds, open_target
from ortkit.device.selection import AUTO
from ortkit.engine import Engine
from ortkit.errors import OrtkitError, ProviderError
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.formats.compare import Side
from ortkit.timing.rounds import Round, RunRound, split_calls, warm_up

# A machine's speed wanders, so short rounds pair best. But loading should not take all the time.
_SHORTEST_ROUND_MS, _LONGEST_ROUND_MS = 10, 1000
_STEADY_CALLS, _MOST_CALLS = 10, 100  # by each caller in a round
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_LOADING_MS = 6, 400, 10_000


@dataclass(frozen=True)
class SideSpec:
    letter: str
    label: str
    model: ModelSource
    options: Options

    @property
    def callers_to_fill(self) -> int:
        """How many callers it takes to keep every worker busy."""
        options = self.options
        workers = max(options.pool_size, len(options.devices or ()))
        return workers * (options.batching.max_batch if options.batching else 1)

    @contextmanager
    def loaded(self, engine: Engine, callers: int) -> Iterator[BenchTarget]:
        """Errors raised inside the block are prefixed with the side's name."""
        try:
            target = open_target(engine, self.model, self.options, callers)
            with target.pool or target.session:
                yield target
        except OrtkitError as error:
            error.args = (f"{self.letter} ({self.label}): {error}",)
            raise


class SideTimer:
    """Times one side. `target` is its first load, and `requests` has the feeds of each case."""

    def __init__(
        self,
        engine: Engine,
        run_round: RunRound,
        warmup: int | None,
        spec: SideSpec,
        target: BenchTarget,
        requests: Sequence[Sequence[Feeds]],
    ) -> None:
        self._engine, self._run_round, self._warmup = engine, run_round, warmup
        self.spec, self.callers, self.load_ms = spec, target.callers, target.load_ms
        self._requests, self._sent = requests, [0] * len(requests)
        self.paces_ms = [
            warm_up(run_round, target.sending(each), warmup or None, self.callers)
            for each in requests
        ]
        self._solo_reason = target.solo_reason()
        self.facts = Side(label=spec.label, **target.describe(spec.model))

    def time_cases(self, counts: Sequence[int]) -> list[Round]:
        """Load the side again, and time so many calls of each case."""
        with self.spec.loaded(self._engine, self.callers) as target:
            if target.session.provider != self.facts.provider:
                raise ProviderError(
                    f"It ran on {self.facts.provider} at first, and has now fallen back to "
                    f"{target.session.provider}. Name one provider to see why."
                )
            return [self._time_case(target, *each) for each in enumerate(counts)]

    def warnings(self) -> Iterator[str]:
        """Each is a sentence without its subject, the side's letter."""
        side, asked = self.facts, self.spec.options
        if side.fallbacks and asked.provider != AUTO:
            failed = " and ".join(side.fallbacks)
            yield f"fell back to {side.provider}, since {failed} could not run."
        if side.provider != "cpu" and (on_cpu := side.placement.get("cpu", 0)):
            yield f"ran {on_cpu:,} of {sum(side.placement.values()):,} nodes on the CPU."
        if side.device.software:
            yield "ran on a software adapter: its timings say nothing about a GPU."
        if self._solo_reason:
            yield f"does not merge requests: {self._solo_reason}."
        elif asked.batching and self.callers == 1:
            yield "has no requests to merge, with one caller. Raise --callers."

    def _time_case(self, target: BenchTarget, case: int, count: int) -> Round:
        """Both sides time the same requests in a round, however long either warms up."""
        requests, first = self._requests[case], self._sent[case]
        self._sent[case] += count
        warm_up(self._run_round, target.sending(requests, first), self._warmup, self.callers)
        if self._warmup is None and len(requests) > 1:  # a shape's first run is slower
            self._run_round(target.sending(requests, first), count)
        return self._run_round(target.sending(requests, first), count)


def split_iterations(iterations: int, load_ms: float, callers: int) -> list[int]:
    """The timed calls of each round, if --iterations was given."""
    waves = max(1, iterations // callers)
    affordable = int(_MOST_LOADING_MS / max(2 * load_ms, 1))
    useful = min(waves // _STEADY_CALLS, affordable, _MOST_ROUNDS)
    return split_calls(iterations, min(waves, max(_FEWEST_ROUNDS, useful - useful % 2)), callers)


def calls_in_a_round(pace_ms: float, load_ms: float, callers: int) -> int:
    """For a case whose calls take `pace_ms` of wall time each, if --iterations was not given."""
    wave_ms = max(pace_ms * callers, 1e-6)
    waves = max(max(_SHORTEST_ROUND_MS, load_ms) / wave_ms, _STEADY_CALLS if callers > 1 else 0)
    return max(1, int(min(waves, _LONGEST_ROUND_MS / wave_ms, _MOST_CALLS))) * callers
