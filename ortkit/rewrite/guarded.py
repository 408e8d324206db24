"""A model with guards in its graph, if it needs any. Most are cleared without importing onnx."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ortkit.lazy_model import no_operators
from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.source import ModelSource
from ortkit.model.survey import Survey
from ortkit.runtime.fatal import Checks

if TYPE_CHECKING:
    from ortkit.shapes import Operators


def find_guarded(
    source: ModelSource,
    found: Survey,
    checks: Checks,
    dims: Mapping[str, int],
    operators: Callable[[], Operators] = no_operators,
) -> ModelSource:
    """`source` itself, of which `found` is the survey, if it is to be loaded as it is."""
    if not found.at_risk:
        return source
    from ortkit.rewrite.guards.insertion import with_guards  # imports onnx

    try:
        # Bytes already name their weights as the load expects.
        external = external_weights(source) if source.path else None
    except UnreachableError:  # loading the original explains it
        return source
    locations = external.locations if external else {}
    folder = external.folder if external and locations else source.folder
    model = with_guards(source, checks, dims, locations, operators())
    return source if model is None else ModelSource(source.label, data=model, folder=folder)
