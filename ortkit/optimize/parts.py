"""The parts of an export that are searched in turn, and the files that their versions become.

However many files the decoder has, it is one part, so that all of them compute alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx

from ortkit.accuracy.tolerance import Tolerance, differing
from ortkit.errors import InputError, ModelError, RunError
from ortkit.measure.samples import Values
from ortkit.model.graph import read_graph
from ortkit.model.source import ModelSource
from ortkit.optimize.export import Export, stem_of
from ortkit.rewrite import merging
from ortkit.rewrite.working import WorkingModel
from ortkit.session import Session, model_of, states_of


class Parts:
    """Each part is known by its file's stem."""

    def __init__(
        self, export: Export, folder: Path, open_: Callable[[ModelSource], Session]
    ) -> None:
        self._export, self._open, self._sessions = export, open_, ExitStack()
        self.main = stem_of(export.main)
        self.originals: dict[str, Session] = {}
        self.copies: dict[str, WorkingModel] = {}
        self.winners: dict[str, WorkingModel] = {}
        self._is_pair = export.main == export.first
        sides = {False: export.first, True: export.later}
        self._branches = {has_past: each for has_past, each in sides.items() if each}
        self._folder = folder

    def load(self) -> None:
        export = self._export
        for source in filter(None, (export.encoder, export.main)):
            # Loading comes first, since it has the best words for a damaged file.
            session = self._sessions.enter_context(self._open(source))
            operators = model_of(session).original.operators()
            copy = WorkingModel.copy_of(source, self._folder, operators)
            if source == export.first and export.later:
                session.close()
                self._open(export.later).close()
                both = merging.merge(copy, WorkingModel.copy_of(export.later, self._folder))
                copy = WorkingModel.copy_of(both.source, self._folder, operators)
                session = self._sessions.enter_context(self._open(copy.source))
            self.originals[stem_of(source)], self.copies[stem_of(source)] = session, copy

    def start_again(self, open_: Callable[[ModelSource], Session]) -> None:
        """For a search in which the versions are opened another way. The originals stay."""
        self._open, self.winners = open_, {}

    def drop_unlike(self, runs: Iterator[tuple[Values, Values]], rounding: Tolerance) -> None:
        """Has only those files follow the merged decoder that answer as it does in its `runs`."""
        if self._is_pair or not self._branches:
            return
        flag, like = states_of(self.originals[self.main]).layout().flag, {}
        for has_past, (feeds, outputs) in zip((False, True), runs, strict=False):
            if flag and (source := self._branches.get(has_past)):
                with self._open(source) as session:
                    like[has_past] = _gives(session, feeds, outputs, rounding)
        self._branches = {side: each for side, each in self._branches.items() if like.get(side)}

    def files(self, versions: Mapping[str, WorkingModel]) -> dict[str, WorkingModel]:
        """The files that these versions of the parts replace."""
        files = dict(versions)
        for has_past, source in self._branches.items() if self.main in versions else ():
            flag, like = states_of(self.originals[self.main]).layout().flag, read_graph(source)
            assert flag is not None and like is not None  # noqa: PT018
            taken = flag._replace(with_state=flag.with_state == has_past)
            files[stem_of(source)] = merging.take_branch(versions[self.main], taken, like.model)
        return files

    @contextmanager
    def sessions(self, part: str, version: Session) -> Iterator[dict[str, Session]]:
        """For a metric: every file, with this version of `part` and the winners before it."""
        versions, path = dict(self.winners), model_of(version).original.source.path
        if version is not self.originals[part] and path:
            versions[part] = WorkingModel(onnx.load(path, load_external_data=False), path.parent)
        sources = self._export.models | {n: e.source for n, e in self.files(versions).items()}
        with ExitStack() as stack:
            yield {stem: stack.enter_context(self._open(each)) for stem, each in sources.items()}

    def close(self) -> None:
        self._sessions.close()


def _gives(session: Session, feeds: Values, outputs: Values, rounding: Tolerance) -> bool:
    try:
        own = session.run({name: feeds[name] for name in session.inputs})
        return not differing({name: outputs[name] for name in own}, own, rounding)
    except (KeyError, InputError, ModelError, RunError):
        return False
