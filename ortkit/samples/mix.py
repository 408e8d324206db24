"""Mixed shapes, as in --dim sequence_length=8,32,128: a workload for each choice of sizes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortkit._util.text import printable
from ortkit.errors import InputError
from ortkit.samples.flags import InputFlags
from ortkit.samples.search import find_workload
from ortkit.samples.workload import Workload

if TYPE_CHECKING:
    from ortkit.session import Session

MOST_SHAPES = 64
# A batching pool checks merged runs until it has seen enough different rows agree.
_DISTINCT_REQUESTS = 128
_MOST_REQUEST_BYTES = 256 << 20
# No size starts with a zero, so that 1,024 is refused and not read as 1 and 24.
_SIZES = re.compile(r"(0|[1-9]\d*)(\s*,\s*(0|[1-9]\d*))+")


@dataclass(frozen=True)
class Mix:
    """Each shape goes by a label such as "length=8". A lone shape's label is empty."""

    workloads: Mapping[str, Workload]
    shares: tuple[str, ...]
    """The labels, each as often as its sizes were listed."""

    @property
    def first(self) -> Workload:
        return self.workloads[self.shares[0]]

    @property
    def guesses(self) -> tuple[str, ...]:
        """The guesses of all shapes. One that only some shapes needed starts with their label."""
        shared = set.intersection(*(set(each.guesses) for each in self.workloads.values()))
        lines = (
            guess if guess in shared else f"{label}: {guess}"
            for label, workload in self.workloads.items()
            for guess in workload.guesses
        )
        return tuple(dict.fromkeys(lines))

    def save(self, path: Path) -> None:
        if len(self.workloads) > 1:
            raise InputError("--save-inputs holds one shape. Give each --dim one size.")
        self.first.save(path)

    def requests(self) -> list[dict[str, Any]]:
        """Feeds that differ in their values, with each shape in its share."""
        requests: list[dict[str, Any]] = []
        held, wanted = 0, max(_DISTINCT_REQUESTS, 0 if self.first.generated else self.first.items)
        while len(requests) < wanted and held < _MOST_REQUEST_BYTES:
            for label in self.shares:
                requests.append(self.workloads[label].request(len(requests)))
                held += sum(getattr(value, "nbytes", 0) for value in requests[-1].values())
        return requests


def find_mix(session: Session, flags: InputFlags) -> Mix:
    """Every combination of the listed sizes, each seen to run. Raises InputError otherwise."""
    shapes = list(_combinations(flags))
    workloads = {label: find_workload(session, one) for label, one in dict(shapes).items()}
    return Mix(workloads, tuple(label for label, _ in shapes))


def _combinations(flags: InputFlags) -> Iterator[tuple[str, InputFlags]]:
    choices = [_choices(text) for text in dict.fromkeys(flags.dims)]
    if (count := math.prod(map(len, choices))) > MOST_SHAPES:
        raise InputError(
            f"The sizes in --dim make {count:,} shapes, and the limit is {MOST_SHAPES}. List fewer."
        )
    for dims in itertools.product(*choices):
        varied = (dim for dim, listed in zip(dims, choices, strict=True) if len(set(listed)) > 1)
        yield printable(" ".join(varied)), replace(flags, dims=dims)


def _choices(text: str) -> list[str]:
    name, equals, sizes = text.rpartition("=")
    if not _SIZES.fullmatch(sizes.strip()):
        return [text]
    return [f"{name}{equals}{size.strip()}" for size in sizes.split(",")]
