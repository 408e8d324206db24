"""Finding a model's weights in its encoding, without reading them and without importing onnx.

Parsing a whole model beside a loaded session would treble the memory that the process needs.
"""

from io import BufferedIOBase

from ortkit.model import wire

MOST_VALUES_KEPT = 1024  # shapes, axes and ranges are needed by value; anything larger is a weight
_LARGEST_FIELD_KEPT = MOST_VALUES_KEPT * 16  # no number takes more than 16 bytes

# For each kind of message, the fields that lead to tensors. The numbers are those of onnx.proto.
_PATHS = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"} | dict.fromkeys((4, 5, 6, 7, 9, 10, 11), "values"),
}
_IS_EXTERNAL = b"\x70\x01"  # a tensor's data_location


def without_weights(file: BufferedIOBase) -> bytes:
    """The model, in which large tensors keep their names and shapes and count as external.

    Raises wire.MalformedError.
    """
    try:
        return _stripped(file, wire.whole(file), "model")
    except RecursionError:  # protobuf itself allows far less nesting
        raise wire.MalformedError from None


def _stripped(file: BufferedIOBase, span: wire.Span, kind: str) -> bytes:
    parts, paths, dropped = [], _PATHS[kind], False
    kept_from = kept_to = span[0]
    for number, (start, end) in wire.fields(file, span):
        if end - start > _LARGEST_FIELD_KEPT and (inner := paths.get(number, "entry")) != "entry":
            parts.append(wire.read(file, (kept_from, kept_to)))
            if inner == "values":
                dropped = True
            else:
                parts.append(wire.nested(number, _stripped(file, (start, end), inner)))
            kept_from = end
        kept_to = end
    # Of two values for one field, the later counts.
    return b"".join([*parts, wire.read(file, (kept_from, kept_to)), _IS_EXTERNAL * dropped])


def external_locations(model: bytes) -> list[str]:
    """The files that hold external weights, relative to the model. Raises wire.MalformedError."""
    locations, pending = set(), [("model", model)]
    while pending:
        kind, data = pending.pop()
        if kind == "values" or b"location" not in data:  # searching is much quicker than parsing
            continue
        message = wire.Message(data)
        if kind == "entry" and message.text(1) == "location":
            locations.add(message.text(2))
        for number, inner in _PATHS.get(kind, {}).items():
            pending += [(inner, each) for each in message.payloads.get(number, ())]
    return sorted(locations)
