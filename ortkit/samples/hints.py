"""Further plans that a rejection suggests, beyond the usual sizes."""

import itertools
import re
from collections.abc import Iterator

from ortkit.analysis.dims import EXTENTS, Kind
from ortkit.samples.plan import Plan

_SHORTEST_EXTENT = 8  # smaller numbers in an error are mostly axes and ranks
_SIZE_IN_MESSAGE = re.compile(r"(?<![\w.:/-])\d{1,6}(?![\w/]|\.\d)")  # not "file.cc:12" or "Add_3"
_TEXT_LINES = ((48, 320), (32, 320))


def plans_from_message(rejected: Plan, message: str) -> Iterator[Plan]:
    """Plans with the sizes that an error points to, since it often names the one it expected."""
    in_use = {size for shape in rejected.shapes().values() for size in shape}
    numbers = [int(number) for number in _SIZE_IN_MESSAGE.findall(message)]
    for kind, names in _open_dims(rejected).items():
        scaled = _in_proportion(rejected.sizes[names[0]], numbers) if kind in EXTENTS else ()
        for size in dict.fromkeys([*scaled, *numbers]):
            if size not in in_use and size >= (_SHORTEST_EXTENT if kind in EXTENTS else 1):
                yield rejected.resized(dict.fromkeys(names, size), "from the model's own error")


def plans_for_text_lines(rejected: Plan) -> Iterator[Plan]:
    """A model that refuses squares may read lines of text, which are low and wide."""
    sides = _open_dims(rejected).get(Kind.SIDE, [])
    for line in _TEXT_LINES if len(sides) == 2 else ():
        yield rejected.resized(dict(zip(sides, line, strict=True)), "shaped like a line of text")


def plans_with_equal_lengths(rejected: Plan) -> Iterator[Plan]:
    """Ids and features may run side by side, though their lengths are named apart."""
    open_dims = _open_dims(rejected)
    tokens, names = open_dims.get(Kind.TOKENS), []
    # A number for each step, such as a pitch, looks like a row of features.
    for kind in (Kind.FRAMES, Kind.FEATURES):
        if tokens and kind in open_dims:
            names += open_dims[kind]
            sizes = dict.fromkeys(names, rejected.sizes[tokens[0]])
            yield rejected.resized(sizes, f"the same as {tokens[0]}")


def is_last_resort(plan: Plan) -> bool:
    """Whether a length was guessed as 1, which broadcasting lets through where it is wrong."""
    lengths = plan.signature.of_kind(Kind.TOKENS, Kind.FRAMES)
    is_decoding = bool(plan.past)
    return not is_decoding and any(d.name in plan.reasons and plan.size(d) == 1 for d in lengths)


def _open_dims(plan: Plan) -> dict[Kind, list[str]]:
    """The dims that neither the user nor the graph has settled, by kind."""
    names: dict[Kind, list[str]] = {}
    for dim in plan.signature.dims.values():
        if plan.is_guessed(dim) and dim.kind is not Kind.BATCH:
            names.setdefault(dim.kind, []).append(dim.name)
    return names


def _in_proportion(size: int, numbers: list[int]) -> Iterator[int]:
    """If `size` was strided down to the one number, the size that would give the other."""
    for got, wanted in itertools.permutations(numbers[-2:], 2):
        if 1 < got < size and size % got == 0:
            yield size // got * wanted
