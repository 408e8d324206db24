"""`Options.fuse`: the runtime's transformer fusions, checked one by one and cached on disk."""

from ortkit.rewrite.fusion.fused import find, load
from ortkit.rewrite.fusion.outcome import NotFusedError

__all__ = ["NotFusedError", "find", "load"]
