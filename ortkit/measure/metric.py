"""The user's own measure of a model's quality."""

from __future__ import annotations

import importlib
import math
import runpy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortkit._util.text import describe_error, printable, suggest
from ortkit.errors import OptionsError, OrtkitError
from ortkit.measure.limits import DEFAULT_MIN_KEPT, format_share

if TYPE_CHECKING:
    from ortkit.session import Session


@dataclass(frozen=True)
class MetricResult:
    """What the user's metric gave. Higher is better."""

    name: str
    original: float
    score: float | None
    """The other version's. None if it was not a finite number."""
    min_kept: float

    @property
    def kept(self) -> float:
        """1 less the loss, as a share of the size of the original's score, which may be below 0."""
        if self.score is None or not self.original:
            return float(self.score is not None and self.score >= 0)
        return 1 - (self.original - self.score) / abs(self.original)

    @property
    def failure(self) -> str | None:
        if self.score is None:
            return f"The metric {self.name!r} gives no finite score."
        if self.kept >= self.min_kept - 1e-12:
            return None
        return (
            f"The metric {self.name!r} falls from {self.original:.6g} to {self.score:.6g}, which "
            f"keeps {format_share(self.kept)}, below --min-kept {self.min_kept:g}."
        )


class Metric:
    def __init__(self, function: Callable[[Any], float], min_kept: float | None) -> None:
        if not callable(function):
            raise OptionsError(f"metric must be a function of a Session, not {function!r:.60}.")
        self.name = str(getattr(function, "__name__", "metric"))
        self.min_kept = DEFAULT_MIN_KEPT if min_kept is None else min_kept
        self._function = function

    def through(self, given: Callable[[Session], AbstractContextManager[Any]]) -> Metric:
        """The metric whose function gets what `given` opens for a session, in place of it."""

        def function(session: Session) -> float:
            with given(session) as opened:
                return self._function(opened)

        other = copy(self)
        other._function = function  # noqa: SLF001
        return other

    def of_original(self, session: Session) -> float:
        if (score := self._score(session)) is None:
            raise OptionsError(
                f"The metric {self.name!r} gives no finite score for the original model, so "
                "nothing can be compared with it."
            )
        return score

    def compare(self, original: float, session: Session) -> MetricResult:
        return MetricResult(self.name, original, self._score(session), self.min_kept)

    def _score(self, session: Session) -> float | None:
        try:
            given: Any = self._function(session)
        except OrtkitError:
            raise
        except Exception as error:
            raise OptionsError(
                f"The metric {self.name!r} raised {describe_error(error)}."
            ) from error
        try:
            score = float(given)
        except (TypeError, ValueError):
            raise OptionsError(
                f"The metric {self.name!r} must return one number, and returned {given!r:.60}."
            ) from None
        return score if math.isfinite(score) else None


def load_metric(address: str | None, min_kept: float | None) -> Metric | None:
    """From --metric, which is FILE.py:NAME or MODULE:NAME."""
    if address is None:
        return None
    place, _, name = address.rpartition(":")
    flag = f"--metric {printable(address)}"
    if not (place and name.isidentifier()):
        raise OptionsError(f"{flag} names no function. Give FILE.py:NAME or MODULE:NAME.")
    path = Path(place).expanduser() if place.endswith(".py") else None
    # As when Python runs a script or a module, it may import what lies beside it.
    sys.path.insert(0, str(path.absolute().parent if path else Path.cwd()))
    try:
        with redirect_stdout(sys.stderr):  # which is kept for the report
            found = runpy.run_path(str(path)) if path else vars(importlib.import_module(place))
    except Exception as error:
        raise OptionsError(f"{flag} cannot be loaded: {describe_error(error)}.") from error
    if not callable(function := found.get(name)):
        functions = (key for key, value in found.items() if callable(value) and key[0] != "_")
        raise OptionsError(f"{flag}: there is no function {name!r}. {suggest(name, functions)}")
    return Metric(function, min_kept)
