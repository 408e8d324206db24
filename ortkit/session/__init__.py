"""Loading a model, and the ways to run it. Only Session is imported up front."""

from ortkit.session.session import (
    Session,
    analysis_of,
    model_of,
    replayed_runs,
    runner_of,
    states_of,
)

__all__ = [
    "Session",
    "analysis_of",
    "model_of",
    "replayed_runs",
    "runner_of",
    "states_of",
]
