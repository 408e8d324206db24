"""Writing a version of a model as an ordinary ONNX file."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo

from ortkit._util.files import replacing, write_atomically
from ortkit.errors import ModelError
from ortkit.model.outline import external_files
from ortkit.model.reading import LARGEST_FILE, external_tensors, set_inline, stored_bytes
from ortkit.model.source import ModelSource
from ortkit.rewrite.working import WorkingModel, set_external

_ALIGNMENT = 4096  # so that the runtime can map each weight
_DIGEST_LENGTH = 8


def save(model: WorkingModel, path: Path, *, external: bool, in_use: Collection[Path] = ()) -> int:
    """Replaces `path` in one step, and returns the bytes written. Raises OSError.

    The weights go in a second file if they are `external`, or too large for one. Its name has
    their digest, so the model that is being replaced stays whole until the last step. That
    model's own such file is then removed, unless it is `in_use`.
    """
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    tensors, outdated = external_tensors(proto), set(_weights_of_earlier_save(path))
    weights_size = sum(ExternalDataInfo(tensor).length or 0 for tensor in tensors)
    if tensors and (external or weights_size + proto.ByteSize() > LARGEST_FILE):
        weights = _write_weights(tensors, model.folder, path)
        outdated.discard(weights)
        weights_size = weights.stat().st_size
    else:
        for tensor in tensors:
            set_inline(tensor, stored_bytes(tensor, model.folder))
        weights_size = 0
    write_atomically(path, data := proto.SerializeToString())
    for file in outdated:
        if file.resolve() not in {each.resolve() for each in in_use}:
            file.unlink(missing_ok=True)
    return len(data) + weights_size


def _write_weights(tensors: Collection[TensorProto], folder: Path, model: Path) -> Path:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(stored_bytes(tensor, folder))
    path = model.with_name(f"{model.name}.{digest.hexdigest()[:_DIGEST_LENGTH]}.data")
    with replacing(path) as file:
        for tensor in tensors:
            data = stored_bytes(tensor, folder)
            file.write(bytes(-file.tell() % _ALIGNMENT))
            set_external(tensor, path.name, file.tell(), len(data))
            file.write(data)
    return path


def _weights_of_earlier_save(path: Path) -> Iterator[Path]:
    ours = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.data")
    with suppress(ModelError, ValueError):  # it may be any kind of file
        names = external_files(ModelSource(str(path), path)) if path.is_file() else ()
        yield from (path.with_name(name) for name in names if ours.fullmatch(name))
