"""Writing a suspect as a model with its inputs and right outputs, in ONNX's test-data layout."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from pathlib import Path

from onnx import helper, numpy_helper

from ortkit._util.files import write_atomically
from ortkit._util.text import printable
from ortkit.errors import OptionsError
from ortkit.memory.dtypes import element_of
from ortkit.rewrite.saving import save
from ortkit.tools.compare.locating.search import Suspect
from ortkit.tools.compare.locating.version import is_tensor


def save_smallest(suspects: Iterable[Suspect], folder: Path) -> bool:
    """False if none of them fails when it runs alone."""
    by_size = sorted(suspects, key=lambda each: len(each.units))
    smallest = next((each for each in by_size if each.pair.own_error(each.units).is_real), None)
    try:
        if smallest:
            _save(smallest, folder)
    except OSError as error:
        where = printable(str(folder))
        raise OptionsError(f"Cannot write --save-case {where}: {error.strerror}.") from error
    return smallest is not None


def _save(suspect: Suspect, folder: Path) -> None:
    """The nodes are B's, and the values are A's."""
    pair = suspect.pair
    taken, given = pair.edges(suspect.units)
    inputs = pair.reference(taken)
    feeds, right = pair.for_b(inputs), pair.a.run(given, inputs)
    outputs = {pair.links[name].name: pair.links[name].to_b(value) for name, value in right.items()}
    part = pair.b.part(list(outputs), feeds)
    graph, data = part.proto.graph, folder / "test_data_set_0"
    if folder.is_dir() and any(folder.iterdir()):  # it was empty when the search began
        raise FileExistsError(errno.EEXIST, "it is no longer empty")
    data.mkdir(parents=True)
    for stem, ports, values in (("input", graph.input, feeds), ("output", graph.output, outputs)):
        for number, port in enumerate(ports):
            value = values[port.name]
            convert = numpy_helper.from_array if is_tensor(value) else numpy_helper.from_list
            stored = convert(value, port.name).SerializeToString()
            write_atomically(data / f"{stem}_{number}.pb", stored)
            if is_tensor(value) and not port.type.tensor_type.HasField("shape"):
                code = element_of(value.dtype).code  # onnx's checker wants every port's rank
                port.type.CopyFrom(helper.make_tensor_type_proto(code, value.shape))
    save(part, folder / "model.onnx", external=False)
