"""Run ONNX models safely, and the same way on every device."""

from ortkit.device import Device, Tensor
from ortkit.engine import Engine
from ortkit.errors import (
    ClosedError,
    InputError,
    ModelError,
    OptionsError,
    OrtkitError,
    ProviderError,
    RunError,
    ShapeError,
    TensorError,
)
from ortkit.memory.spec import TensorSpec
from ortkit.options import Options
from ortkit.serving import Cascade, Pool, Ranking
from ortkit.session import Binding, Scratchpad, Session
from ortkit.shapes import Operator, ShapeContext

__version__ = "0.1.0"

__all__ = [
    "Binding",
    "Cascade",
    "ClosedError",
    "Device",
    "Engine",
    "InputError",
    "ModelError",
    "Operator",
    "Options",
    "OptionsError",
    "OrtkitError",
    "Pool",
    "ProviderError",
    "Ranking",
    "RunError",
    "Scratchpad",
    "Session",
    "ShapeContext",
    "ShapeError",
    "Tensor",
    "TensorError",
    "TensorSpec",
]
