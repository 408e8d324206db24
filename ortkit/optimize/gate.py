"""Putting versions of the model before the judge, on samples that calibration has not seen."""

from __future__ import annotations

import math
import pickle
import random
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, islice

from ortkit._util.text import format_names
from ortkit.accuracy.tolerance import ROUNDING
from ortkit.errors import LimitError, OptionsError
from ortkit.measure.answers import Answers, Stream, naming
from ortkit.measure.judge import Answer, Judge, Standard, describe_outputs, random_outputs
from ortkit.measure.limits import DEFAULT_MIN_KEPT, Limits
from ortkit.measure.metric import Metric, MetricResult
from ortkit.measure.samples import Player, Values
from ortkit.measure.summary import Summary
from ortkit.model.graph import Graph
from ortkit.optimize.requests import Requests
from ortkit.session import Session, analysis_of, model_of

_CALIBRATION_SHARE, _MOST_FOR_CALIBRATION, _ENOUGH_FOR_CALIBRATION = 1 / 3, 256, 32
_ENOUGH_LARGE_ANSWERS = 300
_ENOUGH_CALIBRATION_BYTES, _MOST_TIMED_BYTES = 16 << 20, 256 << 20
_MOST_TIMED, _SAMPLES_BETWEEN_LOOKS = 32, 4


@dataclass(frozen=True)
class Judgement:
    summary: Summary
    failure: str | None
    """A sentence on the first limit that it breaks, or that new samples may."""
    metric: MetricResult | None = None
    refuses: bool = False
    """Whether a sample was beyond the range that it was calibrated for."""
    excess: float = math.inf
    """Its squared error over what the limits allow. It is above 1 just if there is a `failure`."""
    is_whole: bool = True
    """False if judging stopped early, since it could no longer pass."""


class Gate:
    """Divides the samples between calibration and judging, and has the judge study the original.

    Where the samples cannot support the limits, only rounding is allowed: see `why_only_exact`.
    """

    def __init__(
        self,
        original: Session,
        graph: Graph,
        requests: Requests,
        limits: Limits,
        metric: Metric | None,
        *,
        calibrates: bool,
    ) -> None:
        self._requests, self._metric, self._player = requests, metric, requests.player
        self._answers = Answers(self._player(original), requests.spool)
        self._refused = list[Stream]()
        # At random, since files are often sorted.
        self.calibration = random.Random(0).sample(requests.streams, len(requests.streams))
        self.judged = list[Stream]()
        # A folder's parts are timed by gates of their own.
        self.timed = self._timed_feeds(original, 2 if requests.are_decoded else _MOST_TIMED)
        """Whole feeds. Those of a decoder are single tokens, which is where its time goes."""
        changing = random_outputs(original.run, [(e, original.run(e)) for e in self.timed[:2]])
        judged = requests.outputs or original.outputs
        steady = {name: original.outputs[name] for name in judged if name not in changing}
        standard = Standard(
            replace(limits, min_kept=None) if metric else limits,
            has_defaults=metric is None,
            rounding=ROUNDING.at(
                model_of(original).config.precision, analysis_of(original).precision
            ),
        )
        outputs = describe_outputs(original.inputs, steady, graph, requests.config)
        self.judge = Judge(outputs, standard, [link.output for link in requests.links])
        self._study(calibrates=calibrates and requests.are_real)
        if limits.min_agreement is not None and steady and not self.judge.classified:
            raise OptionsError("No output has classes for --min-agreement. Use --min-cosine.")
        self.why_only_exact = self._why_only_exact(changing, calibrates=calibrates)
        if self.why_only_exact:
            self.judge.standard = replace(standard, has_defaults=False, is_exact=True)
        self._original_score = metric.of_original(original) if metric else 0

    def for_part(
        self,
        original: Session,
        player: Callable[[Session], Player],
        metric: Metric | None,
        share: float = 1,
    ) -> Gate:
        """This gate for one model of several, which may lose `share` of the accuracy allowed."""

        def raised(least: float) -> float:
            return round(1 - (1 - least) * share, 6)

        part, standard = copy(self), self.judge.standard
        given = standard.given
        if standard.has_defaults and not replace(given, tolerance=None):
            given = replace(given, min_kept=DEFAULT_MIN_KEPT)
        shares = {n: raised(v) for n, v in vars(given).items() if n[:4] == "min_" and v is not None}
        part.judge = self.judge.holding_to(replace(standard, given=replace(given, **shares)))
        part._player, part._metric, part._refused = player, metric, []  # noqa: SLF001
        part.timed = part._timed_feeds(original)  # noqa: SLF001
        if metric:
            metric.min_kept = raised(metric.min_kept)
        return part

    def check(
        self, session: Session, progress: Callable[[float], object], *, may_stop: bool = False
    ) -> Judgement:
        """A version passes only on every judged sample. With `may_stop`, it may fail on fewer."""
        judge, summary, player = self.judge, self.judge.summary(), self._player(session)
        try:
            for sample, answer in chain.from_iterable(map(self._answers.of, self.judged)):
                actual = naming(sample, player.answer)
                summary.add(sample.label, answer.outputs, actual, answer.padding)
                progress(summary.samples / judge.samples)
                is_due = may_stop and not summary.samples % _SAMPLES_BETWEEN_LOOKS
                if is_due and judge.cannot_pass(summary):
                    break
        except LimitError as refusal:  # a guard of the version's own, since the original ran
            return Judgement(judge.summary(), str(refusal), refuses=True)
        failures, metric = judge.failures(summary, for_new_data=not self.why_only_exact), None
        excess, is_whole = judge.excess(summary), summary.samples == judge.samples
        try:
            if self._metric and is_whole:
                metric = self._metric.compare(self._original_score, session)
                excess = max(excess, (1 - metric.kept) / max(1 - metric.min_kept, 1e-12))
        except (LimitError, OptionsError) as error:  # it scored the original, so the fault is here
            return Judgement(summary, str(error))
        if failure := next(iter(failures), metric.failure if metric else None):
            return Judgement(
                summary, failure, metric, False, excess if excess > 1 else math.inf, is_whole
            )
        return Judgement(summary, None, metric, excess=min(excess, 1))

    def calibrate(self, session: Session) -> Iterator[Values]:
        """The outputs of each run on the calibration samples."""
        player = self._player(session)
        for index in chain(*self.calibration, *self._refused):
            yield from (outputs for _, outputs in player.steps(self._requests.spool[index]))

    def first_runs(self, session: Session) -> Iterator[tuple[Values, Values]]:
        """The feeds and outputs of each run that a sample takes."""
        return self._player(session).steps(self._requests.spool[self.judged[0][0]])

    def calibrate_on_refused(self, session: Session) -> None:
        """Adds to calibration the judged samples that are beyond this version's range."""
        player, spool = self._player(session), self._requests.spool
        for stream in self.judged:
            try:
                for index in stream:
                    player.answer(spool[index])
            except LimitError:
                self._refused.append(stream)

    def close(self) -> None:
        self._answers.close()

    def _timed_feeds(self, original: Session, most: int = _MOST_TIMED) -> list[Values]:
        player, spool = self._player(original), self._requests.spool
        streams, feeds, size = [*self.judged, *reversed(self.calibration)], [], 0
        for index in islice(chain.from_iterable(streams), most):
            feeds.append(naming(spool[index], player.last_feeds))
            if (size := size + len(pickle.dumps(feeds[-1]))) > _MOST_TIMED_BYTES:
                break
        return feeds

    def _study(self, *, calibrates: bool) -> None:
        """Moves streams from calibration to judging: two thirds, or more if the limits need it."""
        judge, left = self.judge, len(self._requests.spool)
        # An image or a decoded text shows each layer so many rows that a few of them are enough.
        requests = self._requests
        enough = (
            0 if requests.are_decoded else _ENOUGH_CALIBRATION_BYTES * left // requests.spool.size
        )
        most = min(max(enough, _ENOUGH_FOR_CALIBRATION), _MOST_FOR_CALIBRATION)
        usual = min(round(left * _CALIBRATION_SHARE), most) * calibrates

        def answers(kept: int, is_enough: Callable[[], bool]) -> Iterator[Answer]:
            nonlocal left
            while self.calibration and not is_enough():
                if self.judged and left - len(self.calibration[-1]) < kept:
                    break
                self.judged.append(stream := self.calibration.pop())
                left -= len(stream)
                yield from (answer for _, answer in self._answers.of(stream))

        judge.study(
            answers(usual, lambda: self._answers.is_full and judge.samples >= _ENOUGH_LARGE_ANSWERS)
        )
        judge.study(
            answers(
                min(usual, _ENOUGH_FOR_CALIBRATION), lambda: judge.samples >= judge.samples_needed
            )
        )
        while self.calibration and left - len(self.calibration[-1]) >= usual:
            left -= len(self.calibration.pop())

    def _why_only_exact(self, changing: frozenset[str], *, calibrates: bool) -> str | None:
        has_limits = self._metric is None or bool(self.judge.standard.given)
        if has_limits and not self._requests.are_real:
            return "There are no samples to judge on. Give some with --inputs."
        if has_limits and changing:
            names = format_names(sorted(changing))
            return (
                f"The random output {names} cannot be compared with the original's. Give "
                "samples that turn the model's noise off, or judge it by your own --metric."
            )
        if (needed := self.judge.samples_needed) <= self.judge.samples:
            return None
        total = needed + min(-(-needed // 2), _ENOUGH_FOR_CALIBRATION) * calibrates
        return (
            f"The limits need {needed:,} samples to judge on, and have only "
            f"{self.judge.samples:,}. Give at least {total:,} different samples in all."
            + self._requests.how_to_get_more
        )
