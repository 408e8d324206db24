"""For each operator that is modelled, how its outputs' facts follow from those of its inputs."""

from onnx import NodeProto

from ortkit.analysis.coupling.facts import Rule
from ortkit.analysis.coupling.rules import attention, elementwise, indexing, layers, layout, sums
from ortkit.model.names import plain_domain

_RULES = {
    **attention.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **layers.RULES,
    **layout.RULES,
    **sums.RULES,
}
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")

REFUSED = {
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
        "takes one scale from all the rows of a batch",
    ),
    **dict.fromkeys(("StringSplit", "Tokenizer"), "pads every row to the longest of a batch"),
}
"""Operators that have no rule because they are known to couple rows, each with how."""


def find_rule(node: NodeProto) -> Rule | None:
    """A rule is listed under DOMAIN.OPERATOR only where the domains' operators differ."""
    if (domain := plain_domain(node.domain)) not in _RUNTIME_DOMAINS:
        return None
    return _RULES.get(f"{domain}.{node.op_type}") or _RULES.get(node.op_type)
