"""What a user needs to know of a model in order to call it, as `ortkit inspect` shows it."""

from ortkit.inspection.contract import Contract
from ortkit.inspection.survey import inspect_model

__all__ = ["Contract", "inspect_model"]
