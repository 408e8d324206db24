"""One run of `optimize`: preparing the search, then writing its result and the report."""

from __future__ import annotations

import errno
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from ortkit._util.files import is_same_file, why_unwritable
from ortkit._util.spool import Spool
from ortkit._util.text import format_names, printable
from ortkit.engine import Engine
from ortkit.errors import ModelError, OptionsError
from ortkit.model.outline import weight_files
from ortkit.model.source import ModelSource
from ortkit.optimize import speed
from ortkit.optimize.gate import Gate
from ortkit.optimize.goal import OptimizeGoal
from ortkit.optimize.requests import StoredSample, read_requests
from ortkit.optimize.search import PassSearch, ProgressCallback, Setup, Version
from ortkit.options import Options
from ortkit.report.environment import describe_environment
from ortkit.report.formats.bench import ModelFacts
from ortkit.report.formats.compare import Accuracy
from ortkit.report.formats.optimize import Optimization, Speedup
from ortkit.report.wording import SOFTWARE_WARNING
from ortkit.rewrite.saving import save
from ortkit.rewrite.working import WorkingModel
from ortkit.samples import InputFlags
from ortkit.session import Session

_JUDGING_SHARE = 1 / 6  # of the budget, for one run of every judged sample
_ONLY_EXACT = "only passes that keep the precision were tried."
_ONE_SAMPLE = "int8 needs a sample to calibrate on and a different one to judge on. Give more."


class Optimizer:
    """`search` does the slow work and may be abandoned. Only `write` touches the output."""

    def __init__(
        self, options: Options, goal: OptimizeGoal, output: Path, progress: ProgressCallback
    ) -> None:
        # Each version is measured as the bare runtime would load it.
        self._options = options.replace(fuse=False, capture_graph=False)
        self._goal, self._output, self._progress = goal, output, progress
        self._report: Optimization | None = None
        self._search: PassSearch | None = None
        self._winner: Version | None = None
        self._weights: list[Path] = []

    def search(
        self, engine: Engine, model: ModelSource, folder: Path, flags: InputFlags, feeds: Any = None
    ) -> None:
        """The samples are `feeds`, or else what `flags` say. `folder` must last until `write`."""
        goal, started = self._goal, monotonic()
        precisions = goal.lower_precisions(has_samples=feeds is not None or bool(flags.path))
        self._weights = weight_files(model)
        self._check_output([model.path, *self._weights, flags.path, flags.tokenizer])
        self._progress("loading the model")
        with _naming_full_disk(), ExitStack() as stack:
            original = stack.enter_context(engine.session(model, self._options))
            self._progress("reading the samples")
            spool = stack.enter_context(closing(Spool[StoredSample]()))
            requests = read_requests(model, original, flags, feeds, spool).divided(
                original, goal.budget_s * _JUDGING_SHARE, calibrates="int8" in precisions
            )
            gate = stack.enter_context(closing(Gate(original, requests, goal.thresholds)))
            options, deadline = self._options_for(original), started + goal.budget_s
            setup = Setup(
                engine, options, original, requests, gate, goal.budget_s, deadline, self._progress
            )
            precisions, warnings = _possible(precisions, setup)
            self._report = report = self._begin_report(model, setup, warnings)
            self._search = search = PassSearch(setup, WorkingModel.copy_of(model, folder))
            speedup = stack.enter_context(closing(search)).run(precisions)
        report = replace(
            report, attempts=tuple(search.attempts), complete=True, elapsed_s=monotonic() - started
        )
        self._report = self._concluded(report, search.best, speedup, gate)

    def write(self) -> Optimization:
        assert self._report is not None
        if self._winner is None:
            return self._report
        model, path = self._winner.model, self._output
        try:
            size = save(model, path, external=bool(self._weights), in_use=self._weights)
        except OSError as error:
            raise OptionsError(f"Cannot write {printable(str(path))}: {error.strerror}.") from error
        return replace(self._report, output=str(path), output_bytes=size)

    def stopped(self, reason: str) -> Optimization | None:
        """What is known so far. Safe from another thread."""
        attempts = tuple(self._search.attempts) if self._search else ()
        return self._report and replace(self._report, attempts=attempts, stop_reason=reason)

    def _options_for(self, original: Session) -> Options:
        """Every version runs where the original does, or fails: none falls back to another."""
        defaults = {name: getattr(original.options, name) for name in original.unapplied}
        return self._options.replace(
            **defaults | {"provider": original.device.name, "devices": None}
        )

    def _begin_report(self, model: ModelSource, setup: Setup, warnings: list[str]) -> Optimization:
        device, requests = setup.original.device, setup.requests
        if unused := len(requests.spool) - len(requests.calibration) - len(requests.judged):
            warnings.append(f"{unused:,} samples were not used. Raise --budget to judge on all.")
        files = [model.path, *self._weights] if model.path else []
        return Optimization(
            environment=describe_environment(),
            model=ModelFacts.of(model),
            provider=f"{device.name} ({device.info.name})",
            original_bytes=len(model.data or b"") + sum(file.stat().st_size for file in files),
            samples=requests.description,
            calibration_samples=len(requests.calibration),
            judged_samples=len(requests.judged),
            limits=setup.gate.limits,
            warnings=(*warnings, *[SOFTWARE_WARNING] * device.info.software),
        )

    def _concluded(
        self, report: Optimization, best: Version, speedup: Speedup | None, gate: Gate
    ) -> Optimization:
        passes = " and ".join(best.passes)
        if speedup is None:
            summary = "No pass both kept to the limits and was faster, so nothing was written."
            return replace(report, summary=summary)
        if not speed.is_faster(speedup):
            summary = f"Timed again, {passes} gave only {speedup}, so nothing was written."
            return replace(report, summary=summary)
        self._winner = best
        is_lowered = best.passes != ("fusion",)
        return replace(
            report,
            summary=f"Wrote {printable(str(self._output))} with {passes}: {speedup} as fast.",
            passes=best.passes,
            speedup=speedup,
            outputs=tuple(_accuracy(best, gate)),
            left_alone=best.left_alone,
            warnings=(*report.warnings, *(gate.doubts() if is_lowered else ())),
        )

    def _check_output(self, read: Sequence[object]) -> None:
        path, problem = self._output, why_unwritable(self._output)
        if any(isinstance(each, Path) and is_same_file(path, each) for each in read):
            problem = "that would replace the model, its weights or its samples"
        elif not problem and path.suffix.lower() != ".onnx":
            problem = "it is for the new model, so its name must end in .onnx"
        if problem:
            raise OptionsError(
                f"Cannot write {printable(str(path))}: {problem}. Give another path."
            )


@contextmanager
def _naming_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ModelError(
            f"Cannot keep working files in {printable(tempfile.gettempdir())}: {error.strerror}. "
            "Set TMPDIR to a folder with room for three copies of the model, and the samples."
        ) from error


def _possible(precisions: Sequence[str], setup: Setup) -> tuple[Sequence[str], list[str]]:
    """The precisions that these samples can judge, and a warning about any others."""
    if not setup.requests.are_real:
        return (), [f"With no samples, {_ONLY_EXACT} Give some with --inputs to try the others."]
    if random := format_names(sorted(setup.gate.random)):
        return (), [
            f"No limit can be checked on a random output, such as {random}, so {_ONLY_EXACT}"
        ]
    if "int8" in precisions and not setup.requests.calibration:
        return [name for name in precisions if name != "int8"], [_ONE_SAMPLE]
    return precisions, []


def _accuracy(version: Version, gate: Gate) -> Iterator[Accuracy]:
    summary = version.judged.summary
    case = f"{summary.samples:,} sample{'s' * (summary.samples > 1)}"
    for name, output in summary.outputs.items():
        has_classes = output.has_classes or gate.limits[name].min_agreement is not None
        yield Accuracy.of(output, case, has_classes=has_classes)
