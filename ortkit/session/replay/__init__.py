"""`capture_graph`: which models may be captured, and replaying the runs whose shapes recur."""

from ortkit.session.replay.captured import Resident
from ortkit.session.replay.loading import load_capturing
from ortkit.session.replay.runner import ReplayRunner

__all__ = ["ReplayRunner", "Resident", "load_capturing"]
