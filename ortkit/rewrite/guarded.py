"""A model with guards in its graph, if it needs any. Most are cleared without importing onnx."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ortkit.lazy_model import no_operators
from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.source import ModelSource
from ortkit.model.survey import Survey
from ortkit.runtime.fatal import Checks

if TYPE_CHECKING:
    from ortkit.shapes import Operators


class Guarded(NamedTuple):
    model: bytes
    entries: Mapping[str, str]
    """The session config entries with which it must be loaded."""


def find_guarded(
    source: ModelSource,
    found: Survey,
    checks: Checks,
    dims: Mapping[str, int],
    operators: Callable[[], Operators] = no_operators,
) -> Guarded | None:
    """None if `source`, of which `found` is the survey, is to be loaded as it is."""
    if not found.at_risk:
        return None
    from ortkit.rewrite.guards.insertion import with_guards  # imports onnx

    try:
        # Bytes already name their weights as the load's own entries expect.
        external = external_weights(source) if source.path else None
    except UnreachableError:  # loading the original explains it
        return None
    model = with_guards(source, checks, dims, external.locations if external else {}, operators())
    return None if model is None else Guarded(model, external.entries if external else {})
