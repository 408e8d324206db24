"""Which outputs differ between two runs on the same inputs."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from ortkit.accuracy.tolerance import differing

_Values = Mapping[str, Any]
_FEWEST_REPEATS, _MOST_REPEATS = 3, 8  # a random label may well come up twice


def random_outputs(
    run: Callable[[_Values], _Values], examples: Sequence[tuple[_Values, _Values]]
) -> frozenset[str]:
    """Runs some of `examples` again. Each is feeds, and the outputs that they gave."""
    repeats = max(_FEWEST_REPEATS, min(len(examples), _MOST_REPEATS))
    again = islice(cycle(examples), repeats)
    return frozenset(name for feeds, outputs in again for name in differing(outputs, run(feeds)))
