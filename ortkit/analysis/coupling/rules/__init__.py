"""How the facts of a node's outputs follow from those of its inputs. Records name these rules."""

from functools import cache
from pkgutil import resolve_name

from ortkit.analysis.coupling.facts import Rule
from ortkit.ops import Op, Trait

_resolve = cache(resolve_name)


def find_rule(op: Op) -> Rule | None:
    name = op.batching or (op.has(Trait.ELEMENTWISE) and "elementwise.broadcast")
    return _resolve(f"{__name__}.{name}") if name else None
