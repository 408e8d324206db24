"""From whatever names a model to the file or bytes that hold it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ortkit._util.files import version_of
from ortkit._util.text import format_names, printable, suggest
from ortkit.errors import ModelError
from ortkit.model.names import SUFFIXES, USUAL_PLACES
from ortkit.model.skim import without_weights

if TYPE_CHECKING:
    import onnx

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ModelSource"
"""A file, a folder, hf://org/repo/path, a model's bytes or its proto."""

HUB_SCHEME = "hf://"
_HEAD_BYTES = 512
_CHANGED = "{} changed while it was being read. Load it again once its files are whole."


class ChangedError(ModelError):
    """A file was written to or replaced while it was being read."""


@dataclass(frozen=True)
class ModelSource:
    """A model that was found: a file or bytes, and what to call it in messages."""

    label: str
    path: Path | None = None
    data: bytes | None = field(default=None, repr=False)
    folder: Path | None = None
    """For bytes that were made from a file, where their external weights are."""
    is_temporary: bool = False
    """Whether it is only on trial, so that what is compiled from it is not worth keeping."""
    _skimmed: dict[object, bytes] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        """The model's bytes. Raises ModelError if its file is gone, or is written to meanwhile."""
        if self.path is None:
            yield io.BytesIO(self.data or b"")
            return
        try:
            with self.path.open("rb") as file:
                before = _version(file)
                try:
                    yield file
                finally:  # a change explains whatever else went wrong
                    if _version(file) != before:
                        raise ChangedError(_CHANGED.format(printable(self.label)))
        except OSError as error:
            reason = error.strerror or error
            raise ModelError(f"Cannot read {printable(self.label)}: {reason}.") from error

    def skimmed(self) -> bytes:
        """The model without its large tensors' values. Raises wire.MalformedError.

        A load asks several times, so the answer is kept for as long as the file stays the same.
        """
        if (found := self._skimmed.get(version := version_of(self.path))) is None:
            with self.open() as file:
                found = without_weights(file)
            self._skimmed.clear()
            self._skimmed[version] = self.data if found == self.data else found
        return found

    def head(self) -> bytes:
        """The first bytes, enough to tell what kind of file this is."""
        with self.open() as file:
            return file.read(_HEAD_BYTES)

    @property
    def is_ort_format(self) -> bool:
        return self.head()[4:8] == b"ORTM"

    def sha256(self) -> str:
        """The digest of the model file itself, without any external weights."""
        import hashlib

        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def unchanged(label: str, files: Iterable[Path | None]) -> Iterator[None]:
    """Raises ModelError if a file changes within the block, which may then have read two models."""
    versions = {file: version_of(file) for file in files}
    try:
        yield
    finally:  # a change explains whatever else went wrong
        if any(version_of(file) != version for file, version in versions.items()):
            raise ChangedError(_CHANGED.format(printable(label)))


def file_digests(names: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The SHA-256 of each name that is a file. Raises ModelError if one cannot be read."""
    files = [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113 - Path's would raise
    return [ModelSource(str(file), file).sha256() for file in files]


def _version(file: io.BufferedIOBase) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def locate(model: ModelLike) -> ModelSource:
    """Find a model given as a file, a folder, bytes, a ModelProto or an hf:// address."""
    if isinstance(model, ModelSource):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelSource("<bytes>", data=bytes(model))
    if isinstance(model, str) and model.startswith(HUB_SCHEME):
        from ortkit.model.hub import download

        return _loadable(ModelSource(model, download(model)))
    if isinstance(model, str | os.PathLike):
        path = _model_file(os.fspath(model))
        # Not resolved: external weights lie beside a link, not beside its target.
        return _loadable(ModelSource(str(path), path.absolute()))
    if type(model).__name__ == "ModelProto":
        return ModelSource("<ModelProto>", data=_serialize(model))
    raise ModelError(
        f"A model is a path, an hf:// address, bytes or an onnx.ModelProto, "
        f"not {type(model).__name__}."
    )


def _loadable(source: ModelSource) -> ModelSource:
    """A link may be into the Hub's cache, whose layout some runtimes refuse."""
    if source.path is None or not source.path.is_symlink():
        return source
    from ortkit.model.hub_cache import gathered

    return ModelSource(source.label, gathered(source.path, source.label))


def _serialize(model: onnx.ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception as error:
        raise ModelError(
            f"The ModelProto cannot be serialised ({error}). If it is over 2 GB, save it with "
            "onnx.save(..., save_as_external_data=True) and pass the path."
        ) from error


def _model_file(name: str) -> Path:
    if not name or "://" in name:
        raise ModelError(
            f"{name!r} does not name a model. Give a file, a folder or hf://org/repo/path."
        )
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            path = _model_in(path)
        if not path.is_file():
            raise ModelError(_why_missing(path))
        path.open("rb").close()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"Cannot read {printable(name)}: {error}.") from error
    return path


def models_in(folder: Path) -> list[Path]:
    """The files that a folder's name could mean: one in a usual place, or else all."""
    for place in USUAL_PLACES:
        if os.path.lexists(folder / place):
            return [folder / place]
    found = _models_under(folder, "*") or _models_under(folder, "*/*")
    # A Hugging Face cache folder keeps its files two or three levels down.
    return found or _models_under(folder, "snapshots/**/*")


def _model_in(folder: Path) -> Path:
    found = models_in(folder)
    if len(found) == 1:
        return found[0]
    label = printable(str(folder))
    if not found:
        raise ModelError(f"{label} holds no .onnx or .ort file. Give the model's own path.")
    choices = format_names(path.relative_to(folder).as_posix() for path in found)
    raise ModelError(f"{label} holds several models. Give the path of one: {choices}.")


def _models_under(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )


def _why_missing(path: Path) -> str:
    label = printable(str(path))
    if path.is_symlink() and not path.exists():
        target = printable(str(path.readlink()))
        return f"{label} is a link to {target}, which does not exist. Fetch the model again."
    if path.exists():
        return f"{label} is not a regular file. Give the path of an .onnx or .ort file."
    neighbours = [other.name for other in _models_under(path.parent, "*")]
    advice = suggest(path.name, neighbours) if neighbours else "Check the path."
    return f"{label} does not exist. {advice}"
