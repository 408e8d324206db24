"""The original's answers to the samples that are judged, worked out once and kept on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ortkit._util.spool import Spool
from ortkit.errors import OrtkitError
from ortkit.measure.judge import Answer
from ortkit.measure.samples import Player, Sample, Values

Stream: TypeAlias = Sequence[int]
"""The indices of samples that run in order from an empty state. Most models have one in each."""

_MOST_BYTES = 2 << 30


class Answers:
    """Those beyond 2 GiB are not kept, and the original gives them again."""

    def __init__(self, original: Player, samples: Spool[Sample]) -> None:
        self._original, self._samples = original, samples
        self._kept, self._places = Spool[Values](), dict[int, int]()

    @property
    def is_full(self) -> bool:
        return self._kept.size > _MOST_BYTES

    def of(self, stream: Stream) -> Iterator[tuple[Sample, Answer]]:
        is_known, has_room = stream[-1] in self._places, not self.is_full
        for index in stream:
            sample = self._samples[index]
            if is_known:
                outputs = self._kept[self._places[index]]
            else:
                outputs = naming(sample, self._original.answer)
                if has_room:
                    self._places[index] = self._kept.append(outputs)
            yield sample, Answer(outputs, sample.padding)

    def close(self) -> None:
        self._kept.close()


def naming(sample: Sample, answer: Callable[[Sample], Values]) -> Values:
    """The sample's answer. An error says which sample caused it."""
    try:
        return answer(sample)
    except OrtkitError as error:
        error.args = (f"The model fails on {sample.label}: {error}",)
        raise
