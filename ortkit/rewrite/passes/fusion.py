"""Fusing attention, and folding arithmetic into convolutions, as a pass."""

from ortkit.rewrite.affine import fold
from ortkit.rewrite.fusion import NotFusedError
from ortkit.rewrite.fusion.rewriting import fuse
from ortkit.rewrite.passes import InapplicableError, Job, Pass, Rewrite, Whole
from ortkit.rewrite.working import WorkingModel


def _prepare(job: Job) -> Rewrite:
    folded = fold(job.model)
    try:
        return Whole(fuse(folded or job.model, job.target()))
    except NotFusedError as refusal:
        if folded:
            return Whole(folded)
        text = str(refusal).rstrip(".")
        reason = f"{text[:1].upper()}{text[1:]}." * _may_attend(job.model)
        raise InapplicableError(reason) from refusal


def _may_attend(model: WorkingModel) -> bool:
    """Whether a Softmax comes before a product. If none does, nobody expects fused attention."""
    weights = [node.output[0] for node in model.nodes if node.op_type == "Softmax"]
    after = model.graph.downstream(weights)
    return any(node.op_type == "MatMul" and node.output[0] in after for node in model.nodes)


PASS = Pass("fusion", 32, _prepare)
