"""Custom operators, and the set of them that one engine knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ortkit.errors import OptionsError
from ortkit.model.names import plain_domain, qualified_name
from ortkit.shapes.context import ShapeContext


@dataclass(frozen=True)
class Operator:
    """A shape function, and optionally a kernel, for the nodes of one domain and type.

    Raises:
        OptionsError: A field has the wrong type.

    Example:
        >>> def same_shape(ctx):
        ...     ctx.set_output_shape(0, ctx.input_shape(0))
        >>> def negate(inputs, outputs, attributes):
        ...     outputs[0][...] = -inputs[0]
        >>> operator = ortkit.Operator("com.example", "Negate", same_shape, kernel=negate)
        >>> engine = ortkit.Engine(operators=[operator])
    """

    domain: str
    """The nodes' domain, such as "com.example"."""
    op_type: str
    """The nodes' type."""
    infer: Callable[[ShapeContext], object]
    """Reads a node's inputs from the context, and sets its outputs' shapes there."""
    _: KW_ONLY
    kernel: Callable[..., None] | None = None
    """Called as `kernel(inputs, outputs, attributes)`, to fill outputs that `infer` sized."""
    version: int = 1
    """The first opset version that it applies to, up to the `version` of a later Operator."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Values for the attributes that a node leaves out."""

    def __post_init__(self) -> None:
        checks = {
            "domain": (isinstance(self.domain, str), "a string"),
            "op_type": (isinstance(self.op_type, str) and self.op_type, "a name"),
            "infer": (callable(self.infer), "a function"),
            "kernel": (self.kernel is None or callable(self.kernel), "a function or None"),
            "version": (type(self.version) is int and self.version >= 1, "a number from 1 up"),
            "defaults": (isinstance(self.defaults, Mapping), "a mapping"),
        }
        for name, (is_valid, expected) in checks.items():
            if not is_valid:
                given = getattr(self, name)
                raise OptionsError(f"An Operator's {name} is {expected}, not {given!r}.")
        object.__setattr__(self, "defaults", dict(self.defaults))

    def __str__(self) -> str:
        return qualified_name(self.domain, self.op_type)


class Operators:
    """Operators, looked up by domain, type and opset version."""

    def __init__(self, operators: Iterable[Operator] = ()) -> None:
        self._versions: dict[tuple[str, str], dict[int, tuple[Operator, str]]] = {}
        for operator in operators:
            self.add(operator)

    def add(self, operator: Operator, origin: str = "Engine(operators=...)") -> None:
        """Add an operator. `origin` says where it came from, for messages."""
        if not isinstance(operator, Operator):
            raise OptionsError(f"{origin} gave {operator!r}, which is not an ortkit.Operator.")
        versions = self._versions.setdefault((plain_domain(operator.domain), operator.op_type), {})
        first, first_origin = versions.setdefault(operator.version, (operator, origin))
        if first is not operator:
            raise OptionsError(
                f"Version {operator.version} of the operator {operator} is defined twice, by "
                f"{first_origin} and by {origin}. Remove one, or give it another version."
            )

    def find(self, domain: str, op_type: str, opset: int) -> Operator | None:
        """The newest operator that is no newer than `opset`."""
        versions = self._versions.get((plain_domain(domain), op_type), {})
        newest = max((version for version in versions if version <= opset), default=None)
        return None if newest is None else versions[newest][0]

    def __iter__(self) -> Iterator[Operator]:
        return (entry[0] for versions in self._versions.values() for entry in versions.values())

    def __len__(self) -> int:
        return sum(map(len, self._versions.values()))
