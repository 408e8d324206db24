"""The parts of an export that are searched in turn, and the files that their versions become.

However many files the decoder has, it is one part, so that all of them compute alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import onnx

from ortkit.accuracy.tolerance import Tolerance, differing
from ortkit.errors import InputError, ModelError, RunError
from ortkit.measure.metric import Metric
from ortkit.measure.samples import Values
from ortkit.model.graph import read_graph
from ortkit.model.source import ModelSource
from ortkit.optimize.export import Export, stem_of
from ortkit.rewrite import merging
from ortkit.rewrite.working import WorkingModel
from ortkit.session import Session, model_of, states_of

Versions: TypeAlias = Mapping[str, WorkingModel]
_Open: TypeAlias = Callable[[ModelSource], Session]


class Parts:
    """Each part is known by its file's stem. Their sessions last as long as `stack`."""

    def __init__(self, export: Export, folder: Path, open_: _Open, stack: ExitStack) -> None:
        self.export, self._open, self.main = export, open_, stem_of(export.main)
        self.originals: dict[str, Session] = {}
        self.copies: dict[str, WorkingModel] = {}
        sides = {False: export.first, True: export.later}
        self._branches = {has_past: each for has_past, each in sides.items() if each}
        for source in filter(None, (export.encoder, export.main)):
            # Loading comes first, since it has the best words for a damaged file.
            session = stack.enter_context(open_(source))
            operators = model_of(session).original.operators()
            copy = WorkingModel.copy_of(source, folder, operators)
            if source == export.first and export.later:
                session.close()
                open_(export.later).close()
                both = merging.merge(copy, WorkingModel.copy_of(export.later, folder))
                copy = WorkingModel.copy_of(both.source, folder, operators)
                session = stack.enter_context(open_(copy.source))
            self.originals[stem_of(source)], self.copies[stem_of(source)] = session, copy

    def drop_unlike(self, runs: Iterator[tuple[Values, Values]], rounding: Tolerance) -> None:
        """Has only those files follow the merged decoder that answer as it does in its `runs`."""
        if self.export.main == self.export.first or not self._branches:
            return
        given, self._branches = self._branches, {}
        flag = states_of(self.originals[self.main]).layout().flag
        for has_past, (feeds, outputs) in zip((False, True), runs, strict=False):
            if flag and (source := given.get(has_past)):
                with (
                    self._open(source) as session,
                    suppress(KeyError, InputError, ModelError, RunError),
                ):
                    own = session.run({name: feeds[name] for name in session.inputs})
                    if not differing({name: outputs[name] for name in own}, own, rounding):
                        self._branches[has_past] = source

    def files(self, versions: Versions) -> dict[str, WorkingModel]:
        """The files that these versions of the parts replace."""
        files = dict(versions)
        for has_past, source in self._branches.items() if self.main in versions else ():
            flag, like = states_of(self.originals[self.main]).layout().flag, read_graph(source)
            assert flag is not None and like is not None  # noqa: PT018
            taken = flag._replace(with_state=flag.with_state == has_past)
            files[stem_of(source)] = merging.take_branch(versions[self.main], taken, like.model)
        return files

    def metric(
        self, given: Metric | None, part: str, before: Versions, open_: _Open
    ) -> Metric | None:
        """Of several files, it gets them all: a version of `part`, and the winners `before` it."""

        @contextmanager
        def sessions(version: Session) -> Iterator[dict[str, Session]]:
            versions, path = dict(before), model_of(version).original.source.path
            if version is not self.originals[part] and path:
                proto = onnx.load(path, load_external_data=False)
                versions[part] = WorkingModel(proto, path.parent)
            sources = self.export.models | {n: e.source for n, e in self.files(versions).items()}
            with ExitStack() as stack:
                yield {stem: stack.enter_context(open_(each)) for stem, each in sources.items()}

        return given.through(sessions) if given and len(self.export.models) > 1 else given
