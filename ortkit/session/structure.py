"""Keeping a session's graph at hand for later questions, without its weights and without onnx."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ortkit.errors import ModelError
from ortkit.model import wire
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
    """A file is read again when it is needed. Bytes, or a file that `must_last`, are copied now."""

    def __init__(self, source: ModelSource, *, must_last: bool) -> None:
        self._file = source if source.path else None
        self._version = _version(source.path)
        self._copy = _small_copy(source) if must_last or not source.path else None

    def source(self) -> ModelSource | None:
        """None if the file has been replaced or removed, and there is no copy."""
        # The file is better than the copy, as small external tensors are found beside it.
        is_there = self._file is not None and self._version == _version(self._file.path)
        return self._file if is_there else self._copy


def _version(path: Path | None) -> tuple[int, int, int] | None:
    with suppress(OSError):
        if path is not None:
            status = path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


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
