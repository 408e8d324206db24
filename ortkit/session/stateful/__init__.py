"""State: runs whose outputs are fed back as inputs, without leaving the device."""

from ortkit.session.stateful.catalog import StateCatalog
from ortkit.session.stateful.state import State

__all__ = ["State", "StateCatalog"]
