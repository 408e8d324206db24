"""`Options.fuse`: the runtime's transformer fusions, checked one by one and cached on disk."""

from ortkit.session.fusion.fused import find, load
from ortkit.session.fusion.outcome import NotFusedError

__all__ = ["NotFusedError", "find", "load"]
