"""The report of a run of `optimize`: what is known before the search, and what came of it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ortkit._util.text import printable
from ortkit.device import Device
from ortkit.model.external import weight_files
from ortkit.optimize import speed, tradeoffs
from ortkit.optimize.choices import Version
from ortkit.optimize.export import Export
from ortkit.optimize.providers import Route
from ortkit.optimize.requests import Requests
from ortkit.optimize.search import PassSearch, Setup
from ortkit.report.environment import describe_environment
from ortkit.report.formats.bench import ModelFacts
from ortkit.report.formats.compare import Accuracy
from ortkit.report.formats.optimize import Attempt, Optimization, Speedup, TriedVersion
from ortkit.report.wording import SOFTWARE_WARNING

_UNSTEADY = "The machine was too busy for steady timings, so the speed-up is rough."


def begin(export: Export, setup: Setup, requests: Requests, warnings: list[str]) -> Optimization:
    device, gate = setup.original.device, setup.gate
    calibrated, judged = sum(map(len, gate.calibration)), gate.judge.samples
    if unused := len(requests.spool) - calibrated - judged:
        warnings.append(f"{unused:,} samples were not used, since the model's answers are large.")
    models = export.models.values()
    files = {file for each in models for file in (each.path, *weight_files(each)) if file}
    return Optimization(
        environment=describe_environment(),
        model=ModelFacts.of(export.main),
        provider=_describe(device),
        original_bytes=len(export.main.data or b"") + sum(file.stat().st_size for file in files),
        samples=requests.description + requests.how_to_get_more,
        calibration_samples=calibrated,
        judged_samples=judged,
        timed=requests.timed,
        limits=gate.judge.limits,
        warnings=(*warnings, *[SOFTWARE_WARNING] * device.info.software),
    )


def _describe(device: Device) -> str:
    return f"{device.name} ({device.info.name})"


def attempts(
    searched: Sequence[PassSearch], lost: Collection[PassSearch] = ()
) -> tuple[Attempt, ...]:
    """Those on a route that lost were kept only until the winner took their place."""
    return tuple(
        replace(
            attempt,
            name=each.setup.named(attempt.name),
            part=each.setup.part,
            status="replaced" if attempt.status == "kept" and each in lost else attempt.status,
        )
        for each in searched
        for attempt in each.attempts
    )


def conclude(
    report: Optimization,
    searched: Sequence[PassSearch],
    route: Route | None,
    speedup: Speedup | None,
    output: Path,
    why_only_exact: str | None,
) -> Optimization:
    """The report has a `speedup` only if the result, which is that of `route`, is to be written."""
    is_gain = speedup is not None and speed.is_faster(speedup)
    won, lost = (
        [e for e in searched if (e.setup.route is route) == side] for side in (True, False)
    )
    versions = tuple(_versions(searched, [each.best for each in won if is_gain]))
    report = replace(report, attempts=attempts(searched, lost), versions=versions)
    changed = [each for each in won if each.best.judged]
    names = tuple(dict.fromkeys(each.name for search in changed for each in search.best.passes))
    passes = won[0].setup.named(" and ".join(names) or "no change")
    if speedup is None or not is_gain:
        why = why_only_exact or tradeoffs.why_nothing(report.attempts, versions, speedup)
        return replace(report, summary=f"Nothing was written. {why}".strip())
    judged = changed[-1].best.judged  # which was with the winners before it
    assert judged is not None
    count, outputs = judged.summary.samples, judged.summary.outputs.values()
    case = f"{count:,} sample{'s' * (count > 1)}"
    timed = f" for {report.timed}" * (len(won) > 1)
    return replace(
        report,
        summary=f"Wrote {printable(str(output))} with {passes}: {speedup} as fast{timed}.",
        provider=_describe(route.device) if route else report.provider,
        passes=names,
        speedup=speedup,
        outputs=tuple(Accuracy.of(each, case, report.limits[each.name]) for each in outputs),
        metric=judged.metric,
        left_alone={
            f"{each.setup.part}: " * bool(each.setup.part) + layer: why
            for each in changed
            for layer, why in each.left_alone.items()
        },
        warnings=(*report.warnings, *[_UNSTEADY] * speed.is_unsteady(speedup)),
    )


def with_files(report: Optimization, export: Export, new: Collection[str]) -> Optimization:
    """`new` has the stems of the files that were rewritten."""
    names = {stem: Path(each.label).name for stem, each in export.models.items()}
    copied = [name for stem, name in names.items() if stem not in new]
    return replace(
        report,
        rewritten=tuple(name for stem, name in names.items() if stem in new),
        copied=(*copied, *(each.name for each in export.other_models)),
    )


def with_options(report: Optimization, path: Path) -> Optimization:
    summary = f"{report.summary} Load it with the Options in {printable(str(path))}."
    return replace(report, options_file=str(path), summary=summary)


def _versions(searched: Sequence[PassSearch], written: Sequence[Version]) -> Iterator[TriedVersion]:
    """Only the last part is held to the limits as they were given, so only it has flags."""
    for setup, tried in ((each.setup, tried) for each in searched for tried in each.tried):
        is_best = any(tried is best for best in written)
        version = tradeoffs.describe(tried, setup.gate.judge, is_written=is_best)
        flags = version.flags * (setup.part == searched[-1].setup.part)
        yield replace(version, name=setup.named(version.name), part=setup.part, flags=flags)
