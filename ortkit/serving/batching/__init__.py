"""Dynamic batching: several requests in one run, with the answers that each would get alone."""

from collections.abc import Sequence

from ortkit.options import Batching
from ortkit.serving.batching.batcher import Batcher
from ortkit.serving.batching.fixed import FixedBatcher
from ortkit.serving.batching.layout import find_layout
from ortkit.session import Session, analysis_of, model_of

__all__ = ["Batcher", "FixedBatcher", "with_batching"]


def with_batching(sessions: Sequence[Session], batching: Batching) -> Batcher | FixedBatcher:
    """Raises ModelError if `batching` can do nothing for this model."""
    layout = find_layout(analysis_of(sessions[0]), model_of(sessions[0]).signature, batching)
    return Batcher(sessions, batching, layout) if layout else FixedBatcher(sessions, batching)
