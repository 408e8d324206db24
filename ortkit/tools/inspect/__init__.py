"""What a user needs to know of a model in order to call it, as `ortkit inspect` shows it."""

from ortkit.tools.inspect.contract import Contract
from ortkit.tools.inspect.inspection import inspect_model

__all__ = ["Contract", "inspect_model"]
