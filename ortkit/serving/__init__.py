"""Serving many requests: Pool and Cascade."""

from ortkit.serving.cascade import Cascade, Ranking
from ortkit.serving.pool import Pool
from ortkit.serving.stats import PoolStats

__all__ = ["Cascade", "Pool", "PoolStats", "Ranking"]
