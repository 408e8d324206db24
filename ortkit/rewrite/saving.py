"""Writing a version of a model as an ordinary ONNX file."""

from __future__ import annotations

import glob
import hashlib
from collections.abc import Collection
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo

from ortkit._util.files import is_same_file, replacing, write_atomically
from ortkit.errors import ModelError
from ortkit.model.external import external_names
from ortkit.model.reading import LARGEST_FILE, external_tensors, set_inline, stored_bytes
from ortkit.model.source import ModelSource
from ortkit.rewrite.working import WorkingModel, set_external

_ALIGNMENT = 4096  # so that the runtime can map each weight
_DIGEST_LENGTH = 8


def save(
    model: WorkingModel,
    path: Path,
    *,
    external: bool,
    in_use: Collection[Path] = (),
    weights: Path | None = None,
) -> int:
    """Replaces `path` in one step, and returns the bytes written. Raises OSError.

    The weights go in a second file if they are `external`, or too large for one. Its name has
    their digest, so the model that is being replaced stays whole until the last step. Such files
    from earlier saves are then removed, unless they are `in_use` or another model names them.
    In a new folder, the caller may name the file for the `weights` instead.
    """
    proto = model.draft()
    tensors, is_replacing = external_tensors(proto), path.is_file()
    weights_size = sum(ExternalDataInfo(tensor).length or 0 for tensor in tensors)
    with ExitStack() as undo:
        if tensors and (external or weights_size + proto.ByteSize() > LARGEST_FILE):
            weights = weights or _name_for_weights(tensors, model.folder, path)
            if not weights.exists():
                undo.callback(_remove_unless_named, weights, path)
            weights_size = _write_weights(tensors, model.folder, weights)
        else:
            for tensor in tensors:
                set_inline(tensor, stored_bytes(tensor, model.folder))
            weights_size = 0
        write_atomically(path, data := proto.SerializeToString())
        undo.pop_all()
    if is_replacing:
        _remove_unused_weights(path, [*in_use, *filter(None, [weights])])
    return len(data) + weights_size


def _name_for_weights(tensors: Collection[TensorProto], folder: Path, model: Path) -> Path:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(stored_bytes(tensor, folder))
    return model.with_name(f"{model.name}.{digest.hexdigest()[:_DIGEST_LENGTH]}.data")


def _write_weights(tensors: Collection[TensorProto], folder: Path, path: Path) -> int:
    with replacing(path) as file:
        for tensor in tensors:
            data = stored_bytes(tensor, folder)
            file.write(bytes(-file.tell() % _ALIGNMENT))
            set_external(tensor, path.name, file.tell(), len(data))
            file.write(data)
        return file.tell()


def _remove_unless_named(weights: Path, model: Path) -> None:
    """Ctrl-C may come just after the model has taken its place."""
    with suppress(OSError, ModelError):
        if weights.name not in _weights_named_by(model):
            weights.unlink()


def _remove_unused_weights(model: Path, in_use: Collection[Path]) -> None:
    """A backup may have any name, and be in a subfolder. If a file cannot be read, all are kept."""
    folder = model.parent
    earlier = folder.glob(f"{glob.escape(model.name)}.{'[0-9a-f]' * _DIGEST_LENGTH}.data")
    with suppress(OSError, ModelError):
        unused = {f.name for f in earlier if not any(is_same_file(f, each) for each in in_use)}
        for file in chain(folder.glob("*"), folder.glob("*/*")):
            if not unused:
                break
            unused -= _weights_named_by(file)
        for name in unused:
            (folder / name).unlink()


def _weights_named_by(file: Path) -> set[str]:
    names = external_names(ModelSource(str(file), file)) if file.is_file() else ()
    return {Path(name).name for name in names}
