"""Keeping a session's graph at hand for later questions, without its weights and without onnx."""

from __future__ import annotations

from contextlib import suppress

from ortkit._util.files import version_of
from ortkit.errors import ModelError
from ortkit.model import wire
from ortkit.model.outline import weight_files
from ortkit.model.source import ModelSource

_LARGEST_MODEL_KEPT = 2**20
_LARGEST_FIELD_KEPT = 16 * 1024  # as in model.skim, which needs onnx
# Field numbers are those of onnx.proto. None marks a tensor's values.
_PATHS_TO_VALUES: dict[str, dict[int, str | None]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": dict.fromkeys((4, 5, 6, 7, 9, 10, 11)),
}
_IS_EXTERNAL = wire.encode(14, wire.VARINT, b"\x01")


class KeptStructure:
    """A model's graph, which lasts whatever becomes of its files."""

    def __init__(self, source: ModelSource) -> None:
        self._file = source if source.path else None
        self._versions = {file: version_of(file) for file in (source.path, *weight_files(source))}
        self._copy = _small_copy(source)

    def source(self) -> ModelSource | None:
        """None for a model in ORT format whose file has changed."""
        # The file is better than the copy, as small external tensors are found beside it.
        is_as_loaded = all(version_of(file) == was for file, was in self._versions.items())
        return self._file if self._file and is_as_loaded else self._copy


def _small_copy(source: ModelSource) -> ModelSource | None:
    if source.is_ort_format:
        return None
    with suppress(wire.MalformedError, ModelError), wire.opened(source) as data:
        if len(data) <= _LARGEST_MODEL_KEPT:
            return ModelSource(source.label, data=source.data or data.read(0, len(data)))
        return ModelSource(source.label, data=_without_weights(data, (0, len(data)), "model"))
    return None


def _without_weights(data: wire.Data, span: wire.Span, kind: str) -> bytes:
    parts, paths, dropped = [], _PATHS_TO_VALUES[kind], False
    kept_from = kept_to = span[0]
    for number, _, (start, end) in wire.fields(data, span):
        if end - start > _LARGEST_FIELD_KEPT and number in paths:
            parts.append(data.read(kept_from, kept_to))
            if inner := paths[number]:
                payload = _without_weights(data, (start, end), inner)
                parts.append(wire.encode(number, wire.NESTED, payload))
            dropped |= inner is None
            kept_from = end
        kept_to = end
    return b"".join([*parts, data.read(kept_from, kept_to), _IS_EXTERNAL * dropped])
