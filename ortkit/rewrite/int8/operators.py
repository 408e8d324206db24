"""Writing the operators that move between float32 and uint8, for a model of any opset."""

from collections.abc import Iterable, Sequence

import numpy as np

from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor
from ortkit.rewrite.int8.scales import Scale

FIRST_OPSET_POOLING_BYTES = 12
_FIRST_QUANTISED_OPSET = 10


def quantised_domain(editor: Editor) -> str:
    """The runtime's own domain has copies of the standard operators, for older models."""
    return CONTRIB_DOMAIN if editor.model.opset < _FIRST_QUANTISED_OPSET else ""


def scale_inputs(editor: Editor, value: str, part: str, scale: Scale) -> list[str]:
    return [editor.weight(value, f"{part}/{name}", each) for name, each in scale._asdict().items()]


def quantise(editor: Editor, value: str, scale: Sequence[str], output: str) -> str:
    return editor.add("QuantizeLinear", [value, *scale], output, domain=quantised_domain(editor))


def dequantise(editor: Editor, value: str, scale: Sequence[str], output: str) -> str:
    return editor.add("DequantizeLinear", [value, *scale], output, domain=quantised_domain(editor))


def reduce(
    editor: Editor, op_type: str, value: str, axes: Iterable[int], output: str, keepdims: int = 1
) -> str:
    if editor.model.opset < (13 if op_type == "ReduceSum" else 18):
        return editor.add(op_type, [value], output, axes=list(axes), keepdims=keepdims)
    listed = editor.weight(output, "axes", np.array(list(axes), np.int64))
    return editor.add(op_type, [value, listed], output, keepdims=keepdims)
