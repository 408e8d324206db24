"""The user's samples as a set of requests, each with its own shapes, read one at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ortkit._util.text import format_names, printable
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.dims import Kind
from ortkit.analysis.roles import PAYLOADS
from ortkit.errors import InputError
from ortkit.memory.spec import TensorSpec
from ortkit.model.source import ModelSource
from ortkit.samples.overrides import Overrides, bind
from ortkit.samples.plan import Plan
from ortkit.samples.readers import choose_reader
from ortkit.samples.readers.base import Entry, Reading, Target, Values, reading_errors
from ortkit.samples.sizes import candidates


class Sample(NamedTuple):
    label: str
    """Where it is in the user's data, such as "line 12" or a file's name."""
    feeds: dict[str, Any]


@dataclass(frozen=True)
class SampleSet:
    """Each iteration reads the files again, and holds one sample at a time."""

    description: str
    """How many samples were read, and how they were prepared."""
    _where: str
    _reading: Reading
    _target: Target
    _count: int

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        return self.spread(self._count)

    def spread(self, most: int) -> Iterator[Sample]:
        """Up to `most` samples, evenly spaced through the set. The others are not decoded."""
        most = min(most, self._count)
        with reading_errors(self._where):
            for index, entry in enumerate(self._reading.entries()):
                if index * most % self._count < most:
                    values = _load(entry, self._target, self._where)
                    yield Sample(entry.label, self._completed(entry.label, values))

    def _completed(self, label: str, values: Values) -> dict[str, Any]:
        """The feeds, with the inputs that the sample lacks made to match it."""
        signature = self._target.analysis.signature
        overrides = Overrides(0, (), given=values, from_file=frozenset(values))
        try:
            overrides, sizes = bind(overrides, signature)
        except InputError as error:
            raise InputError(f"{self._where}, {label}: {error}") from error
        for dim in signature.dims.values():
            if dim.name not in sizes and dim.kind is not Kind.TOTAL:
                usual = next(iter(candidates(dim, signature, sizes)))
                sizes[dim.name] = 0 if dim.kind is Kind.PAST else usual
        return values | Plan(signature, overrides, sizes).feeds()


def read_samples(
    path: Path,
    model: ModelSource,
    specs: Mapping[str, TensorSpec],
    *,
    tokenizer: Path | None = None,
) -> SampleSet:
    """The samples in a file or folder, as feeds for a model whose session has the inputs `specs`.

    Raises InputError if there are none, or the first is faulty. A later fault raises it then.
    """
    target = Target(model, ModelAnalysis(model, specs), tokenizer)
    where = f"--inputs {printable(str(path))}"
    with reading_errors(where):
        reading = choose_reader(path.expanduser(), target)
        entries = reading.entries()
        if (first := next(entries, None)) is None:
            raise InputError(f"{where} holds no inputs.")
        given = _load(first, target, where)
        count = 1 + sum(1 for _ in entries)
    source = printable(path.name or str(path))
    description = f"Read {count:,} sample{'s' * (count > 1)} from {source}: {reading.how}."
    inputs = target.analysis.signature.inputs
    if lacking := [
        each.name for each in inputs if each.role in PAYLOADS and each.name not in given
    ]:
        description += f" They lack {format_names(lacking)}, which got generated values."
    return SampleSet(description, where, reading, target, count)


def _load(entry: Entry, target: Target, where: str) -> Values:
    where = f"{where}, {entry.label}"
    with reading_errors(where):
        values = entry.load()
    return target.converted(values, where)
