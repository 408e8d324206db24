"""Reading protobuf's encoding. The onnx package takes longer to import than the runtime does."""

from __future__ import annotations

from collections.abc import Iterator
from io import BufferedIOBase
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]

_VARINT, _NESTED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
_LONGEST_HEADER = 20  # a field's tag and its length or value, of ten bytes each


class MalformedError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(MalformedError):
    """A field runs past the end of the bytes."""


class Message:
    """The fields of one message, by their numbers. Raises MalformedError."""

    def __init__(self, data: bytes) -> None:
        self.payloads: dict[int, list[bytes]] = {}
        end, size = 0, len(data)
        while end < size:
            number, start, end = _header(data, end)
            self.payloads.setdefault(number, []).append(data[start:end])
        if end > size:
            raise TruncatedError

    def __contains__(self, number: int) -> bool:
        return number in self.payloads

    def message(self, number: int) -> Message:
        """Empty if the field is absent. As in protobuf, several values of it are merged."""
        return Message(self.raw(number))

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self.payloads.get(number, ()))

    def raw(self, number: int) -> bytes:
        return b"".join(self.payloads.get(number, ()))

    def text(self, number: int) -> str:
        return self.payloads[number][-1].decode(errors="replace") if number in self else ""

    def texts(self, number: int) -> list[str]:
        return [each.decode(errors="replace") for each in self.payloads.get(number, ())]

    def integer(self, number: int) -> int:
        return self.integers(number)[-1] if self.raw(number) else 0

    def integers(self, number: int) -> tuple[int, ...]:
        """The signed items of a repeated field, packed or not."""
        items, encoded, position = [], self.raw(number), 0
        while position < len(encoded):
            item, position = _read_varint(encoded, position)
            items.append(item - 2**64 if item >= 2**63 else item)
        return tuple(items)


def fields(file: BufferedIOBase, span: Span) -> Iterator[tuple[int, Span]]:
    """Each field of a message in a file, with where its payload lies. No payload is read.

    A memory map would be simpler, but reading one whose file has been truncated kills the process.
    """
    position, limit = span
    while position < limit:
        file.seek(position)
        number, start, end = _header(file.read(_LONGEST_HEADER), 0)
        if position + end > limit:
            raise TruncatedError
        yield number, (position + start, position + end)
        position += end


def whole(file: BufferedIOBase) -> Span:
    return 0, file.seek(0, 2)


def read(file: BufferedIOBase, span: Span) -> bytes:
    file.seek(span[0])
    return file.read(span[1] - span[0])


def nested(number: int, payload: bytes) -> bytes:
    """The encoding of a field that holds a message."""
    return _varint(number << 3 | _NESTED) + _varint(len(payload)) + payload


def _header(data: bytes, position: int) -> tuple[int, int, int]:
    """The number of the field at `position`, and where its payload starts and ends."""
    tag, start = _read_varint(data, position)
    number, wire_type = tag >> 3, tag & 7
    if number and wire_type == _NESTED:
        size, start = _read_varint(data, start)
        return number, start, start + size
    if number and wire_type == _VARINT:
        return number, start, _read_varint(data, start)[1]
    if number and wire_type in _FIXED_SIZES:
        return number, start, start + _FIXED_SIZES[wire_type]
    raise MalformedError


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = shift = 0
    try:
        while (byte := data[position]) >= 0x80:
            if shift == 63:
                raise MalformedError
            value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
    except IndexError:
        raise TruncatedError from None
    return value | byte << shift, position + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
