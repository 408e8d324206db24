"""Walking protobuf's encoding in place, which steps over a model's weights without reading them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]

VARINT, FIXED64, NESTED, FIXED32 = 0, 1, 2, 5

_BLOCK_BYTES = 16 * 1024
_LONGEST_HEADER = 20  # a field's tag and its length or value, of ten bytes each


class MalformedError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(MalformedError):
    """A field runs past the end of the bytes."""


class Data:
    """A model's bytes, read a block at a time.

    A memory map would be simpler, but reading one whose file has been truncated kills the process.
    """

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self._block, self._offset = b"", -1

    def __len__(self) -> int:
        return self._size

    def read(self, start: int, end: int) -> bytes:
        block, offset = self.block_at(start)
        if end - offset <= len(block):
            return block[start - offset : end - offset]
        return self._read(start, end)

    def block_at(self, position: int) -> tuple[bytes, int]:
        """A block that holds the whole header of a field at `position`, and the block's offset."""
        offset = position - position % _BLOCK_BYTES
        if offset != self._offset:
            end = min(offset + _BLOCK_BYTES + _LONGEST_HEADER, self._size)
            self._block, self._offset = self._read(offset, end), offset
        return self._block, offset

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        found = self._file.read(end - start)
        if len(found) < end - start:
            raise TruncatedError
        return found


def fields(data: Data, span: Span) -> Iterator[tuple[int, int, Span]]:
    """Each field of a message: its number, its wire type and where its payload lies."""
    position, end = span
    while position < end:
        block, offset = data.block_at(position)
        index, limit = position - offset, end - offset
        stop = min(limit, _BLOCK_BYTES)
        while index < stop:
            tag, start = block[index], index + 1
            if tag >= 0x80:
                tag, start = _read_varint(block, index, limit)
            number, wire_type = tag >> 3, tag & 7
            if not number or wire_type not in (VARINT, FIXED64, NESTED, FIXED32):
                raise MalformedError
            if wire_type == VARINT:
                index = _read_varint(block, start, limit)[1]
            elif wire_type == NESTED:
                size, start = _read_varint(block, start, limit)
                index = start + size
            else:
                index = start + (8 if wire_type == FIXED64 else 4)
            if index > limit:
                raise TruncatedError
            yield number, wire_type, (offset + start, offset + index)
        position = offset + index


def children(data: Data, span: Span, number: int, *deeper: int) -> Iterator[Span]:
    """The nested fields at the end of a path of field numbers."""
    for found, wire_type, child in fields(data, span):
        if (found, wire_type) == (number, NESTED):
            yield from children(data, child, *deeper) if deeper else (child,)


def text(data: Data, span: Span, number: int) -> str:
    found = next(children(data, span, number), None)
    return data.read(*found).decode(errors="replace") if found else ""


def integer(data: Data, span: Span, number: int) -> int | None:
    return next(iter(integers(data, span, number)), None)


def integers(data: Data, span: Span, number: int) -> tuple[int, ...]:
    """The signed items of a repeated field, packed or not."""
    items = []
    for found, wire_type, payload in fields(data, span):
        if found == number and wire_type in (VARINT, NESTED):
            encoded, position = data.read(*payload), 0
            while position < len(encoded):
                item, position = _read_varint(encoded, position, len(encoded))
                items.append(item - 2**64 if item >= 2**63 else item)
    return tuple(items)


def _read_varint(block: bytes, position: int, end: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    if position < end and block[position] < 0x80:
        return block[position], position + 1
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError
        byte = block[position]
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
