"""`Options.fuse`: each block of attention as one operator, in a graph that is cached on disk."""

from ortkit.rewrite.fusion.fused import find
from ortkit.rewrite.fusion.outcome import NotFusedError
from ortkit.rewrite.target import Target

__all__ = ["NotFusedError", "Target", "find"]
