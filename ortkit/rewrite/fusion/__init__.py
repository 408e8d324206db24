"""`Options.fuse`: the runtime's transformer fusions, checked one by one and cached on disk."""

from ortkit.rewrite.fusion.fused import Fused, find
from ortkit.rewrite.fusion.outcome import NotFusedError
from ortkit.rewrite.target import Target

__all__ = ["Fused", "NotFusedError", "Target", "find"]
