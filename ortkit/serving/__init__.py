"""Serving many requests: Pool and Cascade."""

from ortkit.serving.cascade import Cascade, Ranking
from ortkit.serving.pool import Pool

__all__ = ["Cascade", "Pool", "Ranking"]
