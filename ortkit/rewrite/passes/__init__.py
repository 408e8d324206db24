"""The passes that `optimize` tries. Each module here has one, called `PASS`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ortkit.plugin.records import SessionConfig
from ortkit.rewrite.precision import Form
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
    config: SessionConfig
    """That of the provider which will run the result."""
    on_cpu: bool = False
    """Whether the runtime's own CPU kernels will run all of it."""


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

    def forms(self, layer: str) -> Sequence[Form]:
        """The fastest first. They are asked for only if the fastest forms are inaccurate."""

    def apply(self, layers: Mapping[str, int]) -> WorkingModel:
        """The model with these layers rewritten, each in the form of this index."""


@dataclass(frozen=True)
class Whole:
    """A Rewrite that changes all of a model or none, and so counts as one layer."""

    model: WorkingModel
    layers: Mapping[str, float] = field(default_factory=lambda: {"": 1})
    skipped: Mapping[str, str] = field(default_factory=dict)
    blocks = ()

    def forms(self, layer: str) -> list[Form]:
        return [Form("whole", 0)]

    def apply(self, layers: Mapping[str, int]) -> WorkingModel:
        return self.model


class InapplicableError(Exception):
    """A pass has nothing to do in a model. The message says why, unless that is plain."""


@dataclass(frozen=True)
class Pass:
    name: str
    bits: int
    """Of the numbers that it computes with. A pass of 32 changes the answers only by rounding."""
    prepare: Callable[[Job], Rewrite]
    calibrates: bool = False

    @property
    def is_exact(self) -> bool:
        return self.bits == 32


def all_passes() -> list[Pass]:
    """The more precise come first, so that they win a tie. Equals go by their files' names."""
    modules = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    return sorted((importlib.import_module(name).PASS for name in modules), key=lambda p: -p.bits)
