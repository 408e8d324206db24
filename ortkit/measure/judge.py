"""The one judge of whether another version of a model answers as the original does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from ortkit.accuracy.tolerance import ROUNDING, Tolerance, differing
from ortkit.measure.classes import find_origin
from ortkit.measure.limits import Limits, breaches, excess
from ortkit.measure.outputs import Output
from ortkit.measure.summary import OutputSummary, Summary
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph
from ortkit.samples.padding import Padding

_Values = Mapping[str, Any]
_FIRST_LOOKED_AT = 8
_FEWEST_TO_GIVE_UP = 16  # so that they stand for the weight of the rest
_CLEARLY = 1 + 1e-6  # beyond a limit by more than rounding
_FEWEST_REPEATS, _MOST_REPEATS = 3, 8  # a random label may well come up twice


class Answer(NamedTuple):
    outputs: _Values
    padding: Sequence[Padding] = ()


@dataclass(frozen=True)
class Standard:
    """What is asked of another version."""

    given: Limits = Limits()  # noqa: RUF009 - it is frozen
    """The user's limits."""
    has_defaults: bool = False
    """Whether an output gets the default limits, unless `given` has others in their place."""
    is_exact: bool = False
    """Whether outputs may differ only by rounding."""
    rounding: Tolerance = ROUNDING


def describe_outputs(
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    graph: Graph | None = None,
    config: _Values | None = None,
) -> dict[str, Output]:
    """A model's outputs, before any answer has been studied. `config` is its config.json."""
    return {
        name: Output(name, spec, find_origin(graph, name, config or {}), list(inputs.values()))
        for name, spec in outputs.items()
    }


class Judge:
    """Studies the original's answers, and then holds summaries of other versions to a standard.

    Args:
        state: The outputs that each version feeds back to itself between samples.
    """

    def __init__(
        self, outputs: Mapping[str, Output], standard: Standard, state: Collection[str] = ()
    ) -> None:
        self.outputs, self.standard = outputs, standard
        self.state = frozenset(state if outputs.keys() - set(state) else ())
        self.samples = 0

    def study(self, answers: Iterable[Answer]) -> None:
        """More answers may follow, but each must be studied before it is added to a summary."""
        answers = iter(answers)
        first = list(islice(answers, _FIRST_LOOKED_AT))
        for name, output in self.outputs.items():
            output.classify([each.outputs[name] for each in first])
        for values, padding in chain(first, answers):
            self.samples += 1
            for name, output in self.outputs.items():
                output.classify([values[name]])  # in case it has been empty so far
                output.study(values[name], padding)

    def holding_to(self, standard: Standard) -> Judge:
        """This judge, with another standard."""
        other = copy(self)
        other.standard = standard
        return other

    def summary(self) -> Summary:
        return Summary(self.outputs, self.standard.rounding)

    @property
    def classified(self) -> list[str]:
        """The outputs that look like classes, or if none does, all that could be read as such."""
        able = [name for name, each in self.outputs.items() if each.may_have_classes]
        able = [name for name in able if name not in self.state]
        return [name for name in able if self.outputs[name].has_classes] or able

    @property
    def limits(self) -> dict[str, Limits]:
        given, classified, limits = self.standard.given, self.classified, {}
        has_varied = any(self.outputs[name].acts_as_classes for name in classified)
        for name, output in self.outputs.items():
            own = given if name in classified else replace(given, min_agreement=None)
            if not output.has_classes or name in self.state:
                own = replace(own, min_kept=None)
            # Beside real classes, scores with one winner may be numbers, whose "class" never moves.
            is_doubtful = has_varied and output.scores is not None and not output.acts_as_classes
            is_replaced = own.min_agreement is not None and not is_doubtful
            if self.standard.has_defaults and own.min_cosine is None and not is_replaced:
                own = own.with_defaults(output, is_state=name in self.state)
            limits[name] = own
        return limits

    @property
    def samples_needed(self) -> int:
        """How many samples like those that were studied it takes to support the limits."""
        needs = (e.samples_needed(self.outputs[n], self.samples) for n, e in self.limits.items())
        return max(needs, default=0)

    def failures(self, summary: Summary, *, for_new_data: bool = False) -> list[str]:
        """A sentence for each limit that an output breaks.

        With `for_new_data`, also for each that new samples of the same kind may break.
        """
        found: list[str] = []
        for name, limits in self.limits.items():
            output = summary.outputs[name]
            phrases = list(breaches(limits, output, for_new_data=for_new_data))
            if self.standard.is_exact and output.differing and not phrases:
                phrases.append(_beyond_rounding(output))
            count = f" ({output.samples:,} samples judged)" * (output.samples > 1)
            found += (f"Output {name!r} {phrase}{count}." for phrase in phrases)
        return found

    def excess(self, summary: Summary, share: float = 1) -> float:
        """The squared error on new data, over what the limits allow. See `limits.excess`."""
        found = (excess(each, summary.outputs[name], share) for name, each in self.limits.items())
        return max(found, default=0)

    def cannot_pass(self, summary: Summary) -> bool:
        """Whether a limit would be broken even if the studied samples that are left were exact."""
        count = summary.samples
        is_enough = _FEWEST_TO_GIVE_UP <= count < self.samples
        return is_enough and self.excess(summary, count / self.samples) > _CLEARLY


def _beyond_rounding(output: OutputSummary) -> str:
    share, worst = output.share_of_largest, output.worst[0]
    if worst.note or share.value is None:
        return f"differs at {worst.label}: {worst.note or 'by more than rounding'}"
    return f"differs at {share.at}, by {share.value:.2g} of the largest value"


def random_outputs(
    run: Callable[[_Values], _Values], examples: Sequence[tuple[_Values, _Values]]
) -> frozenset[str]:
    """The outputs that change from run to run. An example is feeds, and what they gave before."""
    repeats = max(_FEWEST_REPEATS, min(len(examples), _MOST_REPEATS))
    again = islice(cycle(examples), repeats)
    return frozenset(name for feeds, outputs in again for name in differing(outputs, run(feeds)))
