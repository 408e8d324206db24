"""Lowering to int8, as a pass, in the form that the provider runs."""

from collections.abc import Mapping

from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.int8.qdq import as_pairs, ready_for_pairs
from ortkit.rewrite.passes import InapplicableError, Job, Pass, Rewrite
from ortkit.rewrite.working import WorkingModel


class _Pairs(Int8):
    def __init__(self, job: Job) -> None:
        self._original, self._config = ready_for_pairs(job.model), job.config
        super().__init__(self._original, job.run_samples)

    def apply(self, layers: Mapping[str, int]) -> WorkingModel:
        return as_pairs(self._original, super().apply(layers), self.input_peaks, self._config)


def _prepare(job: Job) -> Rewrite:
    if job.config.int8 is None:
        raise InapplicableError("The provider has no int8 kernels.")
    return _Pairs(job) if job.config.int8 == "qdq" else Int8(job.model, job.run_samples)


PASS = Pass("int8", 8, _prepare, calibrates=True)
