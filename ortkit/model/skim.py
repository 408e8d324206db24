"""Reading a model file while seeking past its weights.

Parsing a whole model beside a loaded session would treble the memory that the process needs.
"""

from typing import Any

import onnx

from ortkit.model import wire
from ortkit.model.source import ModelSource

MOST_VALUES_KEPT = 1024  # shapes, axes and ranges are needed by value; anything larger is a weight
_LARGEST_FIELD_COPIED = MOST_VALUES_KEPT * 16  # no number takes more than 16 bytes


def skim_model(source: ModelSource) -> onnx.ModelProto:
    """The model, in which large tensors keep their names and shapes and count as external.

    Raises wire.MalformedError or protobuf's DecodeError.
    """
    with wire.opened(source) as data:
        return onnx.load_model_from_string(_skim(data, (0, len(data)), onnx.ModelProto.DESCRIPTOR))


def _skim(data: wire.Data, span: wire.Span, message: Any) -> bytes:
    """The fields of one message, without large tensor data."""
    parts, skipped = [], False
    for number, wire_type, (start, end) in wire.fields(data, span):
        field = message.fields_by_number.get(number)
        is_large = field is not None and end - start > _LARGEST_FIELD_COPIED
        if is_large and field.message_type:
            payload = _skim(data, (start, end), field.message_type)
        elif is_large and message.name == "TensorProto" and field.name.endswith("_data"):
            skipped = True
            continue
        else:
            payload = data.read(start, end)
        parts.append(wire.encode(number, wire_type, payload))
    if skipped:  # of two values for one field, the later counts
        parts.append(onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL).SerializeToString())
    return b"".join(parts)
