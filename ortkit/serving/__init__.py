"""Serving many requests: Pool and Cascade."""

from ortkit.serving.cascade import Cascade, Ranking
from ortkit.serving.pool import Pool, times_of
from ortkit.serving.stats import PoolStats

__all__ = ["Cascade", "Pool", "PoolStats", "Ranking", "times_of"]
