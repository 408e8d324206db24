"""Changing one thing at a time, and keeping each change that beats the best so far."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic

from ortkit._util.json_values import plain
from ortkit._util.text import format_number
from ortkit.options import Options
from ortkit.report.formats.tune import Candidate, Status
from ortkit.tools.tune.contender import Contender, Track
from ortkit.tools.tune.labels import describe_change, describe_difference
from ortkit.tools.tune.race import HolderLost, Race
from ortkit.tools.tune.space import Space, alters_arithmetic
from ortkit.tools.tune.worker import CandidateFailed

_MOST_TRIES = 2  # a change that lost may win on top of a later one
_HOPELESS_PACE = 5
_CLOSE_RACE_SHARES = 2  # most races end early, which leaves their time to the close ones
_CONFIRMING_SHARE, _MOST_CONFIRMING_SHARE, _CONFIRMING_ROUNDS = 0.2, 0.5, 12


@dataclass(frozen=True)
class Leader:
    """A candidate that was the best for a time."""

    index: int
    contender: Contender
    speedup: float


class Search:
    def __init__(
        self, track: Track, space: Space, default: Contender, progress: Callable[[str], None]
    ) -> None:
        self._track, self._space, self._progress = track, space, progress
        self._end = self._stop_by = track.deadline
        self._default = default
        self._leaders = [Leader(0, default, 1.0)]
        self._seen = {default.options}
        # Of a candidate like the best. Its own first start may have filled a cache.
        self._seconds_to_start = default.seconds_to_start
        self._tries: Counter[str] = Counter()
        self.candidates: tuple[Candidate, ...] = ()
        """Replaced whole, so that another thread can read it."""
        self._record(default, "default", speedup=1.0)

    @property
    def best(self) -> Leader:
        return self._leaders[-1]

    @property
    def untried(self) -> list[str]:
        return [name for name, _ in self._pending() if not self._tries[name]]

    def run(self) -> None:
        """Raises CandidateFailed only if the default fails."""
        try:
            while pending := self._pending():
                self._stop_by = self._end - self._time_to_confirm()
                # Until there is something to confirm, stopping early would gain nothing.
                self._track.deadline = self._stop_by if self.best.index else self._end
                left = self._track.deadline - monotonic()
                if left < self._seconds_to_start:
                    return
                name, options = pending[0]
                self._tries[name] += 1
                self._progress(f"trying {name}")
                if not self._try(options, _CLOSE_RACE_SHARES * left / len(pending)):
                    self._tries[name] = _MOST_TRIES
        except CandidateFailed as unfit:
            if unfit.status != "unfinished":
                raise

    def _pending(self) -> list[tuple[str, Options]]:
        changes = {
            describe_change(change): options
            for change, options in self._space.neighbours(self.best.contender.options)
            if options not in self._seen
        }
        allowed = (item for item in changes.items() if self._tries[item[0]] < _MOST_TRIES)
        return sorted(allowed, key=lambda item: self._tries[item[0]])

    def _time_to_confirm(self) -> float:
        budget, sides = self._track.goal.budget_s, (self._default, self.best.contender)
        pace = max(side.seconds_per_request for side in sides)
        round_s = pace * self._track.round_size(pace, max(side.callers for side in sides))
        starts = self._default.seconds_to_start + self._seconds_to_start
        needed = (
            len(sides) * self._track.crew.seconds_to_hire + starts + _CONFIRMING_ROUNDS * round_s
        )
        return min(max(needed, _CONFIRMING_SHARE * budget), _MOST_CONFIRMING_SHARE * budget)

    def _try(self, options: Options, seconds: float) -> bool:
        """Whether the candidate was fit to race, so that its change may be tried again."""
        challenger = Contender(self._track, options, self._space.callers)
        try:
            if self._prepare(challenger):
                self._race(challenger, seconds)
        except CandidateFailed as unfit:
            self._record(challenger, unfit.status, str(unfit))
            if unfit.status == "unfinished":
                raise
            return False
        except HolderLost as lost:
            self._record(challenger, "unfinished", "The candidate that it was racing failed.")
            self._seen -= {options, challenger.options}
            self._replace_best(lost.unfit)
        finally:
            if challenger is not self.best.contender:
                challenger.leave()
        return True

    def _prepare(self, challenger: Contender) -> bool:
        """False if what took effect has been tried already."""
        wanted, seen = challenger.options, set(self._seen)
        self._seen.add(wanted)
        challenger.load()
        for name, reason in challenger.unapplied.items():
            if name not in self._default.unapplied:
                challenger.options = wanted
                raise CandidateFailed(
                    "inapplicable", f"{name} was not applied: {reason.rstrip('.')}."
                )
        if challenger.options in seen:
            return False
        self._seen.add(challenger.options)
        alters = alters_arithmetic(challenger.options, self._default.options)
        challenger.check(with_variations=alters)
        self._drop_if_hopeless(challenger)
        challenger.warm_up()
        _require_merging(challenger)
        return True

    def _drop_if_hopeless(self, challenger: Contender) -> None:
        for _ in range(2):  # a first run can be slow for once-only reasons
            challenger.try_pace()
            slowdown = challenger.seconds_per_request / self.best.contender.seconds_per_request
            if slowdown < _HOPELESS_PACE:
                return
        raise CandidateFailed(
            "dropped", f"It took {slowdown:.0f} times as long as the best while warming up."
        )

    def _race(self, challenger: Contender, seconds: float) -> None:
        holder = self.best
        race = Race(self._track, holder.contender, challenger)
        # Fusing only removes work, but often less than a short race on a noisy machine can show.
        fuses = challenger.options.fuse and not holder.contender.options.fuse
        wins = race.screen(min(monotonic() + seconds, self._stop_by), favoured=fuses)
        _require_merging(challenger)
        speedup, timings = holder.speedup / race.ratio().value, race.timings()[1]
        over = f"Its p99 was {format_number(timings.p99_ms)} ms, over the limit."
        reason = None if self._track.goal.allows(timings) else over
        self._record(challenger, "kept" if wins else "dropped", reason, speedup)
        self._amend(holder.index, timings=holder.contender.timings)
        self._seconds_to_start = min(self._seconds_to_start, challenger.seconds_to_start)
        if wins:
            self._seconds_to_start = challenger.seconds_to_start
            self._leaders.append(Leader(len(self.candidates) - 1, challenger, speedup))
            holder.contender.leave()

    def _replace_best(self, unfit: CandidateFailed) -> None:
        """Goes back to the leader before the one that failed."""
        while self.best.index and unfit.status != "unfinished":
            self._amend(self._leaders.pop().index, status=unfit.status, reason=str(unfit))
            before = self.best.contender
            again = Contender(self._track, before.options, before.callers)
            try:
                again.start()
            except CandidateFailed as also_unfit:
                unfit = also_unfit
            else:
                self._leaders[-1] = replace(self.best, contender=again)
                return
        raise unfit

    def _record(
        self,
        who: Contender,
        status: Status,
        reason: str | None = None,
        speedup: float | None = None,
    ) -> None:
        candidate = Candidate(
            label=describe_difference(who.options, self._default.options) or "default",
            against=self.best.index if self.candidates else None,
            change=describe_difference(who.options, self.best.contender.options),
            options=plain(who.options),
            status=status,
            reason=reason,
            timings=who.timings,
            speedup=speedup,
        )
        self.candidates += (candidate,)

    def _amend(self, index: int, **changes: object) -> None:
        amended = list(self.candidates)
        amended[index] = replace(amended[index], **changes)  # type: ignore[arg-type]
        self.candidates = tuple(amended)


def _require_merging(contender: Contender) -> None:
    if contender.options.batching and (reason := contender.why_not_merging()):
        raise CandidateFailed(
            "inapplicable", f"The pool would not merge requests: {reason.rstrip('.')}."
        )
