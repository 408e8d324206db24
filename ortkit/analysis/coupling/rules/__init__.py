"""How the facts of a node's outputs follow from those of its inputs. Records name these rules."""

from functools import cache
from pkgutil import resolve_name

from ortkit.analysis.coupling.facts import Rule
from ortkit.ops import Op, Trait


def find_rule(op: Op) -> Rule | None:
    name = op.batching or (op.has(Trait.ELEMENTWISE) and "elementwise.broadcast")
    return _resolve(name) if name else None


@cache
def _resolve(name: str) -> Rule:
    return resolve_name(f"{__name__}.{name}")  # type: ignore[no-any-return]
