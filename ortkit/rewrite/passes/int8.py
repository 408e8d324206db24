"""Lowering to int8, as a pass."""

from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.passes import Pass

PASS = Pass("int8", 8, lambda job: Int8(job.model, job.run_samples), calibrates=True)
