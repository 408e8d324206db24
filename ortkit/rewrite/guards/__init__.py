"""Guards: nodes that fail a run with a readable message, before a value can do harm."""

from ortkit.rewrite.guards.nodes import guard_nodes

__all__ = ["guard_nodes"]
