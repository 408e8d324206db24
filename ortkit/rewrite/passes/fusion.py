"""Fusing attention, as a pass."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ortkit.rewrite.fusion import NotFusedError
from ortkit.rewrite.fusion.rewriting import fuse
from ortkit.rewrite.passes import InapplicableError, Job, Pass, Rewrite
from ortkit.rewrite.working import WorkingModel


@dataclass(frozen=True)
class _Fused:
    """All the blocks are fused together, so they count as one layer."""

    model: WorkingModel
    layers: Mapping[str, float] = field(default_factory=lambda: {"": 1})
    skipped: Mapping[str, str] = field(default_factory=dict)
    blocks = ()

    def apply(self, layers: Collection[str]) -> WorkingModel:
        return self.model


def _prepare(job: Job) -> list[tuple[str, Rewrite]]:
    try:
        return [("fusion", _Fused(fuse(job.model, job.target())))]
    except NotFusedError as refusal:
        text = str(refusal).rstrip(".")
        raise InapplicableError(f"{text[:1].upper()}{text[1:]}.") from refusal


PASS = Pass("fusion", 32, _prepare)
