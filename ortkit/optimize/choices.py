"""The versions of a model that one pass can make, each with its name and what it leaves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field

from ortkit.optimize import layers
from ortkit.optimize.gate import Judgement
from ortkit.report.formats.optimize import Speedup
from ortkit.rewrite.passes import InapplicableError, Pass, Rewrite
from ortkit.rewrite.working import WorkingModel

ORIGINAL = "original"
_ASKED = "--keep-float names it"
_COSTS_ACCURACY = "among those that cost the most accuracy"


@dataclass(frozen=True)
class Version:
    model: WorkingModel
    passes: tuple[Pass, ...] = ()
    name: str = ORIGINAL
    left_alone: Mapping[str, str] = field(default_factory=dict)
    judged: Judgement | None = None
    gain: Speedup | None = None
    """Over the best version before its pass."""
    speedup: Speedup | None = None
    """Over the original."""

    @property
    def failure(self) -> str | None:
        return self.judged.failure if self.judged else None


class Choices:
    """A prepared pass, less the layers that are ruled out. It is the last of `passes`."""

    def __init__(self, rewrite: Rewrite, passes: tuple[Pass, ...], kept: Collection[str]) -> None:
        self.rewrite, self._passes, self.name = rewrite, passes, passes[-1].name
        self.ruled_out = {layer: _ASKED for layer in rewrite.layers if layer in kept}
        self.ruled_out |= rewrite.skipped
        self.layers = [layer for layer in rewrite.layers if layer not in kept]
        self._count = len(self.layers)
        if not self.layers:
            raise InapplicableError(_why_none(self.ruled_out))

    @property
    def blocks(self) -> list[layers.Block]:
        return layers.in_blocks(self.layers, self.rewrite.blocks)

    def without(self, slower: Collection[str]) -> Choices:
        """These choices, less some layers that the pass makes slower."""
        other = copy(self)
        other.layers = [layer for layer in self.layers if layer not in slower]
        other.ruled_out = self.ruled_out | dict.fromkeys(slower, f"it is slower in {self.name}")
        return other

    def version(self, steps: Iterable[layers.Step] = ()) -> Version:
        """With each layer in its fastest form, but for these steps."""
        forms = layers.after(self.layers, steps)
        finer = Counter(self.rewrite.forms(layer)[i].name for layer, i in forms.items() if i)
        parts = [self.name, *(f"{count} {form}" for form, count in finer.items())]
        if left := self._count - len(forms):
            parts.append(f"less {left} of {self._count} layers")
        reasons = {layer: _COSTS_ACCURACY for layer in self.layers if layer not in forms}
        return Version(
            self.rewrite.apply(forms), self._passes, ", ".join(parts), reasons | self.ruled_out
        )


def _why_none(skipped: Mapping[str, str]) -> str:
    if not skipped:
        return "No layer has float32 weights."
    examples = {why: layer for layer, why in reversed(list(skipped.items()))}
    reasons = (f"{layer!r} cannot, as {why}." for why, layer in examples.items())
    return " ".join(["No layer can change.", *sorted(reasons)])
