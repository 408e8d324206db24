"""A model's fused graph: from the cache, or else made and stored. A hit does not import onnx."""

from __future__ import annotations

import contextvars
import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from ortkit import runtime
from ortkit._util.machine import processor_name
from ortkit.device import Device
from ortkit.errors import ModelError, ProviderError
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.records import SessionConfig
from ortkit.rewrite import cache
from ortkit.rewrite.fusion.outcome import NotFusedError, NothingToFuseError
from ortkit.session import loading
from ortkit.session.external import UnreachableError, external_weights
from ortkit.session.loaded import LoadedModel

RECIPE_VERSION = 4
"""Raise it with any change to what is fused, or how, so that older entries are not used."""

# The runtime fuses embeddings once it sees an Attention node, and then refuses negative ids.
_KEEP_EMBEDDINGS = {"optimization.disable_specified_optimizers": "EmbedLayerNormFusion"}


class Fused(NamedTuple):
    model: bytes
    entries: Mapping[str, str]
    """The session config entries with which it must be loaded."""


def load(
    source: ModelSource, device: Device, options: Options, config: SessionConfig
) -> LoadedModel:
    """The fused model, or else the original, whose options and config then say why."""
    loading.check_dims(source, outline_if_any(source), options.dims)
    try:
        return _load_fused(source, device, options, config)
    except NotFusedError as refusal:
        reason = str(refusal)
    return loading.load(source, device, *loading.unfused(options, config, reason))


def find(source: ModelSource, device: Device, config: SessionConfig) -> Fused:
    """The graph to run on `device` in place of `source`. Raises NotFusedError."""
    if outline_if_any(source) is None:
        raise NotFusedError("only an .onnx file's graph can be rewritten")
    try:
        return _find(source, device, config)
    except UnreachableError as error:
        raise NotFusedError(str(error)) from error


def _find(source: ModelSource, device: Device, config: SessionConfig) -> Fused:
    key = _key(source, device, config)
    entry = cache.read(key)
    if entry is None:
        entry = _make(source, device, config)
        if key == _key(source, device, config):  # or the files were replaced meanwhile
            cache.write(key, entry)
    if isinstance(entry, str):
        raise NotFusedError(entry)
    return Fused(entry, {**_KEEP_EMBEDDINGS, **external_weights(source).entries})


def _load_fused(
    source: ModelSource, device: Device, options: Options, config: SessionConfig
) -> LoadedModel:
    fused = find(source, device, config)
    config = dataclasses.replace(config, entries={**fused.entries, **config.entries})
    try:
        return loading.load(ModelSource(source.label, data=fused.model), device, options, config)
    except (ModelError, ProviderError) as error:
        # If the fault is the original's, loading that will explain it.
        cause = runtime.explain(error.__cause__ or error)
        raise NotFusedError(f"the fused graph does not load: {cause}") from error


def _make(source: ModelSource, device: Device, config: SessionConfig) -> cache.Entry:
    from ortkit.rewrite.fusion.rewriting import rewrite  # imports onnx

    try:
        # In an empty context, so that a profiler does not take the audit's sessions for the model.
        return contextvars.Context().run(rewrite, source, device, config)
    except NothingToFuseError as refusal:
        return str(refusal)
    except NotFusedError:
        raise
    except Exception as error:  # the graph is unchecked so far, and may be malformed in any way
        raise NotFusedError(f"the graph cannot be rewritten: {runtime.explain(error)}") from error


def _key(source: ModelSource, device: Device, config: SessionConfig) -> str:
    facts = {
        "recipe": RECIPE_VERSION,
        "model": [source.sha256(), external_weights(source).digests()],
        "runtime": runtime.load().__version__,
        "provider": [device._provider.info.runtime_name, dict(config.provider_options)],
        "hardware": [device.name, device.info.name, processor_name()],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
