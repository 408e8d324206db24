"""Whether a version of the model answers as the original does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from ortkit._util.spool import Spool
from ortkit.accuracy import metrics
from ortkit.accuracy.randomness import random_outputs
from ortkit.accuracy.summary import Summary, Thresholds, format_share
from ortkit.accuracy.tolerance import ROUNDING
from ortkit.errors import OptionsError
from ortkit.optimize.requests import Requests, run_original
from ortkit.samples.padding import real_values
from ortkit.session import Session, model_of

_DEFAULT_LIMIT = 0.99
_MARGIN = 0.75  # of the error that a limit allows
_FIRST_LOOKED_AT, _CHECK_EVERY, _PROBES, _WORST_PROBES = 8, 16, 12, 4
_MOST_ANSWER_BYTES = 1 << 30
_ENOUGH_FOR_A_WORST_CASE, _CONFIDENCE = 100, 0.95


class Judgement(NamedTuple):
    summary: Summary
    failure: str | None
    """A sentence on the first limit that it breaks."""
    has_margin: bool
    """Whether it is so far within the limits that new samples should be too."""


class Gate:
    """Holds each output to its limits. On generated requests, only rounding is allowed."""

    def __init__(self, original: Session, requests: Requests, thresholds: Thresholds) -> None:
        self._original, self._requests, self._judged = original, requests.spool, requests.judged
        self._answers, self._places = Spool[Mapping[str, Any]](), dict[int, int]()
        self._tolerance = ROUNDING.at(model_of(original).config.precision)
        self._worst: dict[int, None] = {}
        first = self._judged[:_FIRST_LOOKED_AT]
        self.random = random_outputs(
            original.run,
            [(self._requests[index].feeds, self._expected(index)) for index in first[:2]],
        )
        """The outputs that change from run to run, and so cannot be judged."""
        itself = Summary()
        for index in first:
            self._add(itself, index, self._expected(index))
        self.limits = _choose_limits(itself, thresholds if requests.are_real else None)
        self._scores = {name for name, each in itself.outputs.items() if each.is_class_scores}

    def judge(
        self, session: Session, progress: Callable[[float], object], *, is_picked: bool = False
    ) -> Judgement:
        """Stops once the rest of the samples cannot make up for a failure.

        A version that `is_picked` from many may pass by luck, so its agreement needs a margin too.
        """
        summary, count = Summary(self._tolerance), len(self._judged)
        indices = {}
        for index in self._judged:
            request = self._requests[index]
            indices[request.label] = index
            self._add(summary, index, session.run(request.feeds))
            progress(summary.samples / count)
            if summary.samples % _CHECK_EVERY == 0 and self._failure(
                summary, count / summary.samples
            ):
                break
        for output in summary.outputs.values():
            self._worst |= dict.fromkeys(indices[each.label] for each in output.worst)
        failure = self._failure(summary)
        is_close = self._failure(summary, _MARGIN if is_picked else 1, _MARGIN)
        return Judgement(summary, failure, has_margin=not (failure or is_close))

    def error(self, session: Session) -> float:
        """A measure for ranking layers, on a few samples and on those that have done worst.

        Unlike agreement it is continuous, and the errors of several layers roughly add up.
        Class scores count by their median error, since it is not the largest that changes a class.
        """
        errors = defaultdict(list)
        for index in dict.fromkeys([*list(self._worst)[:_WORST_PROBES], *self._judged[:_PROBES]]):
            actual = session.run(self._requests[index].feeds)
            for name, expected, real in self._outputs(index):
                pair = [expected, actual[name]]
                if name in self._scores and isinstance(expected, np.ndarray):
                    pair = [each - each.mean(-1, keepdims=True) for each in pair]  # as softmax does
                pair = pair if real is None else [each[real] for each in pair]
                errors[name].append(metrics.relative_error(*pair))
        return sum((median if name in self._scores else fmean)(e) for name, e in errors.items())

    def doubts(self) -> Iterator[str]:
        """What so few samples cannot show."""
        count, limits = len(self._judged), self.limits.values()
        samples = f"{count:,} sample{'s' * (count > 1)}"
        shown = (1 - _CONFIDENCE) ** (1 / count)  # by samples that all agree
        least = max((each.min_agreement or 0 for each in limits), default=0)
        if shown < least:
            yield (
                f"Agreement was judged on {samples}, too few to show {format_share(least)}: even "
                f"with no class changed, it may be as low as {format_share(shown)}. Give more."
            )
        has_worst_case = any(each.min_cosine or each.tolerance for each in limits)
        if has_worst_case and count < _ENOUGH_FOR_A_WORST_CASE:
            yield (
                f"The worst case was judged on {samples}, which is few: about 1 new sample in "
                f"{count + 1:,} will be worse than any of them. Give more."
            )

    def close(self) -> None:
        self._answers.close()

    def _expected(self, index: int) -> Mapping[str, Any]:
        if index in self._places:
            return self._answers[self._places[index]]
        answer = run_original(self._original, self._requests[index])
        if self._answers.size < _MOST_ANSWER_BYTES:
            self._places[index] = self._answers.append(answer)
        return answer

    def _outputs(self, index: int) -> Iterator[tuple[str, Any, Any]]:
        """Each output's name, its expected value, and where that is not padding."""
        padding = self._requests[index].padding
        for name, value in self._expected(index).items():
            if name not in self.random:
                yield name, value, real_values(value, value, self._original.outputs[name], padding)

    def _add(self, summary: Summary, index: int, actual: Mapping[str, Any]) -> None:
        summary.samples += 1
        label = self._requests[index].label
        for name, expected, real in self._outputs(index):
            if real is not None and real.shape != actual[name].shape:
                real = None
            summary.output(name).add(label, expected, actual[name], self._tolerance, real)

    def _failure(self, summary: Summary, changes: float = 1, errors: float = 1) -> str | None:
        """With the changed classes and the errors that the limits allow multiplied by these."""
        for name, output in summary.outputs.items():
            if not (limits := self.limits[name]) and output.differing:
                return f"Output {name!r} differs by more than rounding at {output.worst[0].label}."
            for phrase in _scaled(limits, changes, errors).broken_by(output, has_classes=True):
                return f"Output {name!r} {phrase}."
        return None


def _choose_limits(outputs: Summary, given: Thresholds | None) -> dict[str, Thresholds]:
    """Every output gets a limit: the default one, if those given do not apply to it."""
    if given is None:
        return dict.fromkeys(outputs.outputs, Thresholds())
    classified = {each.name for each in outputs.classified()}
    if given.min_agreement is not None and outputs.outputs and not classified:
        raise OptionsError("No output has classes for --min-agreement. Use --min-cosine.")
    limits = {}
    for name, output in outputs.outputs.items():
        own = given if name in classified else replace(given, min_agreement=None)
        if own.min_cosine is None and own.min_agreement is None:
            if output.has_classes:
                own = replace(own, min_agreement=_DEFAULT_LIMIT)
            else:
                own = replace(own, min_cosine=_DEFAULT_LIMIT)
        limits[name] = own
    return limits


def _scaled(limits: Thresholds, changes: float, errors: float) -> Thresholds:
    def moved(least: float | None, factor: float) -> float | None:
        return least if least is None or factor == 1 else max(0, 1 - (1 - least) * factor)

    tolerance = limits.tolerance and limits.tolerance * errors
    return Thresholds(
        tolerance, moved(limits.min_cosine, errors), moved(limits.min_agreement, changes)
    )
