"""One run of `optimize`: preparing the search, then writing its result and the report."""

from __future__ import annotations

import errno
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from onnx import helper

from ortkit._util.files import is_same_file, why_unwritable
from ortkit._util.spool import Spool
from ortkit._util.text import fold_names, format_names, printable
from ortkit.analysis.roles import Role
from ortkit.engine import Engine
from ortkit.errors import InputError, ModelError, OptionsError, OrtkitError
from ortkit.measure.samples import Sample
from ortkit.model.external import weight_files
from ortkit.optimize import keep_float, outcome, providers, speed
from ortkit.optimize.budget import Budget, share_of
from ortkit.optimize.export import Export
from ortkit.optimize.gate import Gate
from ortkit.optimize.goal import OptimizeGoal
from ortkit.optimize.parts import Parts, Versions
from ortkit.optimize.pipeline import Pipeline, most_samples
from ortkit.optimize.providers import Route
from ortkit.optimize.requests import Requests, read_requests
from ortkit.optimize.search import PassSearch, ProgressCallback, Setup
from ortkit.options import Options
from ortkit.report.formats.optimize import Optimization, Speedup
from ortkit.rewrite.passes import Pass
from ortkit.rewrite.saving import save
from ortkit.rewrite.working import WorkingModel
from ortkit.samples import InputFlags
from ortkit.samples.companions import as_metadata
from ortkit.session import Session, analysis_of

_ROUTE_SHARE = 1 / 2  # of the time that is left, for each route but the last
_ONLY_EXACT = "Only passes that keep the precision were tried."
_NO_CALIBRATION = "needs a sample to calibrate on and a different one to judge on. Give more."


class _Result(NamedTuple):
    """What the search on one route gave."""

    route: Route | None
    speedup: Speedup | None
    winners: Versions


_NOTHING = _Result(None, None, {})


class Optimizer:
    """`search` does the slow work and may be abandoned. Only `write` touches the output."""

    def __init__(
        self, options: Options, goal: OptimizeGoal, output: Path, progress: ProgressCallback
    ) -> None:
        self._tries_all = providers.means_all(options)
        options = providers.for_reference(options) if self._tries_all else options
        # Each version is measured as the bare runtime would load it.
        self._options = options.replace(fuse=False, capture_graph=False, inner_outputs=())
        self._goal, self._output, self._progress = goal, output, progress
        self._report: Optimization | None = None
        self._export: Export | None = None
        self._searched: list[PassSearch] = []
        self._new_files: dict[str, WorkingModel] = {}
        self._winning_options, self._needs_options = options, False

    def search(
        self, engine: Engine, export: Export, folder: Path, flags: InputFlags, feeds: Any = None
    ) -> None:
        """The samples are `feeds`, or else what `flags` say. `folder` must last until `write`."""
        goal, started, self._export = self._goal, monotonic(), export
        budget = Budget(goal.budget_s)
        passes = goal.passes(has_samples=feeds is not None or bool(flags.path))
        self._check_output(export, [flags.path, flags.tokenizer])
        self._progress("loading the model")
        with _naming_full_disk(), ExitStack() as stack:
            open_ = partial(engine.session, options=self._options)
            parts = Parts(export, folder, open_, stack)
            graphs = [each.graph for each in parts.copies.values()]
            kept = keep_float.matching(graphs, goal.keep_float)
            self._progress("reading the samples")
            pipeline = Pipeline(parts, goal.links, stack) if export.encoder else None
            first, spool = next(iter(parts.originals.values())), Spool[Sample]()
            stack.callback(spool.close)
            links, most = (None, most_samples(goal.budget_s)) if pipeline else (goal.links, None)
            source = export.encoder or export.main
            requests = read_requests(source, first, flags, feeds, links, spool, most)
            if not all(each.is_exact for each in passes):
                _refuse_generated(requests)
            if pipeline:
                progress = partial(self._progress, "decoding the samples")
                requests = pipeline.decode(requests, goal, progress)
            self._progress("running the original on the samples")
            original = parts.originals[parts.main]
            metric = parts.metric(goal.metric, parts.main, {}, open_)
            calibrates = any(each.calibrates for each in passes)
            gate = Gate(original, graphs[-1], requests, goal.limits, metric, calibrates=calibrates)
            stack.enter_context(closing(gate))
            parts.drop_unlike(gate.first_runs(original), gate.judge.standard.rounding)
            options = self._options_for(original)
            setup = Setup(engine, options, original, gate, kept, budget, budget.end, self._progress)
            passes, warnings = _possible(passes, gate)
            self._report = report = outcome.begin(export, setup, requests, warnings)
            route, speedup, winners = self._search_routes(setup, parts, pipeline, passes)
            why = gate.why_only_exact if goal.precision != "float32" else None
            report = outcome.conclude(report, self._searched, route, speedup, self._output, why)
            self._new_files = parts.files(winners) if report.speedup else {}
            if self._new_files and (flags.tokenizer or not export.folder):
                _keep_companions(self._new_files, parts, flags.tokenizer)
        self._report = replace(report, complete=True, elapsed_s=monotonic() - started)

    def write(self) -> Optimization:
        report, export, new, path = self._report, self._export, self._new_files, self._output
        assert report is not None and export is not None  # noqa: PT018
        if not new:
            return report
        try:
            if export.folder:
                size = export.write(new, path)
                report = outcome.with_files(report, export, new)
            else:
                [model], weights = new.values(), weight_files(export.main)
                size = save(model, path, external=bool(weights), in_use=weights)
            saved = providers.save_beside(
                path, self._winning_options, is_needed=self._needs_options
            )
        except OSError as error:
            cause = error.strerror or error
            raise OptionsError(f"Cannot write {printable(str(path))}: {cause}.") from error
        report = replace(report, output=str(path), output_bytes=size)
        return outcome.with_options(report, saved) if self._needs_options else report

    def stopped(self, reason: str) -> Optimization | None:
        """What is known so far. Safe from another thread."""
        attempts = outcome.attempts(self._searched)
        return self._report and replace(self._report, attempts=attempts, stop_reason=reason)

    def _search_routes(
        self, setup: Setup, parts: Parts, pipeline: Pipeline | None, passes: Sequence[Pass]
    ) -> _Result:
        """Searches where the original runs. Another route wins only if it is clearly faster."""
        goal, first = self._goal, setup.original.device
        devices = providers.ready_devices(setup.engine) if self._tries_all else [first]
        # A provider's own precision applies to every node, so it cannot keep some in float32.
        may_lower = goal.precision == "auto" and not (goal.keep_float or setup.gate.why_only_exact)
        others = list(providers.routes(first, devices, setup.options, may_lower=may_lower))
        own = replace(setup, deadline=share_of(setup.deadline, _ROUTE_SHARE if others else 1))
        best = self._search_parts(own, parts, pipeline, passes)
        for route in others:
            deadline = share_of(setup.deadline, 1 if route is others[-1] else _ROUTE_SHARE)
            progress = partial(_about, setup.progress, route.name)
            own = replace(setup, route=route, deadline=deadline, progress=progress)
            # A provider's own precision does the work of a pass to 16 bits.
            useful = [each for each in passes if not (route.lowers_precision and each.bits == 16)]
            try:
                result = self._search_parts(own, parts, pipeline, useful)
            except OrtkitError as error:  # which must not cost the result of the other routes
                self._searched[-1].fail(error)
            else:
                best = (
                    result if result.speedup and speed.beats(result.speedup, best.speedup) else best
                )
        self._winning_options = best.route.options if best.route else setup.options
        self._needs_options = best.route is not None or devices[0] is not first
        return best

    def _search_parts(
        self, whole: Setup, parts: Parts, pipeline: Pipeline | None, passes: Sequence[Pass]
    ) -> _Result:
        """On one route: the model, or the encoder and then the decoder after it."""
        sessions, winners, setup = list[Session](), dict[str, WorkingModel](), whole
        open_ = partial(whole.engine.session, options=whole.version_options)
        with ExitStack() as stack:
            for part, original in parts.originals.items():
                if pipeline:
                    name, players, share = pipeline.next_part(*sessions)
                    metric = parts.metric(self._goal.metric, part, dict(winners), open_)
                    setup = replace(
                        whole,
                        part=part,
                        original=original,
                        gate=whole.gate.for_part(original, players, metric, share),
                        deadline=share_of(whole.deadline, share),
                        progress=partial(_about, whole.progress, name),
                    )
                    stack.callback(setup.gate.timed.clear)  # which the report would keep in memory
                search = stack.enter_context(closing(PassSearch(setup, parts.copies[part])))
                self._searched.append(search)
                if setup.route and not search.admits_route():
                    return _NOTHING  # every part is loaded with the same Options
                search.run(passes)
                sessions.append(search.best_session)
                if search.best.judged:
                    winners[part] = search.best.model
            if not winners:
                return _NOTHING
            # The timings that chose the versions would flatter them.
            if pipeline:
                whole.progress("timing the encoder and the decoder together")
                return _Result(whole.route, pipeline.speedup(*sessions), winners)
            speedup = whole.time("the result again", whole.original, *sessions)
            return _Result(whole.route, speed.surest(speedup, search.best.speedup), winners)

    def _options_for(self, original: Session) -> Options:
        """Every version runs where the original does, or fails: none falls back to another."""
        defaults = {name: getattr(original.options, name) for name in original.unapplied}
        return self._options.replace(
            **defaults | {"provider": original.device.name, "devices": None}
        )

    def _check_output(self, export: Export, others: Sequence[object]) -> None:
        path, read = self._output, [export.main.path, *weight_files(export.main), *others]
        try:
            problem = export.why_unwritable(path) if export.folder else why_unwritable(path)
        except OSError as error:
            problem = printable(str(error))
        if any(isinstance(each, Path) and is_same_file(path, each) for each in read):
            problem = "that would replace the model, its weights or its samples"
        elif not (problem or export.folder or path.suffix.lower() == ".onnx"):
            problem = "the model is not a folder, so the name of the new one must end in .onnx"
        if problem:
            raise OptionsError(
                f"Cannot write {printable(str(path))}: {problem}. Give another path."
            )


def _keep_companions(new: Versions, parts: Parts, tokenizer: Path | None) -> None:
    """Puts the tokenizer and the settings that samples are prepared by into the first model."""
    part, original = next(iter(parts.originals.items()))
    takes_ids = any(each.role is Role.IDS for each in analysis_of(original).signature.inputs)
    source = parts.export.models[part]
    if part in new and (held := as_metadata(source, tokenizer, takes_ids=takes_ids)):
        proto = new[part].proto
        helper.set_model_props(proto, {e.key: e.value for e in proto.metadata_props} | held)


def _about(progress: ProgressCallback, part: str, stage: str, done: float = 0) -> object:
    return progress(f"{part}: {stage}", done)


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
