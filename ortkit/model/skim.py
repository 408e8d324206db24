"""Reading a model file while seeking past its weights.

Parsing a whole model beside a loaded session would treble the memory that the process needs.
"""

import io
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

MOST_VALUES_KEPT = 1024  # shapes, axes and ranges are needed by value; anything larger is a weight
_LARGEST_FIELD_COPIED = MOST_VALUES_KEPT * 16  # no number takes more than 16 bytes
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def skim_model(file: BinaryIO) -> onnx.ModelProto:
    """The model in `file`. Its large tensors keep their names and shapes, and count as external."""
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    return onnx.load_model_from_string(_skim(file, end, onnx.ModelProto.DESCRIPTOR))


def _skim(file: BinaryIO, end: int, message: Any) -> bytes:
    """The protobuf fields of one message, up to offset `end`, without large tensor data."""
    parts, skipped = [], False
    while file.tell() < end:
        tag = _read_varint(file)
        if tag & 7 != _LENGTH_DELIMITED:
            parts += [_varint(tag), _read_number(file, tag & 7)]
            continue
        size = _read_varint(file)
        if file.tell() + size > end:
            raise DecodeError("a field runs past the end of its message")
        field = message.fields_by_number.get(tag >> 3)
        if size <= _LARGEST_FIELD_COPIED or field is None:
            payload = file.read(size)
        elif field.message_type:
            payload = _skim(file, file.tell() + size, field.message_type)
        elif message.name == "TensorProto" and field.name.endswith("_data"):
            file.seek(size, io.SEEK_CUR)
            skipped = True
            continue
        else:
            payload = file.read(size)
        parts += [_varint(tag), _varint(len(payload)), payload]
    if skipped:  # of two values for one field, the later counts
        parts.append(onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL).SerializeToString())
    return b"".join(parts)


def _read_number(file: BinaryIO, wire_type: int) -> bytes:
    if wire_type == _VARINT:
        return _varint(_read_varint(file))
    if wire_type not in _FIXED_WIDTHS:
        raise DecodeError(f"unknown wire type {wire_type}")
    return file.read(_FIXED_WIDTHS[wire_type])


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number is cut short")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
