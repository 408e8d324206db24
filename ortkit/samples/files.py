"""Reading --inputs and writing --save-inputs. Nothing is ever unpickled."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from ortkit._util.files import write_atomically
from ortkit._util.text import printable, suggest
from ortkit.errors import InputError, OrtkitError
from ortkit.samples.memory import require_memory

FORMS = (
    "Give arrays (.npz, .npy or .pb), JSON, JSON Lines, CSV, .xlsx, Parquet, text, an image or "
    "sound, or a folder of arrays, images or sound"
)
_BY_POSITION = re.compile(r"(?:input|arr)_(\d+)")  # ONNX test data, and np.savez without names
_UNREADABLE = (
    *(EOFError, TypeError, KeyError, RuntimeError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, DecodeError),
)

_Entries = list[tuple[str, Any]]


@contextmanager
def reading_errors(where: str, *more: type[Exception]) -> Iterator[None]:
    """Turns a reader's errors, and those of the classes in `more`, into an InputError."""
    kinds: tuple[type[Exception], ...] = (OSError, ValueError, RecursionError, *more)
    try:
        yield
    except OrtkitError:
        raise
    except kinds as error:
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnicodeDecodeError):
            reason = f"it is damaged, or mixes encodings ({error.reason}). Save it as UTF-8"
        elif isinstance(error, json.JSONDecodeError):
            reason = f"not valid JSON ({error})"
        reason = printable(reason).rstrip(".")
        raise InputError(f"{where}: {reason}{'.' * (not reason.endswith('?'))}") from error


def read_inputs(
    path: Path | Mapping[str, Any],
    required: Sequence[str],
    optional: Sequence[str] = (),
    document: Any = None,
) -> dict[str, Any]:
    """The values in a file or folder, by input name, not yet converted to the inputs' dtypes.

    `document` is the file's JSON, if that has been parsed.
    """
    if isinstance(path, Mapping):  # they have been read
        return dict(path)
    names = [*required, *optional]
    # Unnamed values are for the only required input, unless the file is named after another.
    is_lone = len(required or optional) == 1 and path.stem not in optional
    label = f"--inputs {printable(str(path))}"
    only = names[0] if is_lone else None
    with reading_errors(label, *_UNREADABLE):
        is_read = document is not None
        entries = _in_json(document, only) if is_read else _read(path.expanduser(), names, only)
    if not entries:
        raise InputError(f"{label} holds no inputs. {FORMS}.")
    values = {}
    for key, value in entries:
        name = _match(key, names)
        if name is None:
            raise InputError(f"{label}: the model has no input {key!r}. {suggest(key, names)}")
        if name in values:
            raise InputError(f"{label} gives {name!r} twice. Keep one.")
        values[name] = value
    return values


def write_inputs(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    # Not np.savez, whose own argument names would clash with an input called "file".
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)
    try:
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        raise InputError(
            f"--save-inputs: cannot write {printable(str(path))}: {error.strerror or error}."
        ) from error


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "O":
        return array.astype(str)
    # .npy has no name for bfloat16 and the like, but float32 holds them all exactly.
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _read(path: Path, names: Sequence[str], only: str | None) -> _Entries:
    if path.is_dir():
        return _read_folder(path, names)
    require_memory(path.stat().st_size, "the file")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return [(only or path.stem, _read_npy(path))]
    if suffix == ".pb":
        return [_read_pb(path, names, only)]
    # By content, since --save-inputs writes an archive under any name that it is given.
    if suffix == ".npz" or (path.is_file() and zipfile.is_zipfile(path)):
        return _read_npz(path)
    return _in_json(json.loads(path.read_bytes(), object_pairs_hook=without_repeats), only)


def _read_folder(folder: Path, names: Sequence[str]) -> _Entries:
    # An input name with "/" in it makes subfolders, as when an .npz is unzipped.
    nested = [folder / f"{name}.npy" for name in names if "/" in name]
    files = _visible([*folder.iterdir(), *(path for path in nested if _lies_in(folder, path))])
    require_memory(sum(path.stat().st_size for path in files), "the files")
    if arrays := [path for path in files if path.suffix.lower() == ".npy"]:
        return [(path.relative_to(folder).as_posix()[:-4], _read_npy(path)) for path in arrays]
    if tensors := [path for path in files if path.match("input_*.pb")]:
        return [_read_pb(path, names) for path in tensors]
    first_set = folder / "test_data_set_0"
    return _read_folder(first_set, names) if first_set.is_dir() else []


def _lies_in(folder: Path, path: Path) -> bool:
    return path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        return _read_array(file, path.name)


def _read_npz(path: Path) -> _Entries:
    entries = []
    with zipfile.ZipFile(path) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()), "the arrays")
        for name in archive.namelist():
            with archive.open(name) as member:
                entries.append((name.removesuffix(".npy"), _read_array(member, name)))
    return entries


def _read_array(file: Any, name: str) -> Any:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise ValueError(f"{name} is not a whole .npy array ({error})") from error
        raise ValueError(
            f"{name} holds pickled objects, which are never loaded. Save strings with .astype(str)"
        ) from error


def _read_pb(path: Path, names: Sequence[str], only: str | None = None) -> tuple[str, Any]:
    tensor = onnx.load_tensor_from_string(path.read_bytes())
    if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError(f"{path.name} is not a tensor that holds its own data")
    lone = only if only and not _BY_POSITION.fullmatch(path.stem) else path.stem
    position = _BY_POSITION.fullmatch(lone)
    if position and int(position[1]) < len(names):
        lone = names[int(position[1])]
    return tensor.name if tensor.name in names else lone, onnx.numpy_helper.to_array(tensor)


def _in_json(document: Any, only: str | None) -> _Entries:
    if isinstance(document, dict):
        return list(document.items())
    if only is None:
        raise ValueError('the JSON must be an object such as {"INPUT": [[1, 2, 3]]}')
    return [(only, document)]


def without_repeats(pairs: _Entries) -> dict[str, Any]:
    document = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"{key!r} is given twice")
        document[key] = value
    return document


def _match(key: str, names: Sequence[str]) -> str | None:
    """The input that `key` stands for, allowing for what a file name cannot hold."""
    if key in names:
        return key
    alike = [name for name in names if _as_file_name(name) == _as_file_name(key)]
    if len(alike) == 1:
        return alike[0]
    position = _BY_POSITION.fullmatch(key)
    if position and key.startswith("arr") and int(position[1]) < len(names):
        return names[int(position[1])]
    return None


def _as_file_name(name: str) -> str:
    return re.sub(r'[<>:"/\\|?*]', "_", name)
