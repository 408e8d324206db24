"""The user's samples as a set of requests, each with its own shapes, read one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ortkit._util.text import format_names, printable, suggest
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.dims import Kind
from ortkit.analysis.roles import PAYLOADS
from ortkit.errors import InputError, OrtkitError
from ortkit.memory.spec import TensorSpec
from ortkit.model.source import ModelSource
from ortkit.samples.attempts import plans
from ortkit.samples.convert import convert
from ortkit.samples.flags import InputFlags
from ortkit.samples.overrides import bind, read_overrides
from ortkit.samples.plan import Plan
from ortkit.samples.readers import choose_reader
from ortkit.samples.readers.base import Reading, SampleConsumer, Values
from ortkit.samples.refusals import file_errors


class Sample(NamedTuple):
    label: str
    """Where it is in the user's data, such as "line 12" or a file's name."""
    feeds: dict[str, Any]


class SampleSet:
    """Each iteration reads the files again, and holds one sample at a time.

    The inputs that a sample lacks are made to match it.
    """

    def __init__(self, reading: Reading, target: SampleConsumer, where: str, source: str) -> None:
        self._reading, self._target, self._where = reading, target, where
        self._base: Plan | None = None
        items = iter(reading.items())
        if (first := next(items, None)) is None:
            raise InputError(f"{where} holds no inputs.")
        self.first = self._load(*first)
        """With only the values that the user gave."""
        self._count = count = 1 + sum(1 for _ in items)
        self.how_read = f"Read {count:,} sample{'s' * (count > 1)} from {source}: {reading.how}."
        """How many samples were read, and how they were prepared."""
        self.whole = reading.whole
        """If the file is itself one request, whose rows are the samples: that request."""

    def __len__(self) -> int:
        return self._count

    @property
    def description(self) -> str:
        """`how_read`, and which data had to be generated."""
        inputs = self._target.analysis.signature.inputs
        lacking = [e.name for e in inputs if e.role in PAYLOADS and e.name not in self.first.feeds]
        if not lacking or self._target.flags.values:
            return self.how_read
        return f"{self.how_read} They lack {format_names(lacking)}, which got generated values."

    @property
    def model_config(self) -> Values:
        """The model's config.json. It is only evidence, so one that cannot be read is empty."""
        with suppress(InputError):
            return self._target.settings("config.json")
        return {}

    def plans(self, most: int) -> Iterator[tuple[str, Plan]]:
        """Up to `most` samples, evenly spaced through the set. The others are not decoded."""
        most = min(most, self._count)
        with self.naming(self.first.label):
            base = self._base or self._guess(self.first.feeds)
        with file_errors(self._where):
            for index, (label, item) in enumerate(self._reading.items()):
                if index * most % self._count < most:
                    values = self._load(label, item).feeds
                    with self.naming(label):
                        plan = _replanned(base, values) or self._guess(values)
                    yield label, plan

    def __iter__(self) -> Iterator[Sample]:
        return self.spread(self._count)

    def spread(self, most: int) -> Iterator[Sample]:
        return (Sample(label, plan.feeds()) for label, plan in self.plans(most))

    def completed_as(self, accepted: Plan) -> "SampleSet":
        """The set with the guesses that the model was seen to accept."""
        other = copy(self)
        other._base = accepted  # noqa: SLF001
        return other

    def flags_for(self, values: Values) -> InputFlags:
        """The flags that stand for one sample. A decoder reads it from the start, with no past."""
        flags, signature = self._target.flags, self._target.analysis.signature
        pasts = [f"{dim.name}=0" for dim in signature.of_kind(Kind.PAST)]
        kinds = {d.kind for each in signature.inputs if each.name in values for d in each.dims}
        named = {text.rpartition("=")[0].strip() for text in flags.dims} & signature.dims.keys()
        kinds |= {signature.dims[name].kind for name in named}
        is_set = flags.shapes or self.whole is not None or kinds & {Kind.PAST, Kind.TOTAL}
        return replace(flags, stored=values, dims=(*flags.dims, *([] if is_set else pasts)))

    @contextmanager
    def naming(self, label: str) -> Iterator[None]:
        """Prefixes an error with the sample that caused it."""
        try:
            yield
        except OrtkitError as error:
            error.args = (f"{self._where}, {label}: {str(error).removeprefix('--inputs, ')}",)
            raise

    def _load(self, label: str, item: Any) -> Sample:
        with file_errors(f"{self._where}, {label}"):
            return Sample(label, self._reading.load(item))

    def _guess(self, values: Values) -> Plan:
        analysis, defaults = self._target.analysis, self._target.defaults
        return next(plans(*read_overrides(self.flags_for(values), analysis, defaults), analysis))


def read_samples(
    path: Path,
    model: ModelSource,
    analysis: ModelAnalysis,
    *,
    tokenizer: Path | None = None,
    defaults: Mapping[str, TensorSpec] | None = None,
    flags: InputFlags | None = None,
) -> SampleSet:
    """The samples in a file or folder, as feeds for the inputs in `analysis`.

    A sample may also set the inputs in `defaults`. `flags` say what to give those that it lacks.
    Raises InputError if there are no samples. One that is faulty raises it when it is reached.
    """
    where, flags = f"--inputs {printable(str(path))}", flags or InputFlags()
    target = SampleConsumer(model, analysis, tokenizer, defaults or {}, flags)
    with file_errors(where):
        reading = choose_reader(path.expanduser(), target)
        return SampleSet(reading, target, where, printable(path.name or str(path)))


def given_samples(
    feeds: Iterable[Values],
    model: ModelSource,
    analysis: ModelAnalysis,
    defaults: Mapping[str, TensorSpec],
) -> SampleSet:
    """As `read_samples`, for feeds from Python that can be iterated many times."""

    specs = analysis.specs

    def checked(values: Values) -> Values:
        if unknown := [name for name in values if name not in specs and name not in defaults]:
            raise ValueError(f"the model has no input {unknown[0]!r}. {suggest(unknown[0], specs)}")
        return values

    def items() -> Iterator[tuple[str, Values]]:
        return ((f"sample {number}", each) for number, each in enumerate(feeds, 1))

    target = SampleConsumer(model, analysis, None, defaults)
    return SampleSet(Reading(items, checked, "feeds, as they are"), target, "samples", "Python")


def _replanned(base: Plan, values: Values) -> Plan | None:
    """The guesses of `base` for another sample, if they fit it. Guessing again costs much more."""
    old, signature = base.overrides, base.signature
    if values.keys() - (old.sources.keys() - old.from_file) != old.from_file:
        return None
    with suppress(InputError):
        ports = (each.port for each in signature.inputs if each.name in old.from_file)
        given = {port.name: convert(values[port.name], port, "") for port in ports}
        overrides, pinned = bind(replace(old, given=old.given | given), signature)
        # A guessed size that equalled a dim of the first sample follows that dim in this one.
        alike = {(signature.dims[n].kind, base.sizes[n]): size for n, size in pinned.items()}
        sizes = {n: alike.get((signature.dims[n].kind, s), s) for n, s in base.sizes.items()}
        return replace(base, overrides=overrides, sizes=sizes | pinned)
    return None
