"""Samples that are arrays already: the rows of one file, or a file or folder for each.

Nothing is ever unpickled.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortkit._util.text import printable, suggest
from ortkit.samples.convert import convert
from ortkit.samples.readers.base import FORMS, Reading, SampleConsumer, Values, in_order
from ortkit.samples.refusals import require_memory

_DAMAGED = EOFError, TypeError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error, DecodeError
_NOT_IN_FILE_NAMES = re.compile(r'[<>:"/\\|?*]')


def read_arrays(path: Path, target: SampleConsumer, document: Any = None) -> Reading:
    """One request, whose rows are samples if the model takes them one at a time.

    `document` is the file's JSON, if that has been parsed.
    """
    target.refuse_columns()
    values = _read_request(target, path, document)
    for name in values.keys() & target.inputs.keys():
        if not isinstance(values[name], np.ndarray):
            values[name] = convert(values[name], target.ports[name], f"--inputs, {name!r}")
    axes = _row_axes(values, target)
    counts = {values[name].shape[axis] for name, axis in axes.items()}
    if len(counts) != 1 or (count := counts.pop()) < 2:
        only = printable(path.name), values
        return Reading(lambda: [only], dict, "arrays, as they are", values)

    def row(index: int) -> Values:
        return values | {name: np.take(values[name], [index], axis) for name, axis in axes.items()}

    is_request = all(target.inputs[name].batch_axis is not None for name in axes)
    how, whole = "one for each row of its arrays", values if is_request else None
    return Reading(lambda: ((f"row {i + 1}", i) for i in range(count)), row, how, whole)


def read_array_sets(paths: Sequence[Path], target: SampleConsumer) -> Reading:
    if len(paths) == 1:
        return read_arrays(paths[0], target)
    how = printable(f"the arrays in {paths[0].name} to {paths[-1].name}")
    return Reading.of_files(paths, paths[0].parent, partial(_read_request, target), how)


def without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    document = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"{key!r} is given twice")
        document[key] = value
    return document


def _row_axes(values: Values, target: SampleConsumer) -> dict[str, int]:
    """The batch axis of each value that has one, be it free or fixed at 1."""
    axes = {}
    for name, value in values.items():
        if (each := target.inputs.get(name)) and value.ndim == len(each.axes):
            if each.batch_axis is not None:
                axes[name] = each.batch_axis
            elif value.ndim > 1 and each.axes[0] == 1 and len(value) > 1:
                axes[name] = 0
    return axes


def _read_request(target: SampleConsumer, path: Path, document: Any = None) -> Values:
    """The values in a file or folder, by input name, not yet converted to the inputs' dtypes."""
    names = [*target.ports, *target.defaults]
    # Unnamed values are for the only required input, unless the file is named after another.
    is_lone = len(target.ports or names) == 1 and path.stem not in target.defaults
    only = names[0] if is_lone else None
    try:
        found = list(_read(path, names, only) if document is None else _in_json(document, only))
    except (*_DAMAGED, MemoryError) as error:
        raise ValueError(str(error)) from error
    if not found:
        raise ValueError(f"it holds no inputs. {FORMS}")
    return without_repeats([(_input_for(key, names), value) for key, value in found])


def _read(path: Path, names: Sequence[str], only: str | None) -> Iterator[tuple[str, Any]]:
    if path.is_dir():
        # An input name with "/" in it makes subfolders, as when an .npz is unzipped.
        nested = (path / f"{name}.npy" for name in names if "/" in name)
        inside = [*path.iterdir(), *(each for each in nested if each.is_relative_to(path))]
        files = [each for each in in_order(inside, path) if each.is_file()]
        arrays = [each for each in files if each.suffix.lower() == ".npy"]
        files = arrays or [each for each in files if each.match("input_*.pb")]
        require_memory(sum(each.stat().st_size for each in files), "the files")
        for each in files:
            yield from _read(each, names, each.relative_to(path).with_suffix("").as_posix())
        return
    require_memory(path.stat().st_size, "the file")
    if (suffix := path.suffix.lower()) == ".npy":
        with path.open("rb") as file:
            yield only or path.stem, _read_array(file, path.name)
    elif suffix == ".pb":
        yield _read_tensor(path, names, only)
    # By content, since --save-inputs writes an archive under any name that it is given.
    elif suffix == ".npz" or (path.is_file() and zipfile.is_zipfile(path)):
        with zipfile.ZipFile(path) as archive:
            require_memory(sum(each.file_size for each in archive.infolist()), "the arrays")
            for name in archive.namelist():
                with archive.open(name) as member:
                    yield name.removesuffix(".npy"), _read_array(member, name)
    else:
        yield from _in_json(json.loads(path.read_bytes(), object_pairs_hook=without_repeats), only)


def _read_array(file: Any, name: str) -> Any:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise ValueError(f"{name} is not a whole .npy array ({error})") from error
        raise ValueError(
            f"{name} holds pickled objects, which are never loaded. Save strings with .astype(str)"
        ) from error


def _read_tensor(path: Path, names: Sequence[str], only: str | None) -> tuple[str, Any]:
    """ONNX test data has the input's name in the tensor, or else its position in the file's."""
    tensor = onnx.load_tensor_from_string(path.read_bytes())
    if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError(f"{path.name} is not a tensor that holds its own data")
    by_position = {f"input_{index}": name for index, name in enumerate(names)}
    is_numbered = re.fullmatch(r"input_\d+", path.stem)
    name = by_position.get(path.stem, path.stem) if is_numbered else only or path.stem
    return tensor.name if tensor.name in names else name, onnx.numpy_helper.to_array(tensor)


def _in_json(document: Any, only: str | None) -> list[tuple[str, Any]]:
    if isinstance(document, dict):
        return list(document.items())
    if only is None:
        raise ValueError('the JSON must be an object such as {"INPUT": [[1, 2, 3]]}')
    return [(only, document)]


def _input_for(key: str, names: Sequence[str]) -> str:
    """Allows for what a file's name cannot hold, and for np.savez's names of unnamed arrays."""
    if key in names:
        return key
    plain = _NOT_IN_FILE_NAMES.sub("_", key)
    alike = [name for name in names if _NOT_IN_FILE_NAMES.sub("_", name) == plain]
    alike = alike or [name for index, name in enumerate(names) if key == f"arr_{index}"]
    if len(alike) != 1:
        raise ValueError(f"the model has no input {key!r}. {suggest(key, names)}")
    return alike[0]
