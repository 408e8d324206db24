"""What a user needs to know of a model in order to call it, as `ortkit inspect` shows it."""

from ortkit.tools.inspect.contract import Contract, FolderContract
from ortkit.tools.inspect.inspection import inspect_model, list_models

__all__ = ["Contract", "FolderContract", "inspect_model", "list_models"]
