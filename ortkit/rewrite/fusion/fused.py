"""A model's fused graph: from the cache, or else made and stored. A hit does not import onnx."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.rewrite import cache
from ortkit.rewrite.fusion.outcome import NotFusedError, NothingToFuseError
from ortkit.rewrite.target import Target

RECIPE_VERSION = 4
"""Raise it with any change to what is fused, or how, so that older entries are not used."""

# The runtime fuses embeddings once it sees an Attention node, and then refuses negative ids.
_KEEP_EMBEDDINGS = {"optimization.disable_specified_optimizers": "EmbedLayerNormFusion"}


class Fused(NamedTuple):
    model: bytes
    entries: Mapping[str, str]
    """The session config entries with which it must be loaded."""


def find(source: ModelSource, target: Target) -> Fused:
    """The graph to run on `target` in place of `source`. Raises NotFusedError."""
    if outline_if_any(source) is None:
        raise NotFusedError("only an .onnx file's graph can be rewritten")
    try:
        key = _key(source, target)
        entry = cache.read(key)
        cache.note_lookup("fused graph", key, hit=entry is not None)
        if entry is None:
            entry = _make(source, target)
            if key == _key(source, target):  # or the files were replaced meanwhile
                cache.write(key, entry)
        if isinstance(entry, str):
            raise NotFusedError(entry)
        return Fused(entry, {**_KEEP_EMBEDDINGS, **external_weights(source).entries})
    except UnreachableError as error:
        raise NotFusedError(str(error)) from error


def _make(source: ModelSource, target: Target) -> cache.Entry:
    from ortkit.rewrite.fusion.rewriting import rewrite  # imports onnx

    try:
        return rewrite(source, target)
    except NothingToFuseError as refusal:
        return str(refusal)


def _key(source: ModelSource, target: Target) -> str:
    model = [source.sha256(), external_weights(source).digests()]
    return cache.key(RECIPE_VERSION, model, target.runtime_name, target.identity)
