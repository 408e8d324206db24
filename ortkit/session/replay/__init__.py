"""`capture_graph`: which models may be captured, and replaying the runs whose shapes recur."""

from ortkit.session.replay.loading import load_capturing
from ortkit.session.replay.runner import Graphs, ReplayRunner

__all__ = ["Graphs", "ReplayRunner", "load_capturing"]
