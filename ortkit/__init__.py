"""Run ONNX models safely, and the same way on every device."""

from typing import TYPE_CHECKING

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
    ShapeError,
    TensorError,
)
from ortkit.memory.spec import TensorSpec
from ortkit.options import Batching, Options
from ortkit.serving import Cascade, Pool, PoolStats, Ranking
from ortkit.session import Binding, Scratchpad, Session

if TYPE_CHECKING:
    from ortkit.shapes import Operator, ShapeContext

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
    "Operator",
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
    "ShapeContext",
    "ShapeError",
    "Tensor",
    "TensorError",
    "TensorSpec",
]

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists

    def __getattr__(name: str) -> object:
        """Only a program that defines operators pays for importing these."""
        if name not in ("Operator", "ShapeContext"):
            raise AttributeError(f"module 'ortkit' has no attribute {name!r}")
        from ortkit import shapes

        return getattr(shapes, name)
