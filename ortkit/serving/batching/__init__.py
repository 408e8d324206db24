"""Dynamic batching: several requests in one run, with the answers that each would get alone."""

from collections.abc import Sequence

from ortkit._util.text import printable
from ortkit.model.source import ModelSource
from ortkit.options import Batching
from ortkit.serving.batching.batcher import Batcher
from ortkit.serving.batching.fixed import FixedBatcher
from ortkit.serving.batching.layout import find_layout
from ortkit.serving.stats import Meter
from ortkit.session import Session, analysis_of, model_of

__all__ = ["Batcher", "FixedBatcher", "new_batcher"]


def new_batcher(
    batching: Batching, sessions: Sequence[Session], source: ModelSource, meter: Meter
) -> Batcher | FixedBatcher:
    """Raises ModelError if `batching` can do nothing for this model."""
    signature, label = model_of(sessions[0]).signature, printable(source.label)
    analysis = analysis_of(sessions[0])
    layout = find_layout(analysis, signature, batching)
    if layout is None:
        return FixedBatcher(batching, sessions[0])
    return Batcher(batching, layout, sessions, label, meter)
