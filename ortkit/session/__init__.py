"""Session, and the two ways to run one over reused buffers: Binding and Scratchpad."""

from ortkit.session.binding import Binding
from ortkit.session.scratchpad import Scratchpad
from ortkit.session.session import (
    Session,
    analysis_of,
    model_of,
    replayed_runs,
    runner_of,
    states_of,
)

__all__ = [
    "Binding",
    "Scratchpad",
    "Session",
    "analysis_of",
    "model_of",
    "replayed_runs",
    "runner_of",
    "states_of",
]
