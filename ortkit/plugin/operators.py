"""The custom operators of one engine: those that it was given, and those of its plugins.

The shapes package is imported late, so that an engine that needs no operator never pays for it.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from ortkit.errors import OptionsError
from ortkit.plugin.extensions import Extensions

if TYPE_CHECKING:
    from ortkit.shapes import Operator, Operators


class OperatorCatalog:
    def __init__(self, given: Iterable[Operator] | None, extensions: Extensions) -> None:
        if not isinstance(given, Iterable | None):
            raise OptionsError(f"operators is a list of ortkit.Operators, not {given!r:.60}.")
        self.given = tuple(given or ())
        self._extensions = extensions
        if self.given:
            self.without_plugins()  # refuses a bad one now

    def without_plugins(self) -> Operators:
        from ortkit.shapes import Operators

        return Operators(self.given)

    def with_plugins(self) -> Operators:
        """Every operator. This imports the plugins, over which those that were given win."""
        return self._merged[0]

    def set_aside(self) -> list[str]:
        """Why a plugin, or an operator that two of them define, was left out."""
        return self._merged[1]

    @cached_property
    def _merged(self) -> tuple[Operators, list[str]]:
        from ortkit.shapes import Operator, Operators

        found = self._extensions.collect("ortkit_operators", Operator)
        plugged, reasons = Operators(), list(found.set_aside.values())
        taken = {_identity(operator) for operator in self.given}
        for origin, operator in found.items:
            try:
                plugged.add(operator, origin)
            except OptionsError as clash:
                taken.add(_identity(operator))
                reasons.append(str(clash))
        kept = [operator for operator in plugged if _identity(operator) not in taken]
        return Operators([*self.given, *kept]), reasons


def _identity(operator: Operator) -> tuple[str, str]:
    return operator.domain or "ai.onnx", operator.op_type
