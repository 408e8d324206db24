"""The passes that `optimize` tries. Each module here has one, called `PASS`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel


@dataclass(frozen=True)
class Job:
    """What a pass is given."""

    model: WorkingModel
    target: Callable[[], Target]
    run_samples: Callable[[WorkingModel], Iterable[Mapping[str, Any]]]
    """Gives a model's outputs for each calibration sample in turn."""
    kept: Collection[str]
    """The nodes that must stay in float32, by `layer_name`."""


class Form(NamedTuple):
    """One way to rewrite a layer."""

    name: str
    noise: float
    """Its error, as the variance of the white noise on the layer's input that would change its
    output as much, over that input's mean square. For a lookup, the noise is on the output."""
    cost: float = 0
    """The share that it gives back, of the time that the layer's fastest form saves."""


class Rewrite(Protocol):
    """A pass that is prepared for one model. Each layer can be rewritten, or left."""

    @property
    def layers(self) -> Mapping[str, float]:
        """The layers that it can rewrite, by `layer_name`, each with an estimate of its work."""

    @property
    def skipped(self) -> Mapping[str, str]:
        """The other layers, each with why it cannot."""

    @property
    def blocks(self) -> Sequence[Sequence[str]]:
        """Layers that are best rewritten, or left, together."""

    def apply(self, layers: Collection[str]) -> WorkingModel:
        """The model with these layers rewritten."""


class InapplicableError(Exception):
    """A pass has nothing to do in a model. The message is a sentence that says why."""


@dataclass(frozen=True)
class Pass:
    name: str
    bits: int
    """Of the numbers that it computes with. A pass of 32 changes the answers only by rounding."""
    prepare: Callable[[Job], Iterable[tuple[str, Rewrite]]]
    """Gives its forms by name, the fastest first. Later ones are asked for if it is inaccurate."""
    calibrates: bool = False

    @property
    def is_exact(self) -> bool:
        return self.bits == 32


def all_passes() -> list[Pass]:
    """The more precise come first, so that they win a tie."""
    modules = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    return sorted((importlib.import_module(name).PASS for name in modules), key=lambda p: -p.bits)
