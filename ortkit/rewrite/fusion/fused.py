"""A model's fused graph: from the cache, or else made and stored. A hit does not import onnx."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.model.survey import survey
from ortkit.rewrite import cache
from ortkit.rewrite.fusion.outcome import NotFusedError, NothingToFuseError
from ortkit.rewrite.guarded import find_guarded
from ortkit.rewrite.target import Target
from ortkit.runtime.fatal import Checks

if TYPE_CHECKING:
    from ortkit.shapes import Operators

RECIPE_VERSION = 12
"""Raise it with any change to how graphs are fused or guarded, so that old entries are unused."""


def find(source: ModelSource, target: Target, checks: Checks, operators: Operators) -> ModelSource:
    """The graph to run on `target` in place of `source`, with its guards. Raises NotFusedError."""
    if outline_if_any(source) is None:
        raise NotFusedError("only an .onnx file's graph can be rewritten")
    try:
        key = _key(source, target, checks, operators)
        entry = cache.read(key)
        cache.note_lookup("fused graph", key, hit=entry is not None)
        if entry is None:
            entry = _make(source, target, checks, operators)
            # The key changes if the files were replaced meanwhile.
            if key == _key(source, target, checks, operators):
                cache.write(key, entry)
        if isinstance(entry, str):
            raise NotFusedError(entry)
        external = external_weights(source)
        folder = external.folder if external.locations else None
        return ModelSource(source.label, data=entry, folder=folder)
    except UnreachableError as error:
        raise NotFusedError(str(error)) from error


def _make(source: ModelSource, target: Target, checks: Checks, operators: Operators) -> cache.Entry:
    from ortkit.rewrite.fusion.rewriting import rewrite  # imports onnx

    try:
        model = rewrite(source, target, operators)
    except NothingToFuseError as refusal:
        return str(refusal)
    fused = ModelSource(source.label, data=model)
    return find_guarded(fused, survey(fused, checks), checks, {}, lambda: operators).data or model


def _key(source: ModelSource, target: Target, checks: Checks, operators: Operators) -> str:
    model = [source.sha256(), external_weights(source).digests(), sorted(map(str, operators))]
    return cache.key(RECIPE_VERSION, model, target.runtime_name, target.identity, checks)
