"""Keeping the runtime from sending models' names, hashes and error messages to its maker."""

import os
import sys

INHERITED = os.environ.get("ORT_DISABLE_TELEMETRY") or None
"""The variable as the user had it, before ortkit could set it."""


def turn_off_by_default() -> None:
    """The runtime reads the variable on import, so after that it is left as it is."""
    if not os.environ.get("ORT_DISABLE_TELEMETRY") and "onnxruntime" not in sys.modules:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def should_be_off() -> bool:
    return os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
