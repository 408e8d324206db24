"""Lowering to int8, as a pass."""

from collections.abc import Iterator

from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.passes import Job, Pass, Rewrite


def _prepare(job: Job) -> Iterator[tuple[str, Rewrite]]:
    yield "int8", Int8(job.model, job.run_samples)  # type: ignore[misc]


PASS = Pass("int8", 8, _prepare, calibrates=True)
