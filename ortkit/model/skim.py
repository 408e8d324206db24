"""Finding a model's weights in its encoding, without reading them and without importing onnx.

Parsing a whole model beside a loaded session would treble the memory that the process needs.
"""

from ortkit.model import wire

MOST_VALUES_KEPT = 1024  # shapes, axes and ranges are needed by value; anything larger is a weight
_LARGEST_FIELD_KEPT = MOST_VALUES_KEPT * 16  # no number takes more than 16 bytes
_LARGEST_SEARCHED = 4096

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
_IS_EXTERNAL = wire.encode(14, wire.VARINT, b"\x01")


def without_weights(data: wire.Data) -> bytes:
    """The model, in which large tensors keep their names and shapes and count as external.

    Raises wire.MalformedError.
    """
    return _stripped(data, (0, len(data)), "model")


def _stripped(data: wire.Data, span: wire.Span, kind: str) -> bytes:
    parts, paths, dropped = [], _PATHS[kind], False
    kept_from = kept_to = span[0]
    for number, _, (start, end) in wire.fields(data, span):
        if end - start > _LARGEST_FIELD_KEPT and (inner := paths.get(number, "entry")) != "entry":
            parts.append(data.read(kept_from, kept_to))
            if inner == "values":
                dropped = True
            else:
                parts.append(wire.encode(number, wire.NESTED, _stripped(data, (start, end), inner)))
            kept_from = end
        kept_to = end
    # Of two values for one field, the later counts.
    return b"".join([*parts, data.read(kept_from, kept_to), _IS_EXTERNAL * dropped])


def external_locations(data: wire.Data) -> list[str]:
    """The files that hold external weights, relative to the model. Raises wire.MalformedError."""
    locations, pending = set(), [("model", (0, len(data)))]
    while pending:
        kind, span = pending.pop()
        if kind == "entry":
            if wire.text(data, span, 1) == "location":
                locations.add(wire.text(data, span, 2))
            continue
        paths = _PATHS[kind]
        for number, wire_type, child in wire.fields(data, span):
            inner = paths.get(number, "values")
            if inner != "values" and wire_type == wire.NESTED and _may_name_a_file(data, child):
                pending.append((inner, child))
    return sorted(locations)


def _may_name_a_file(data: wire.Data, span: wire.Span) -> bool:
    """Searching a small message is much quicker than walking it."""
    return span[1] - span[0] > _LARGEST_SEARCHED or b"location" in data.read(*span)
