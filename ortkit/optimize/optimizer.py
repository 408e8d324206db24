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
from ortkit._util.text import fold_names, format_names, printable
from ortkit.engine import Engine
from ortkit.errors import InputError, ModelError, OptionsError
from ortkit.measure.samples import Sample
from ortkit.model.external import weight_files
from ortkit.model.source import ModelSource
from ortkit.optimize import keep_float, speed, tradeoffs
from ortkit.optimize.gate import Gate
from ortkit.optimize.goal import OptimizeGoal
from ortkit.optimize.requests import Requests, read_requests
from ortkit.optimize.search import PassSearch, ProgressCallback, Setup, Version
from ortkit.options import Options
from ortkit.report.environment import describe_environment
from ortkit.report.formats.bench import ModelFacts
from ortkit.report.formats.compare import Accuracy
from ortkit.report.formats.optimize import Optimization, Speedup
from ortkit.report.wording import SOFTWARE_WARNING
from ortkit.rewrite.passes import Pass
from ortkit.rewrite.saving import save
from ortkit.rewrite.working import WorkingModel
from ortkit.samples import InputFlags
from ortkit.session import Session

_ONLY_EXACT = "Only passes that keep the precision were tried."
_NO_CALIBRATION = "needs a sample to calibrate on and a different one to judge on. Give more."
_UNSTEADY = "The machine was too busy for steady timings, so the speed-up is rough."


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
        passes = goal.passes(has_samples=feeds is not None or bool(flags.path))
        self._weights = weight_files(model)
        self._check_output([model.path, *self._weights, flags.path, flags.tokenizer])
        self._progress("loading the model")
        with _naming_full_disk(), ExitStack() as stack:
            original = stack.enter_context(engine.session(model, self._options))
            working = WorkingModel.copy_of(model, folder)
            kept = keep_float.matching(working.graph, goal.keep_float)
            self._progress("reading the samples")
            spool = stack.enter_context(closing(Spool[Sample]()))
            requests = read_requests(model, original, flags, feeds, goal.links, spool)
            if not all(each.is_exact for each in passes):
                _refuse_generated(requests)
            self._progress("running the original on the samples")
            calibrates = any(each.calibrates for each in passes)
            gate = Gate(
                original, working.graph, requests, goal.limits, goal.metric, calibrates=calibrates
            )
            stack.enter_context(closing(gate))
            options, deadline = self._options_for(original), started + goal.budget_s
            setup = Setup(
                engine, options, original, gate, kept, goal.budget_s, deadline, self._progress
            )
            passes, warnings = _possible(passes, gate)
            self._report = report = self._begin_report(model, setup, requests, warnings)
            self._search = search = PassSearch(setup, working)
            speedup = stack.enter_context(closing(search)).run(passes)
        report = self._concluded(report, search.best, speedup, gate)
        versions = (
            tradeoffs.describe(e, gate.judge, is_written=e is self._winner) for e in search.tried
        )
        self._report = replace(
            report,
            attempts=tuple(search.attempts),
            versions=tuple(versions),
            complete=True,
            elapsed_s=monotonic() - started,
        )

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

    def _begin_report(
        self, model: ModelSource, setup: Setup, requests: Requests, warnings: list[str]
    ) -> Optimization:
        device, gate = setup.original.device, setup.gate
        calibrated, judged = sum(map(len, gate.calibration)), gate.judge.samples
        if unused := len(requests.spool) - calibrated - judged:
            warnings.append(
                f"{unused:,} samples were not used, since the model's answers are large."
            )
        files = [model.path, *self._weights] if model.path else []
        return Optimization(
            environment=describe_environment(),
            model=ModelFacts.of(model),
            provider=f"{device.name} ({device.info.name})",
            original_bytes=len(model.data or b"") + sum(file.stat().st_size for file in files),
            samples=requests.description,
            calibration_samples=calibrated,
            judged_samples=judged,
            timed="a step of decoding" if requests.decodes else "a sample",
            limits=gate.judge.limits,
            warnings=(*warnings, *[SOFTWARE_WARNING] * device.info.software),
        )

    def _concluded(
        self, report: Optimization, best: Version, speedup: Speedup | None, gate: Gate
    ) -> Optimization:
        names = tuple(each.name for each in best.passes)
        passes = " and ".join(names)
        if speedup is None:
            summary = "No pass both kept to the limits and was faster, so nothing was written."
            why = gate.why_only_exact if self._goal.precision != "float32" else None
            return replace(report, summary=f"{summary} {why or ''}".strip())
        if not speed.is_faster(speedup):
            summary = f"Timed again, {passes} gave only {speedup}, so nothing was written."
            return replace(report, summary=summary)
        self._winner = best
        assert best.judged is not None
        count = best.judged.summary.samples
        case = f"{count:,} sample{'s' * (count > 1)}"
        outputs = best.judged.summary.outputs.values()
        return replace(
            report,
            summary=f"Wrote {printable(str(self._output))} with {passes}: {speedup} as fast.",
            passes=names,
            speedup=speedup,
            outputs=tuple(
                Accuracy.of(each, case, gate.judge.limits[each.name]) for each in outputs
            ),
            metric=best.judged.metric,
            left_alone=best.left_alone,
            warnings=(*report.warnings, *[_UNSTEADY] * speed.is_unsteady(speedup)),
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


def _refuse_generated(requests: Requests) -> None:
    if names := [name for name, _ in fold_names(dict.fromkeys(requests.generated))]:
        raise InputError(
            f"The samples lack {format_names(names)}, and made-up values would say nothing of the "
            "model's accuracy. Add real values to the samples, or set a constant with --value. If "
            "an input is state, say which output feeds it with --link OUTPUT=INPUT."
        )


def _possible(passes: Sequence[Pass], gate: Gate) -> tuple[list[Pass], list[str]]:
    """The passes that these samples can judge, and a warning about any others."""
    if gate.why_only_exact and not all(each.is_exact for each in passes):
        return [each for each in passes if each.is_exact], [f"{_ONLY_EXACT} {gate.why_only_exact}"]
    starved = [each for each in passes if each.calibrates and not gate.calibration]
    return [e for e in passes if e not in starved], [f"{e.name} {_NO_CALIBRATION}" for e in starved]
