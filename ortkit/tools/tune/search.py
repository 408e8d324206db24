"""Changing one thing at a time, and keeping each change that beats the best so far."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import cast

from ortkit._util.json_values import plain
from ortkit._util.text import format_number
from ortkit._util.workers import TaskFailed
from ortkit.options import Options
from ortkit.report.formats.tune import Candidate, Status
from ortkit.timing.cpu_load import CpuLoad
from ortkit.tools.tune.candidate import LoadedCandidate, PairedTiming, SearchContext
from ortkit.tools.tune.space import Space, alters_arithmetic, describe_change, describe_difference

_MOST_TRIES = 2  # a change that lost may win on top of a later one
_FAR_SLOWER = 5
_RELIABLE_PROBE_MS = 100
_TIME_SHARES = 2  # most comparisons end early, which leaves their time to the close ones
_CONFIRMING_SHARE, _MOST_CONFIRMING_SHARE, _CONFIRMING_ROUNDS = 0.2, 0.5, 12


class Search:
    def __init__(
        self,
        context: SearchContext,
        space: Space,
        default: LoadedCandidate,
        progress: Callable[[str], None],
    ) -> None:
        self._context, self._space, self._progress = context, space, progress
        self._end = self._stop_by = context.deadline
        self._default = default
        self._bests = [default]
        self._seen = {default.options}
        # An estimate for the next candidate. The best's own start may have had to fill a cache.
        self._seconds_to_start = default.seconds_to_start
        self._tries: Counter[str] = Counter()
        self.cpu_load = CpuLoad()
        self._records: dict[LoadedCandidate, Candidate] = {}
        self._record(default, "default", speedup=1.0)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """Safe from any thread."""
        records = list(self._records.items())
        return tuple(replace(record, timings=loaded.timings) for loaded, record in records)

    @property
    def best_index(self) -> int:
        return list(self._records).index(self.best)

    @property
    def best(self) -> LoadedCandidate:
        return self._bests[-1]

    @property
    def untried(self) -> list[str]:
        return [name for name, _ in self._pending() if not self._tries[name]]

    def run(self) -> None:
        """Raises TaskFailed only if the default fails."""
        try:
            while pending := self._pending():
                self._stop_by = self._end - self._time_to_confirm()
                # Until there is something to confirm, stopping early would gain nothing.
                self._context.deadline = self._stop_by if self.best_index else self._end
                left = self._context.deadline - monotonic()
                if left < self._seconds_to_start:
                    return
                name, options = pending[0]
                self._tries[name] += 1
                self._progress(f"trying {name}")
                if not self._try(options, _TIME_SHARES * left / len(pending)):
                    self._tries[name] = _MOST_TRIES
        except TaskFailed as failure:
            if failure.status != "unfinished":
                raise

    def _pending(self) -> list[tuple[str, Options]]:
        changes = {
            describe_change(change): options
            for change, options in self._space.neighbours(self.best.options)
            if options not in self._seen
        }
        allowed = (item for item in changes.items() if self._tries[item[0]] < _MOST_TRIES)
        return sorted(allowed, key=lambda item: self._tries[item[0]])

    def _time_to_confirm(self) -> float:
        budget, sides = self._context.goal.budget_s, (self._default, self.best)
        pace = max(side.seconds_per_request for side in sides)
        round_s = pace * self._context.round_size(*sides)
        starts = self._default.seconds_to_start + self._seconds_to_start
        starts += len(sides) * self._context.workers.seconds_to_start
        needed = starts + _CONFIRMING_ROUNDS * round_s
        return min(max(needed, _CONFIRMING_SHARE * budget), _MOST_CONFIRMING_SHARE * budget)

    def _try(self, options: Options, seconds: float) -> bool:
        """Whether the candidate could be timed, so that its change may be tried again."""
        candidate = LoadedCandidate(self._context, options, self._space.callers)
        try:
            if self._prepare(candidate):
                self._compare(candidate, seconds)
        except TaskFailed as failure:
            if not self.best.has_failed:
                self._record(candidate, failure.status, with_advice(failure))
                return False
            self._record(candidate, "unfinished", "The candidate that it was compared with failed.")
            self._seen -= {options, candidate.options}
            self._replace_best(failure)
        finally:
            if candidate is not self.best:
                candidate.close()
        return True

    def _prepare(self, candidate: LoadedCandidate) -> bool:
        """False if what took effect has been tried already."""
        wanted, seen = candidate.options, set(self._seen)
        self._seen.add(wanted)
        candidate.load()
        for name, reason in candidate.unapplied.items():
            if name not in self._default.unapplied:
                candidate.options = wanted
                raise TaskFailed("inapplicable", f"{name} was not applied: {reason.rstrip('.')}.")
        if candidate.options in seen:
            return False
        self._seen.add(candidate.options)
        alters = alters_arithmetic(candidate.options, self._default.options)
        candidate.check(with_variations=alters)
        self._drop_if_far_slower(candidate)
        candidate.warm_up()
        _require_merging(candidate)
        return True

    def _drop_if_far_slower(self, candidate: LoadedCandidate) -> None:
        """A short probe mostly measures cold caches and waking threads, so it drops nothing."""
        for _ in range(2):  # a first run can be slow for once-only reasons
            probe_ms = candidate.probe()
            slowdown = candidate.seconds_per_request / self.best.seconds_per_request
            if slowdown < _FAR_SLOWER or probe_ms < _RELIABLE_PROBE_MS:
                return
        raise TaskFailed(
            "dropped", f"It took {slowdown:.0f} times as long as the best while warming up."
        )

    def _compare(self, candidate: LoadedCandidate, seconds: float) -> None:
        baseline = self.best
        paired = PairedTiming(self._context, baseline, candidate)
        # Fusing only removes work, but often less than a short timing on a noisy machine can show.
        fuses = candidate.options.fuse and not baseline.options.fuse
        with self.cpu_load.measuring():
            wins = paired.screen(min(monotonic() + seconds, self._stop_by), favoured=fuses)
        _require_merging(candidate)
        speedup = (self._records[baseline].speedup or 1) / paired.ratio().value
        timings = paired.timings()[1]
        over = f"Its p99 was {format_number(timings.p99_ms)} ms, over the limit."
        reason = None if self._context.goal.allows(timings) else over
        self._record(candidate, "kept" if wins else "dropped", reason, speedup)
        if wins or candidate.seconds_to_start < self._seconds_to_start:
            self._seconds_to_start = candidate.seconds_to_start
        if wins:
            self._bests.append(candidate)
            baseline.close()

    def _replace_best(self, failure: TaskFailed) -> None:
        """The best has failed: go back to the one before it."""
        while self.best_index and failure.status != "unfinished":
            failed, status = self._bests.pop(), cast("Status", failure.status)
            self._records[failed] = replace(
                self._records[failed], status=status, reason=str(failure)
            )
            failed.close()
            try:
                return self.best.start()
            except TaskFailed as next_failure:
                failure = next_failure
        raise failure

    def _record(
        self,
        loaded: LoadedCandidate,
        status: str,
        reason: str | None = None,
        speedup: float | None = None,
    ) -> None:
        self._records[loaded] = Candidate(
            label=describe_difference(loaded.options, self._default.options) or "default",
            against=self.best_index if self._records else None,
            change=describe_difference(loaded.options, self.best.options),
            options=plain(loaded.options),
            status=cast("Status", status),
            reason=reason,
            speedup=speedup,
        )


def with_advice(failure: TaskFailed) -> str:
    return f"{failure} Raise --budget." if failure.status == "unfinished" else str(failure)


def _require_merging(loaded: LoadedCandidate) -> None:
    if reason := loaded.solo_reason:
        raise TaskFailed("inapplicable", f"The pool would not merge requests: {reason}.")
