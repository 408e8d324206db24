"""Run ONNX models safely, and the same way on every device."""

from importlib import import_module
from typing import TYPE_CHECKING

from ortkit._util import telemetry as _telemetry
from ortkit.errors import (
    ClosedError,
    DeadlineError,
    InputError,
    LimitError,
    ModelError,
    OptionsError,
    OrtkitError,
    OverloadedError,
    ProviderError,
    RunError,
    ShapeError,
    TensorError,
)

if TYPE_CHECKING:
    from ortkit.device import Device, Tensor
    from ortkit.engine import Engine
    from ortkit.memory.spec import TensorSpec
    from ortkit.options import Batching, Options
    from ortkit.serving import Cascade, Pool, PoolStats, Ranking
    from ortkit.session import Session
    from ortkit.session.binding import Binding
    from ortkit.session.scratchpad import Scratchpad
    from ortkit.session.stateful import State
    from ortkit.shapes import Operator, ShapeContext

__version__ = "0.1.0"

# Now, since a plugin or the program itself may import the runtime before ortkit needs it.
_telemetry.turn_off_by_default()

__all__ = [
    "Batching",
    "Binding",
    "Cascade",
    "ClosedError",
    "DeadlineError",
    "Device",
    "Engine",
    "InputError",
    "LimitError",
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
    "State",
    "Tensor",
    "TensorError",
    "TensorSpec",
]

# Imported on first use, so a program pays only for what it uses, and the command starts at once.
_NAMES_BY_MODULE = {
    "device": ("Device", "Tensor"),
    "engine": ("Engine",),
    "memory.spec": ("TensorSpec",),
    "options": ("Batching", "Options"),
    "serving": ("Cascade", "Pool", "PoolStats", "Ranking"),
    "session": ("Session",),
    "session.binding": ("Binding",),
    "session.scratchpad": ("Scratchpad",),
    "session.stateful": ("State",),
    "shapes": ("Operator", "ShapeContext"),
}

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = value = getattr(import_module(f"ortkit.{module}"), name)
                return value
        raise AttributeError(f"module 'ortkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
