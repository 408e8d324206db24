"""Comparing two saved `bench` reports, whose rounds were not taken in turn."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace

import numpy as np

from ortkit._util.json_values import plain
from ortkit._util.text import format_names, format_shape
from ortkit.bench.stats import round_medians
from ortkit.errors import InputError
from ortkit.report.formats.bench import Report, Result, SessionFacts
from ortkit.report.formats.compare import Comparison, Row, Side
from ortkit.report.wording import format_option
from ortkit.samples import InputNote
from ortkit.timing.ratio import CONFIDENCE, shared_among, unpaired_ratio
from ortkit.tools.compare.limits import PassCriteria

_MACHINE = ("cpu", "usable_cores", "memory_bytes", "platform")
_VERSIONS = ("onnxruntime", "ortkit", "numpy", "python")
# The others only choose the cases, or how often each is sampled.
_SETTINGS = ("callers", "warmup", "seed", "candidates", "keep", "coarse_model")
_STRETCHES = 10
_ROUNDING = 0.01  # what a tool that shortens numbers may do to one
_UNPAIRED = (
    "The sides did not run in turn, so a machine that was busier during one run looks like a "
    "slower model. The intervals allow for only as much drift as there was within the runs."
)


def compare_saved(
    a: Report, b: Report, labels: tuple[str, str], limits: PassCriteria
) -> Comparison:
    first, second = _by_name(a), _by_name(b)
    shared = [name for name in first if name in second]
    if not shared:
        raise InputError(
            f"The reports have no timed case in common. A has {format_names(first) or 'none'}, "
            f"and B {format_names(second) or 'none'}. Run bench with the same flags for both."
        )
    confidence = shared_among(len(shared))
    comparison = Comparison(
        complete=True,
        environment=b.environment,  # this machine timed nothing, and may have no runtime
        warnings=(*_differences(a, b), *_gaps("A", a, second), *_gaps("B", b, first), _UNPAIRED),
        a=_side(labels[0], a),
        b=_side(labels[1], b),
        paired=False,
        measure="latency",
        confidence=CONFIDENCE,
        settings=plain(limits),
        inputs=a.inputs,
        rows=tuple(_row(name, first[name], second[name], confidence) for name in shared),
    )
    return limits.applied_to(comparison)


def _by_name(report: Report) -> dict[str, Result]:
    timed = (result for result in report.results if result.samples_ms)
    return {f"{each.scenario} {each.case} {each.path}": each for each in timed}


def _side(label: str, report: Report) -> Side:
    facts = {each.name: getattr(report, each.name) for each in fields(SessionFacts)}
    environment = {**dict.fromkeys((*_MACHINE, *_VERSIONS), "unknown"), **report.environment}
    return Side(label=label, environment=environment, **facts)


def _row(name: str, a: Result, b: Result, confidence: float) -> Row:
    ratio = unpaired_ratio(_round_times(a), _round_times(b), confidence)
    return Row(name=name, a=a, b=b, ratio=ratio, verdict=ratio.verdict)


def _round_times(result: Result) -> list[float]:
    """A case that was timed in one go, as the server's is, is cut into stretches."""
    if len(result.round_sizes) == 1:
        parts = np.array_split(result.samples_ms, min(_STRETCHES, len(result.samples_ms)))
        result = replace(result, round_sizes=tuple(map(len, parts)))
    return round_medians(result)


def _differences(a: Report, b: Report) -> Iterator[str]:
    machines = _changes(a.environment, b.environment, _MACHINE)
    if a.provider == b.provider and a.device.name != b.device.name:
        machines.append(f"device {a.device.name} against {b.device.name}")
    changes = {
        "machines": machines,
        "models": _changes({"sha256": a.model.sha256[:12]}, {"sha256": b.model.sha256[:12]}),
        "inputs": _changes(_inputs(a), _inputs(b)),
        "versions": _changes(a.environment, b.environment, _VERSIONS),
        "providers": _changes({"provider": a.provider}, {"provider": b.provider}),
        "settings": _changes(a.settings, b.settings, _SETTINGS),
    }
    for what, found in changes.items():
        if found:
            yield f"The reports come from different {what}: {'; '.join(found)}."


def _inputs(report: Report) -> dict[str, object]:
    def spelled(note: InputNote) -> str:
        source = f"{note.source}, sha256 {note.sha256[:12]}" if note.sha256 else note.source
        return f"{note.dtype} {format_shape(note.shape)} ({source})"

    return {f"input {note.name!r}": spelled(note) for note in report.inputs}


def _changes(
    a: Mapping[str, object], b: Mapping[str, object], keys: tuple[str, ...] = ()
) -> list[str]:
    def spelled(value: object) -> str:
        return "none" if value is None else format_option(value)

    return [
        f"{key} {spelled(a.get(key))} against {spelled(b.get(key))}"
        for key in keys or dict.fromkeys([*a, *b])
        if a.get(key) != b.get(key)
    ]


def _gaps(letter: str, report: Report, others: Mapping[str, Result]) -> Iterator[str]:
    if not report.complete:
        yield f"{letter} is incomplete. {report.stop_reason or ''}".rstrip()
    if report.failed:
        yield f"A check failed in the run of {letter}."
    if edited := [name for name, result in _by_name(report).items() if _is_edited(result)]:
        yield (
            f"{letter} seems to be edited: p50_ms is not the median of samples_ms in "
            f"{format_names(edited)}. The ratios come from the samples."
        )
    if alone := [name for name in _by_name(report) if name not in others]:
        yield f"Only {letter} has {format_names(alone)}, which cannot be compared."


def _is_edited(result: Result) -> bool:
    return not math.isclose(result.p50_ms, np.median(result.samples_ms), rel_tol=_ROUNDING)
