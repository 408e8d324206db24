"""The facts about the machine that every report carries."""

import platform
import sys

import numpy as np
import psutil

import ortkit
from ortkit import runtime
from ortkit._util.machine import memory_limit, processor_name, usable_cores


def describe_environment() -> dict[str, object]:
    return {
        "ortkit": ortkit.__version__,
        "onnxruntime": runtime.load().__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": processor_name(),
        "usable_cores": usable_cores(),
        "memory_bytes": min(psutil.virtual_memory().total, memory_limit() or sys.maxsize),
    }
