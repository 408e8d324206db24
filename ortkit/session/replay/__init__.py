"""`capture_graph`: which models may be captured, and replaying the runs whose shapes recur."""

from ortkit.session.replay.loading import load_capturing
from ortkit.session.replay.runner import ReplayRunner

__all__ = ["ReplayRunner", "load_capturing"]
