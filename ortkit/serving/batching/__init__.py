"""Dynamic batching: several requests in one run, with the answers that each would get alone."""

from ortkit.serving.batching.batcher import Batcher

__all__ = ["Batcher"]
