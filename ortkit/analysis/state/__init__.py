"""A model's state: which outputs are fed back as which inputs, and what they hold at first."""

from ortkit.analysis.state.layout import Link, StateLayout, describe_state
from ortkit.analysis.state.links import Evidence, FoundLinks, find_links, may_continue
from ortkit.analysis.state.tokens import TokenInputs

__all__ = [
    "Evidence",
    "FoundLinks",
    "Link",
    "StateLayout",
    "TokenInputs",
    "describe_state",
    "find_links",
    "may_continue",
]
