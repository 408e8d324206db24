"""Run ONNX models safely, and the same way on every device."""

from ortkit.device import Device, Tensor
from ortkit.engine import Engine
from ortkit.errors import (
    ClosedError,
    DeadlineError,
    InputError,
    ModelError,
    OptionsError,
    OrtkitError,
    OverloadedError,
    ProviderError,
    RunError,
    TensorError,
)
from ortkit.memory.spec import TensorSpec
from ortkit.options import Batching, Options
from ortkit.serving import Cascade, Pool, PoolStats, Ranking
from ortkit.session import Binding, Scratchpad, Session

__version__ = "0.1.0"

__all__ = [
    "Batching",
    "Binding",
    "Cascade",
    "ClosedError",
    "DeadlineError",
    "Device",
    "Engine",
    "InputError",
    "ModelError",
    "Options",
    "OptionsError",
    "OrtkitError",
    "OverloadedError",
    "Pool",
    "PoolStats",
    "ProviderError",
    "Ranking",
    "RunError",
    "Scratchpad",
    "Session",
    "Tensor",
    "TensorError",
    "TensorSpec",
]
