"""Walking protobuf's encoding in place, which steps over a model's weights without reading them."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from ortkit.model.source import ModelSource

Data: TypeAlias = bytes | mmap.mmap
Span: TypeAlias = tuple[int, int]

VARINT, FIXED64, NESTED, FIXED32 = 0, 1, 2, 5


class MalformedError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(MalformedError):
    """A field runs past the end of the bytes."""


@contextmanager
def mapped(source: ModelSource) -> Iterator[Data]:
    if source.path is None or not source.path.stat().st_size:
        yield source.data or b""
        return
    with (
        source.path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        yield data


def fields(data: Data, span: Span) -> Iterator[tuple[int, int, Span]]:
    """Each field of a message: its number, its wire type and where its payload lies."""
    position, end = span
    while position < end:
        tag, start = read_varint(data, position, end)
        number, wire_type = tag >> 3, tag & 7
        if not number or wire_type not in (VARINT, FIXED64, NESTED, FIXED32):
            raise MalformedError
        if wire_type == VARINT:
            position = read_varint(data, start, end)[1]
        elif wire_type == NESTED:
            size, start = read_varint(data, start, end)
            position = start + size
        else:
            position = start + (8 if wire_type == FIXED64 else 4)
        if position > end:
            raise TruncatedError
        yield number, wire_type, (start, position)


def children(data: Data, span: Span, number: int, *deeper: int) -> Iterator[Span]:
    """The nested fields at the end of a path of field numbers."""
    for found, wire_type, child in fields(data, span):
        if (found, wire_type) == (number, NESTED):
            yield from children(data, child, *deeper) if deeper else (child,)


def text(data: Data, span: Span, number: int) -> str:
    start, end = next(children(data, span, number), (0, 0))
    return data[start:end].decode(errors="replace")


def integer(data: Data, span: Span, number: int) -> int | None:
    for found, wire_type, payload in fields(data, span):
        if (found, wire_type) == (number, VARINT):
            return read_varint(data, *payload)[0]
    return None


def read_varint(data: Data, position: int, end: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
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


def encode(number: int, wire_type: int, payload: bytes) -> bytes:
    size = _varint(len(payload)) if wire_type == NESTED else b""
    return _varint(number << 3 | wire_type) + size + payload


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
