"""Serving a group of requests in one run, or alone where that could change an answer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter, thread_time

from ortkit.model.source import ModelSource
from ortkit.options import Batching
from ortkit.serving.batching.batch import Batch
from ortkit.serving.batching.grouping import Grouping
from ortkit.serving.batching.keys import KeyReader
from ortkit.serving.batching.layout import find_layout
from ortkit.serving.batching.splitting import Splitter, part
from ortkit.serving.batching.verifier import MismatchError, Verifier
from ortkit.serving.meter import Meter
from ortkit.serving.request import Answer, Request, run_for, serve_alone
from ortkit.session import Session, model_of

_POOL_CALLER_STACK_LEVEL = 5


class Batcher:
    def __init__(
        self, batching: Batching, sessions: Sequence[Session], source: ModelSource, meter: Meter
    ) -> None:
        signature = model_of(sessions[0]).signature
        self._meter = meter
        self._layout = layout = find_layout(source, signature, batching)
        obstacles = layout.obstacles
        self._mergeable = [name for name in signature.outputs if name not in obstacles]
        self._keys = KeyReader(layout, sessions[0], self._mergeable, self._explain)
        self._verifier = Verifier(batching, Splitter(signature, layout), meter)
        self.grouping = Grouping(batching, len(sessions), meter)
        # A thread's own time leaves out its waits for a core, but Windows counts it too coarsely.
        on_host = os.name != "nt" and all(model_of(each).native.only_on_cpu for each in sessions)
        self._clock = thread_time if on_host else perf_counter
        if obstacles:
            name, meter.solo_reason = next(iter(obstacles.items()))
            which = f"Requests for {name!r}" if self._mergeable else "Requests"
            message = f"{which} will run one at a time: {meter.solo_reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=_POOL_CALLER_STACK_LEVEL)

    def prepare(self, request: Request) -> None:
        """Check a request and give it its key, on its caller's thread."""
        request.feeds, request.key = self._keys.read(request.feeds, request.outputs)

    def serve(self, requests: Sequence[Request], session: Session) -> None:
        if len(requests) > 1 and self._serve_merged(Batch(requests, self._layout), session):
            return
        for request in requests:
            if (answer := self._alone(request, session)) is not None:
                request.answer(answer)

    def _serve_merged(self, batch: Batch, session: Session) -> bool:
        """False if the requests have yet to be run alone."""
        check = self._verifier.plan(batch, session)
        # A check looks at every output: a label can hide a change that its scores would show.
        names = self._mergeable if check.indices else batch.wanted()
        started = self._clock()
        merged = run_for(batch.requests, session, batch.feeds, names)
        if not isinstance(merged, dict):
            if merged is not None:
                self._recover(batch, merged, session)
            return True
        self.grouping.costs.add(batch.cells, self._clock() - started)
        try:
            cuts = self._verifier.approve(batch, merged, check, session)
        except MismatchError as mismatch:
            self._stop_merging(str(mismatch))
            return False
        if cuts is None or not self.grouping.enabled:  # another worker may have found a mismatch
            return False
        self._meter.count_run(batch.rows, batch.cells, batch.padding)
        for index, request in enumerate(batch.requests):
            request.answer(part(merged, cuts, index, batch.keys[index].outputs))
        return True

    def _recover(self, batch: Batch, error: BaseException, session: Session) -> None:
        """After a merged run failed, run its requests alone to find which of them fails."""
        answers = [self._alone(request, session) for request in batch.requests]
        if all(isinstance(answer, dict) for answer in answers):
            self._stop_merging(f"requests that succeed alone fail when merged ({error})")
        for request, answer in zip(batch.requests, answers, strict=True):
            if answer is not None:
                request.answer(answer)

    def _alone(self, request: Request, session: Session) -> Answer | None:
        started = self._clock()
        answer = serve_alone(request, session, self._meter)
        if type(answer) is dict and (key := request.key):
            self.grouping.costs.add(key.rows * key.width, self._clock() - started)
        return answer

    def _explain(self, reason: str) -> None:
        """Say why some requests do not merge, unless a reason has been given."""
        with self._meter.lock:
            if self._meter.solo_reason:
                return
            self._meter.solo_reason = reason
        _warn(f"Some requests will run one at a time: {reason}.")

    def _stop_merging(self, reason: str) -> None:
        with self._meter.lock:
            if not self.grouping.enabled:
                return
            self.grouping.enabled = False
            self._meter.solo_reason = reason
        _warn(f"Batching has stopped, and requests now run one at a time: {reason}.")


def _warn(message: str) -> None:
    with suppress(RuntimeWarning):  # a warnings filter of "error" must not fail a request
        warnings.warn(message, RuntimeWarning, stacklevel=1)
