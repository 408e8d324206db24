"""Judging an encoder and its decoder together, by the decoder's scores on real steps.

The original decodes each sample once. Every version is then fed those same tokens, so that its
scores can be compared with the original's at each step.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import median_high
from time import perf_counter
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import numpy as np

from ortkit._util.spool import Spool
from ortkit.accuracy.tolerance import ROUNDING, difference
from ortkit.errors import InputError, RunError
from ortkit.measure.answers import naming
from ortkit.measure.samples import Player, Sample, Values
from ortkit.optimize import speed
from ortkit.optimize.decoding import LOGITS, MOST_TOKENS, Decoder, Generation
from ortkit.optimize.goal import DEFAULT_BUDGET_S, OptimizeGoal
from ortkit.optimize.parts import Parts
from ortkit.optimize.requests import Requests
from ortkit.report.formats.optimize import Speedup
from ortkit.samples.companions import MODEL_SETTINGS, read_companion
from ortkit.session import Session, analysis_of, model_of

_Players: TypeAlias = Callable[[Session], Player]
_Context: TypeAlias = Callable[[Sample], Values]

_USUAL_SAMPLES = 132  # which support any of the usual limits
_FEWEST_SAMPLES, _FEWEST_CHOICES = 64, 300  # which support the default limits, with some to spare
_DECODING_SHARE = 1 / 8  # of the budget. The rest of the search takes several times as long
_LARGEST_BATCH = 16
# The most bytes of the encoder's outputs in one batch. The decoder's cache takes many times more.
_BATCH_BYTES = 10 << 20
_ONE_WHOLE_IN, _TIMING_S = 4, 6


def most_samples(budget_s: float) -> int:
    """Each is dozens of runs in every trial, and gives as many decisions to judge."""
    return math.ceil(_USUAL_SAMPLES * max(1, budget_s / DEFAULT_BUDGET_S))


@dataclass(frozen=True)
class _Decoded(Sample):
    """Its one step is the encoder's feeds."""

    number: int = 0
    tokens: Sequence[int] = ()
    """Those that the decoder was fed."""


class Pipeline:
    """The original encoder and decoder, and what they made of the samples."""

    def __init__(self, parts: Parts, links: Mapping[str, str] | None, stack: ExitStack) -> None:
        encoder, decoder = parts.originals.values()
        self._encoder, self._decoder, self.feeding = encoder, decoder, Decoder(decoder, links)
        self.rules = Generation(
            *(read_companion(parts.export.main, name) or {} for name in MODEL_SETTINGS)
        )
        self._encoders_share = 0.0
        """Of the time, in quarters. It gets as much of the budget and of the accuracy to lose."""
        self.takes_whole_texts = False
        """Whether one run of the decoder on a whole text gives the scores that its steps do."""
        self._spools = stack
        self._samples = stack.enter_context(closing(Spool[Sample]()))
        self._original_context = self._remembered(encoder)

    def decode(
        self, requests: Requests, goal: OptimizeGoal, progress: Callable[[float], object]
    ) -> Requests:
        """From the encoder's requests to those that a Gate judges the decoder's scores on.

        They are taken at random, so that a slow model can stop early and have a fair selection.
        """
        spool, lengths = requests.spool, list[int]()
        order = random.Random(0).sample(range(len(spool)), len(spool))
        rows = _rows(spool[index] for index in order)
        most, size = most_samples(goal.budget_s), 1
        until = perf_counter() + goal.budget_s * _DECODING_SHARE
        progress(0)
        while batch := list(islice(rows, min(size, most - len(lengths)))):
            contexts = [naming(sample, self._original_context) for sample in batch]
            texts = self.feeding.generate(self._decoder, contexts, self.rules)
            for sample, tokens in zip(batch, texts, strict=True):
                self._samples.append(replace(sample, tokens=tokens[:-1]))
                lengths.append(len(tokens) - 1)
            progress(len(lengths) / max(len(spool), len(lengths)))
            row_bytes = sum(each.nbytes for each in contexts[0].values())
            size = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _LARGEST_BATCH)
            choices = sum(lengths) - len(lengths) * len(self.rules.forced)
            has_enough = len(lengths) >= _FEWEST_SAMPLES and choices >= _FEWEST_CHOICES
            if has_enough and not goal.limits and perf_counter() > until:
                break
        self._study(self._samples[lengths.index(median_high(lengths))])
        is_cut = next(rows, None) is not None
        which = f"{len(lengths):,} of them" if is_cut else "them"
        remark = (
            f"The original decoded {which} greedily, in "
            f"{sum(lengths):,} steps in all and at most {MOST_TOKENS} for each."
        )
        return replace(
            requests,
            spool=self._samples,
            streams=[(index,) for index in range(len(self._samples))],
            description=f"{requests.description} {remark}",
            is_cut_by_budget=is_cut or requests.is_cut_by_budget,
            timed=f"a whole sample, with {median_high(lengths)} tokens decoded",
            outputs=[LOGITS],
            are_decoded=True,
            player=partial(_Decoding, self, self._original_context, 1),
        )

    def next_part(self, encoder: Session | None = None) -> tuple[str, _Players, float]:
        """The encoder, or the decoder after an `encoder`: its name, its players and its share."""
        if encoder is None:
            return "encoder", partial(_Encoding, self, self._decoder), self._encoders_share
        is_original = encoder is self._encoder
        context = self._original_context if is_original else self._remembered(encoder)
        return "decoder", partial(_Decoding, self, context, _ONE_WHOLE_IN), 1

    def speedup(self, encoder: Session, decoder: Session) -> Speedup:
        """Over the originals, for all the runs of one translation or transcript."""
        sample = self._typical

        def whole(encoder: Session, decoder: Session) -> Session:
            def run(_: Values) -> None:
                for _step in self.steps(decoder, self.context(encoder, sample), sample):
                    pass

            return cast("Session", SimpleNamespace(run=run))

        before, after = whole(self._encoder, self._decoder), whole(encoder, decoder)
        return speed.measure(before, after, [{}], _TIMING_S)

    def context(self, encoder: Session, sample: Sample) -> Values:
        return self.feeding.context(sample.steps[0], encoder.run(sample.steps[0]))

    def steps(
        self, decoder: Session, context: Values, sample: Sample, first: int | None = None
    ) -> Iterator[tuple[Values, Values]]:
        """A run of the prompt or of the `first` tokens, and then of each of the other tokens."""
        tokens = _decoded(sample).tokens
        first = min(first or self.rules.prompt_length, len(tokens))
        return self.feeding.steps(decoder, context, tokens, range(first, len(tokens) + 1))

    def scores(self, decoder: Session, context: Values, sample: Sample, first: int | None) -> Any:
        """Those of every position where there was a token to choose."""
        runs = self.steps(decoder, context, sample, first)
        scores = np.concatenate([outputs[LOGITS] for _, outputs in runs], axis=1)
        forced = self.rules.forced
        return scores[:, [len(forced.get(n + 1, ())) != 1 for n in range(scores.shape[1])]]

    def _study(self, typical: Sample) -> None:
        """Learns from the sample with the median number of tokens."""
        self._typical, started = typical, perf_counter()
        context, encoded = self.context(self._encoder, typical), perf_counter()
        scores = partial(self.scores, self._decoder, context, typical)
        in_steps = scores(None)
        share = (encoded - started) / (perf_counter() - started)
        self._encoders_share = min(max(round(4 * share), 1), 3) / 4
        rounding = ROUNDING.at(
            model_of(self._decoder).config.precision, analysis_of(self._decoder).precision
        )
        with suppress(InputError, RunError):
            self.takes_whole_texts = not difference(in_steps, scores(MOST_TOKENS), rounding)
        self.takes_whole_texts |= not self.feeding.has_cache

    def _remembered(self, encoder: Session) -> _Context:
        """The encoder runs once for each sample, and its outputs are kept on disk."""
        kept, places = self._spools.enter_context(closing(Spool[Values]())), dict[int, int]()

        def context(sample: Sample) -> Values:
            if (number := _decoded(sample).number) not in places:
                places[number] = kept.append(self.context(encoder, sample))
            return kept[places[number]]

        return context


def _decoded(sample: Sample) -> _Decoded:
    assert isinstance(sample, _Decoded)
    return sample


def _rows(samples: Iterable[Sample]) -> Iterator[_Decoded]:
    """Each row of a batch is a sample of its own, since each ends at a different step."""
    numbers = itertools.count()
    for sample in samples:
        [feeds] = sample.steps
        count = max(len(each) for each in feeds.values() if np.ndim(each))
        for row in range(count):
            own = {
                n: v[row : row + 1] if np.shape(v)[:1] == (count,) else v for n, v in feeds.items()
            }
            label = sample.label + f", row {row + 1}" * (count > 1)
            yield _Decoded(label, [own], number=next(numbers))


class _Decoding(Player):
    """A version of the decoder.

    A loader may also run it on a whole text with no cache, which takes other nodes. So it is
    calibrated both ways, and one sample in `one_whole_in` is judged on such a run.
    """

    def __init__(
        self, pipeline: Pipeline, context: _Context, one_whole_in: int, decoder: Session
    ) -> None:
        super().__init__(decoder.run)
        self._pipeline, self._decoder = pipeline, decoder
        self._context, self._one_whole_in = context, one_whole_in

    def steps(self, sample: Sample) -> Iterator[tuple[Values, Values]]:
        pipeline, context = self._pipeline, self._context(sample)
        if pipeline.feeding.has_cache:
            yield from pipeline.steps(self._decoder, context, sample)
        if pipeline.takes_whole_texts:
            yield from pipeline.steps(self._decoder, context, sample, MOST_TOKENS)

    def last_feeds(self, sample: Sample) -> Values:
        """Those of a step in the middle of the text."""
        pipeline = self._pipeline
        first = len(_decoded(sample).tokens) // 2 * pipeline.takes_whole_texts
        runs = pipeline.steps(self._decoder, self._context(sample), sample, first)
        return list(islice(runs, 2))[-1][0]

    def answer(self, sample: Sample) -> dict[str, Any]:
        pipeline = self._pipeline
        is_due = not (pipeline.feeding.has_cache and _decoded(sample).number % self._one_whole_in)
        first = MOST_TOKENS if is_due and pipeline.takes_whole_texts else None
        return {LOGITS: pipeline.scores(self._decoder, self._context(sample), sample, first)}


class _Encoding(Player):
    """A version of the encoder. The original decoder scores its whole text in one run."""

    def __init__(self, pipeline: Pipeline, decoder: Session, encoder: Session) -> None:
        super().__init__(encoder.run)
        self._decoding = _Decoding(pipeline, partial(pipeline.context, encoder), 1, decoder)

    def last_feeds(self, sample: Sample) -> Values:
        return sample.steps[0]

    def answer(self, sample: Sample) -> dict[str, Any]:
        return self._decoding.answer(sample)
