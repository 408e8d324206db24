"""Comparing a merged run with solo runs, before any of its results is given out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ortkit.accuracy.tolerance import Tolerance, difference, scale_of
from ortkit.options import Batching
from ortkit.serving.batching.batch import Batch
from ortkit.serving.batching.evidence import Check, Evidence
from ortkit.serving.batching.splitting import Cuts, Splitter, part
from ortkit.serving.request import Outputs, run_for
from ortkit.session import Session, model_of


class MismatchError(Exception):
    """Merging changed an answer. The message says how."""

    def __init__(self, fault: str, batch: Batch, index: int) -> None:
        """`index` is that of the request which showed it."""
        sizes = zip(batch.layout.dims, batch.keys[index].sizes, batch.sizes, strict=True)
        dims = " and ".join(repr(dim) for dim, own, padded in sizes if own != padded)
        super().__init__(f"{fault}, with padding along {dims}" if dims else fault)
        self.is_of_padding = bool(dims)


class Verifier:
    def __init__(self, batching: Batching, splitter: Splitter, precision: str) -> None:
        self._compares = batching.verify
        self._splitter = splitter
        self.evidence = Evidence()
        self.tolerance = Tolerance(batching.tolerance).at(precision)
        self._scales: dict[str, float] = {}

    def plan(self, batch: Batch, session: Session, *, in_doubt: bool) -> Check:
        if not self._compares:
            return Check(range(len(batch.requests) if in_doubt else 0))
        exact = not self._splitter.is_as_declared
        return self.evidence.needed(
            batch, session.device.name, exact_lengths=exact, in_doubt=in_doubt
        )

    def approve(self, batch: Batch, merged: Outputs, check: Check, session: Session) -> Cuts | None:
        """How to split `merged`, or None if that is in doubt. Raises MismatchError."""
        cuts = self._splitter.cuts(batch, merged)
        if cuts is not None and not check.indices:
            return cuts
        indices = range(len(batch.requests)) if cuts is None else check.indices
        # The unpadded go first, so that padding is blamed only if they agree.
        indices = sorted(indices, key=batch.padded.__contains__)
        rows = {index: batch.row_contents(index) for index in indices}
        solos = self._run_alone(batch, rows, list(merged), session)
        for index, solo in solos.items():
            if fault := self._splitter.learn(batch, merged, index, solo):
                raise MismatchError(fault, batch, index)
        if cuts is None and solos:
            self._splitter.expect(batch, merged)
        cuts = self._splitter.cuts(batch, merged)
        if cuts is None or not self._compares:
            return cuts
        batch.requests[0].meter.count_verified(len(solos))
        for index, solo in solos.items():
            if fault := self._difference(part(merged, cuts, index, list(solo)), solo, session):
                raise MismatchError(fault, batch, index)
        if len(solos) == len(indices):
            self.evidence.add(batch, check, rows)
        return cuts

    def _difference(self, merged: Outputs, solo: Outputs, session: Session) -> str | None:
        """How the first output that is out of tolerance differs."""
        tolerance = self.tolerance.at(model_of(session).config.precision)
        for name, alone in solo.items():
            self._scales[name] = scale = max(self._scales.get(name, 0), scale_of(alone))
            if change := difference(alone, merged[name], tolerance, scale):
                return f"output {name!r} {change} when its request is merged with others"
        return None

    def _run_alone(
        self,
        batch: Batch,
        rows: dict[int, tuple[Hashable, ...]],
        names: Sequence[str],
        session: Session,
    ) -> dict[int, Outputs]:
        """The solo results of those requests whose callers still wait. Equal ones share a run."""
        solos: dict[int, Outputs] = {}
        by_contents: dict[Hashable, Outputs] = {}
        for index, held in rows.items():
            request = batch.requests[index]
            solo = by_contents.get(held) or run_for(
                (request,), session, request.feeds, names, once=True
            )
            # A caller that has given up may have reused its arrays by now.
            if solo is None or request.done or session.closed:
                continue
            if isinstance(solo, BaseException):
                fault = "a request that fails alone succeeds when merged with others"
                raise MismatchError(fault, batch, index)
            solos[index] = by_contents[held] = solo
        return solos
