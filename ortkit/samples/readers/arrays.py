"""Samples that are arrays already: the rows of one file, or a file or folder for each."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortkit._util.text import printable
from ortkit.samples.convert import convert
from ortkit.samples.files import read_inputs
from ortkit.samples.readers.base import Entry, Reading, SampleConsumer, Values, file_entries


def read_arrays(path: Path, target: SampleConsumer, document: Any = None) -> Reading:
    """One request, whose rows are samples if the model takes them one at a time."""
    target.refuse_columns()
    values = read_inputs(path, list(target.ports), list(target.defaults), document)
    for name in values.keys() & target.inputs.keys():
        if not isinstance(values[name], np.ndarray):
            values[name] = convert(values[name], target.ports[name], f"--inputs, {name!r}")
    axes = _row_axes(values, target)
    counts = {values[name].shape[axis] for name, axis in axes.items()}
    if len(counts) != 1 or (count := counts.pop()) < 2:
        only = Entry(printable(path.name), lambda: values)
        return Reading(lambda: iter([only]), "arrays, as they are", values)

    def row(index: int) -> Values:
        return values | {name: np.take(values[name], [index], axis) for name, axis in axes.items()}

    def entries() -> Iterator[Entry]:
        return (Entry(f"row {index + 1}", partial(row, index)) for index in range(count))

    is_request = all(target.inputs[name].batch_axis is not None for name in axes)
    return Reading(entries, "one for each row of its arrays", values if is_request else None)


def read_array_sets(paths: Sequence[Path], target: SampleConsumer) -> Reading:
    def load(path: Path) -> Values:
        return read_inputs(path, list(target.ports), list(target.defaults))

    if len(paths) == 1:
        return read_arrays(paths[0], target)
    names = printable(f"{paths[0].name} to {paths[-1].name}")
    return Reading(file_entries(paths, paths[0].parent, load), f"the arrays in {names}")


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
