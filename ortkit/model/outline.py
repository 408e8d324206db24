"""A few facts about an ONNX file, read straight from its protobuf encoding.

The onnx package would take longer to import than the runtime does, and would copy every weight.
This skips over them, so a plain session can afford to ask.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from ortkit.model.source import ModelSource

_Data: TypeAlias = bytes | mmap.mmap
_Span: TypeAlias = tuple[int, int]

# Field numbers are those of onnx.proto.
_IR_VERSION, _GRAPH, _OPSET_IMPORT, _FUNCTIONS = 1, 7, 8, 25
_INPUT, _OUTPUT = 11, 12
_PATHS_TO_EXTERNAL_DATA = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_VARINT, _FIXED64, _NESTED, _FIXED32 = 0, 1, 2, 5


class MalformedError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(MalformedError):
    """A field runs past the end of the bytes."""


class Outline(NamedTuple):
    ir_version: int
    opsets: dict[str, int]
    has_graph: bool
    scalars: frozenset[str]
    """Inputs and outputs declared with rank 0, which the runtime reports as it does no rank."""
    dim_names: tuple[str, ...]
    """The named dims of the inputs."""


def read_outline(source: ModelSource) -> Outline:
    with _mapped(source) as data:
        model = (0, len(data))
        opsets = {
            _text(data, entry, 1) or "ai.onnx": _number(data, entry, 2)
            for entry in _children(data, model, _OPSET_IMPORT)
        }
        graphs = list(_children(data, model, _GRAPH))
        scalars, dim_names = set(), {}
        for graph in graphs:
            for number, value in _fields(data, graph):
                if number not in (_INPUT, _OUTPUT) or isinstance(value, int):
                    continue
                for shape in _children(data, value, 2, 1, 2):  # type, tensor_type, shape
                    names = [_text(data, dim, 2) for dim in _children(data, shape, 1)]
                    if not names:
                        scalars.add(_text(data, value, 1))
                    elif number == _INPUT:
                        dim_names.update(dict.fromkeys(filter(None, names)))
        ir_version = _number(data, model, _IR_VERSION)
    return Outline(ir_version, opsets, bool(graphs), frozenset(scalars), tuple(dim_names))


def has_functions(source: ModelSource) -> bool:
    with _mapped(source) as data:
        return any(_children(data, (0, len(data)), _FUNCTIONS))


def external_files(source: ModelSource) -> list[str]:
    """The files that hold the model's external weights, relative to its folder."""
    locations = set()
    with _mapped(source) as data:
        pending = [("model", (0, len(data)))]
        while pending:
            kind, span = pending.pop()
            if kind == "entry":
                if _text(data, span, 1) == "location":
                    locations.add(_text(data, span, 2))
                continue
            paths = _PATHS_TO_EXTERNAL_DATA[kind]
            for number, value in _fields(data, span):
                if number in paths and not isinstance(value, int):
                    pending.append((paths[number], value))
    return sorted(locations)


@contextmanager
def _mapped(source: ModelSource) -> Iterator[_Data]:
    if source.path is None or not source.path.stat().st_size:
        yield source.data or b""
        return
    with (
        source.path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        yield data


def _fields(data: _Data, span: _Span) -> Iterator[tuple[int, int | _Span]]:
    """Each field's number, with its value if it is an integer or else where its bytes lie."""
    position, end = span
    while position < end:
        tag, position = _varint(data, position, end)
        number, wire_type = tag >> 3, tag & 7
        if not number or wire_type not in (_VARINT, _FIXED64, _NESTED, _FIXED32):
            raise MalformedError
        if wire_type == _VARINT:
            value, position = _varint(data, position, end)
            yield number, value
            continue
        size = 8 if wire_type == _FIXED64 else 4
        if wire_type == _NESTED:
            size, position = _varint(data, position, end)
        if position + size > end:
            raise TruncatedError
        yield number, (position, position + size)
        position += size


def _varint(data: _Data, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise MalformedError


def _children(data: _Data, span: _Span, number: int, *deeper: int) -> Iterator[_Span]:
    for found, value in _fields(data, span):
        if found == number and not isinstance(value, int):
            yield from _children(data, value, *deeper) if deeper else (value,)


def _text(data: _Data, span: _Span, number: int) -> str:
    start, end = next(_children(data, span, number), (0, 0))
    return data[start:end].decode(errors="replace")


def _number(data: _Data, span: _Span, number: int) -> int:
    found = (value for field, value in _fields(data, span) if field == number)
    return next((value for value in found if isinstance(value, int)), 0)
