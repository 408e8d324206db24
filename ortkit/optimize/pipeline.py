"""Judging an encoder and its decoder together, by the decoder's scores on real steps.

The original decodes each sample once. Every version is then fed those same tokens, so that its
scores can be compared with the original's at each step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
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
from ortkit.optimize.export import Export
from ortkit.optimize.goal import DEFAULT_BUDGET_S
from ortkit.optimize.requests import Requests
from ortkit.report.formats.optimize import Speedup
from ortkit.samples.companions import MODEL_SETTINGS, read_companion
from ortkit.session import Session, analysis_of, model_of

_Context: TypeAlias = Callable[[Sample], Values]

_USUAL_SAMPLES = 132  # which support any of the usual limits
_ONE_WHOLE_IN, _TIMING_S = 4, 6


def most_samples(budget_s: float) -> int:
    """Each is dozens of runs in every trial, and gives as many decisions to judge."""
    return math.ceil(_USUAL_SAMPLES * max(1, budget_s / DEFAULT_BUDGET_S))


@dataclass(frozen=True)
class _Decoded(Sample):
    """Its one step is the encoder's feeds."""

    number: int = 0


class Pipeline:
    """The original encoder and decoder, and what they made of the samples."""

    def __init__(
        self, export: Export, encoder: Session, decoder: Session, links: Mapping[str, str] | None
    ) -> None:
        self._encoder, self._decoder, self.feeding = encoder, decoder, Decoder(decoder, links)
        self.rules = Generation(
            *(read_companion(export.main, name) or {} for name in MODEL_SETTINGS)
        )
        self.tokens: list[list[int]] = []
        """Those that the decoder was fed, for each sample."""
        self.encoders_share = 0.0
        """Of the time, in quarters. It gets as much of the budget and of the accuracy to lose."""
        self.takes_whole_texts = True
        """Whether one run of the decoder on a whole text gives the scores that its steps do."""
        self._spools = ExitStack()
        self._samples = self._spools.enter_context(closing(Spool[Sample]()))
        self._original_context = self._remembered(encoder)

    def decode(self, requests: Requests, progress: Callable[[float], object]) -> Requests:
        """From the encoder's requests to those that a Gate judges the decoder's scores on."""
        seconds = np.zeros(2)
        progress(0)
        for done, given in enumerate(requests.spool):
            for sample in _rows(given, len(self._samples)):
                started = perf_counter()
                context = naming(sample, self._original_context)
                encoded = perf_counter()
                self.tokens.append(self.feeding.generate(self._decoder, context, self.rules)[:-1])
                seconds += encoded - started, perf_counter() - encoded
                self._samples.append(sample)
            progress((done + 1) / len(requests.spool))
        self.encoders_share = float(np.clip(round(4 * seconds[0] / seconds.sum()), 1, 3) / 4)
        self.takes_whole_texts = not self.feeding.has_cache or self._whole_equals_steps()
        remark = (
            f"The original decoded them greedily, in {sum(map(len, self.tokens)):,} steps in all "
            f"and at most {MOST_TOKENS} for each."
        )
        remark += " A larger --budget allows more samples." * (
            len(requests.spool) >= _USUAL_SAMPLES
        )
        return replace(
            requests,
            spool=self._samples,
            streams=[(index,) for index in range(len(self._samples))],
            description=f"{requests.description} {remark}",
            timed=f"a whole sample, with {len(self.tokens_of(self._typical()))} tokens decoded",
            outputs=[LOGITS],
            are_decoded=True,
            player=partial(_Decoding, self, self._original_context, 1),
        )

    def encoder_player(self, encoder: Session) -> Player:
        return _Encoding(self, encoder, self._decoder)

    def decoder_players(self, encoder: Session) -> Callable[[Session], Player]:
        """For versions of the decoder that come after `encoder`."""
        is_original = encoder is self._encoder
        context = self._original_context if is_original else self._remembered(encoder)
        return partial(_Decoding, self, context, _ONE_WHOLE_IN)

    def speedup(self, encoder: Session, decoder: Session) -> Speedup:
        """Over the originals, for all the runs of one translation or transcript."""
        sample = self._typical()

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
        tokens = self.tokens_of(sample)
        first = min(first or self.rules.prompt_length, len(tokens))
        return self.feeding.steps(decoder, context, tokens, range(first, len(tokens) + 1))

    def scores(self, decoder: Session, context: Values, sample: Sample, first: int | None) -> Any:
        """Those of every position where there was a token to choose."""
        runs = self.steps(decoder, context, sample, first)
        scores = np.concatenate([outputs[LOGITS] for _, outputs in runs], axis=1)
        forced = self.rules.forced
        return scores[:, [len(forced.get(n + 1, ())) != 1 for n in range(scores.shape[1])]]

    def tokens_of(self, sample: Sample) -> Sequence[int]:
        assert isinstance(sample, _Decoded)
        return self.tokens[sample.number]

    def close(self) -> None:
        self._spools.close()

    def _whole_equals_steps(self) -> bool:
        sample = self._typical()
        scores = partial(self.scores, self._decoder, self._original_context(sample), sample)
        rounding = ROUNDING.at(
            model_of(self._decoder).config.precision, analysis_of(self._decoder).precision
        )
        with suppress(InputError, RunError):
            return not difference(scores(None), scores(MOST_TOKENS), rounding)
        return False

    def _typical(self) -> Sample:
        """The sample with the median number of tokens."""
        order = sorted(range(len(self.tokens)), key=lambda number: len(self.tokens[number]))
        return self._samples[order[len(order) // 2]]

    def _remembered(self, encoder: Session) -> _Context:
        """The encoder runs once for each sample, and its outputs are kept on disk."""
        kept, places = self._spools.enter_context(closing(Spool[Values]())), dict[int, int]()

        def context(sample: Sample) -> Values:
            assert isinstance(sample, _Decoded)
            if sample.number not in places:
                places[sample.number] = kept.append(self.context(encoder, sample))
            return kept[places[sample.number]]

        return context


def _rows(sample: Sample, number: int) -> Iterator[_Decoded]:
    """Each row of a batch is decoded by itself, since each ends at a different step."""
    [feeds] = sample.steps
    count = max(len(each) for each in feeds.values() if np.ndim(each))
    for row in range(count):
        own = {n: v[row : row + 1] if np.shape(v)[:1] == (count,) else v for n, v in feeds.items()}
        label = sample.label + f", row {row + 1}" * (count > 1)
        yield _Decoded(label, [own], number=number + row)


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
        first = len(pipeline.tokens_of(sample)) // 2 * pipeline.takes_whole_texts
        runs = pipeline.steps(self._decoder, self._context(sample), sample, first)
        return list(islice(runs, 2))[-1][0]

    def answer(self, sample: Sample) -> dict[str, Any]:
        assert isinstance(sample, _Decoded)
        pipeline = self._pipeline
        is_due = not (pipeline.feeding.has_cache and sample.number % self._one_whole_in)
        first = MOST_TOKENS if is_due and pipeline.takes_whole_texts else None
        return {LOGITS: pipeline.scores(self._decoder, self._context(sample), sample, first)}


class _Encoding(Player):
    """A version of the encoder. The original decoder scores its whole text in one run."""

    def __init__(self, pipeline: Pipeline, encoder: Session, decoder: Session) -> None:
        super().__init__(encoder.run)
        self._decoding = _Decoding(pipeline, partial(pipeline.context, encoder), 1, decoder)

    def last_feeds(self, sample: Sample) -> Values:
        return sample.steps[0]

    def answer(self, sample: Sample) -> dict[str, Any]:
        return self._decoding.answer(sample)
