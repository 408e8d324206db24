"""Serving a group of requests in one run, or alone where that could change an answer."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from time import perf_counter, thread_time

import numpy as np

from ortkit._util.text import format_names, warn_caller
from ortkit.options import Batching
from ortkit.serving.batching.backoff import Backoff
from ortkit.serving.batching.batch import Batch, part
from ortkit.serving.batching.chunks import Chunks
from ortkit.serving.batching.grouping import Grouping
from ortkit.serving.batching.keys import KeyReader
from ortkit.serving.batching.layout import Layout, round_up
from ortkit.serving.batching.verifier import MismatchError, Verifier
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Answer, Outputs, Request, run_for, serve_alone
from ortkit.session import Session, model_of

_log = logging.getLogger(__name__)

_BATCHES_SORTED = 4  # how many `map` keeps queued, so that some are alike in length


class Batcher(PoolModel):
    grouping: Grouping

    def __init__(self, sessions: Sequence[Session], batching: Batching, layout: Layout) -> None:
        super().__init__(sessions)
        self.layout, plans, label = layout, layout.plans, self.label
        self._batching, self._has_buckets = batching, layout.has_buckets
        name, obstacle = next(iter(plans.obstacles.items()), ("", None))
        self._backoff = Backoff(label, obstacle or plans.unpadded)
        self._keys = KeyReader(layout, sessions[0], self._backoff)
        self.verifier = Verifier(compares=batching.verify)
        self.grouping = Grouping(batching, layout, len(sessions), self._backoff)
        ahead = self.prefetch_depth * layout.most_rows * (_BATCHES_SORTED if batching.pad else 1)
        self.prefetch_depth = min(ahead, self.options.queue_size + len(sessions))
        # A thread's own time leaves out its waits for a core, but Windows counts it too coarsely.
        on_host = os.name != "nt" and all(model_of(each).native.only_on_cpu for each in sessions)
        self._clock = thread_time if on_host else perf_counter
        if plans.allowed:
            padded, rows = format_names(plans.allowed[0].dims) or "no dim", layout.most_rows
            _log.info("%s: requests merge up to %d rows, padded along %s", label, rows, padded)
        if obstacle:
            which = f"Requests for {name!r}" if plans.allowed else "Requests"
            _announce(label, f"{which} will run one at a time: {obstacle}.")
        if plans.unpadded:
            _announce(label, f"In this pool {plans.unpadded}.")

    @property
    def solo_reason(self) -> str | None:
        return self._backoff.solo_reason

    def prepare(self, request: Request) -> None:
        request.feeds, request.key = self._keys.read(request.feeds, request.outputs)

    def serve(self, requests: Sequence[Request], session: Session) -> None:
        self._backoff.count(len(requests))
        if self._batching.split and (chunks := self.chunks_of(requests[0])):
            chunks.start(requests[0], session)
        if (len(requests) > 1 or self._has_buckets) and (batch := self._batch(requests)):
            requests = self._serve_merged(batch, session)
        for request in requests:
            if (answer := self._alone(request, session)) is not None:
                request.answer(answer)

    def chunks_of(self, request: Request) -> Chunks | None:
        """For a prepared request that is to be split, and has not been yet."""
        key, size = request.key, self.layout.most_rows
        may_split = self._batching.split and self._backoff.merges and not request.add_chunk
        if not (may_split and key and key.plan and key.rows > size):
            return None
        return Chunks(request, self.layout.axes, size, self._pause)

    def _pause(self, fault: str, *, only_padding: bool = False) -> None:
        self.verifier.spot_checks.distrust(only_padding=only_padding)
        self._backoff.pause(fault, only_padding=only_padding)

    def _batch(self, requests: Sequence[Request]) -> Batch | None:
        """None for a lone request that is to run as it is."""
        keys, backoff = [r.key for r in requests if r.key and r.key.plan], self._backoff
        if len(requests) == 1 and not (keys and backoff.merges):
            return None
        each = [key.bucketed for key in keys] if backoff.pads else [key.sizes for key in keys]
        sizes = tuple(map(max, each[0], *each))
        rows = sum([key.rows for key in keys])
        bucket = round_up(rows, self.layout.row_buckets)
        if bucket * math.prod(sizes) * keys[0].items <= backoff.most_items:
            rows = bucket
        if len(requests) == 1 and (rows, sizes) == (keys[0].rows, keys[0].sizes):
            return None
        return Batch(requests, self.layout, sizes, rows)

    def _serve_merged(self, batch: Batch, session: Session) -> Sequence[Request]:
        """Returns the requests that have yet to be run alone."""
        check = self.verifier.plan(batch, session)
        # A check looks at every output: a label can hide a change that its scores would show.
        names = batch.plan.outputs if check.indices else batch.wanted()
        started = self._clock()
        merged = run_for(batch.requests, session, batch.feeds, names)
        if not isinstance(merged, dict):
            if merged is not None:
                self._recover(batch, merged, session)
            return ()
        self.grouping.costs.add(batch.cells, self._clock() - started)
        try:
            cuts = self.verifier.approve(batch, merged, check, session)
        except MismatchError as mismatch:
            self._pause(str(mismatch), only_padding=mismatch.is_of_padding)
            return batch.requests
        if cuts is None:
            return batch.requests
        batch.requests[0].meter.count_run(batch.own_rows, batch.cells, batch.padding)
        # A mask multiplies by 0, which does not hide a NaN or an infinity in the padding.
        is_suspect = self._batching.verify and batch.padded and _has_nan(merged)
        spoiled = []
        for index, request in enumerate(batch.requests):
            own = part(merged, cuts, index, batch.keys[index].outputs)
            if is_suspect and index in batch.padded and _has_nan(own):
                spoiled.append(request)
            else:
                request.answer(own)
        return spoiled

    def _recover(self, batch: Batch, error: BaseException, session: Session) -> None:
        """After a merged run failed, run its requests alone to find what is at fault."""
        answers = [self._alone(request, session) for request in batch.requests]
        if all(isinstance(answer, dict) for answer in answers):
            if self._fails_with_padding(batch, session):
                fault = f"a request that succeeds alone fails when padded ({error})"
                self._pause(fault, only_padding=True)
            else:
                fault = f"requests that succeed alone fail when merged ({error})"
                self._backoff.halve_runs(batch.cells * max(1, batch.keys[0].items), fault)
        for request, answer in zip(batch.requests, answers, strict=True):
            if answer is not None:
                request.answer(answer)

    def _fails_with_padding(self, batch: Batch, session: Session) -> bool:
        """Whether the shortest request fails with its padding, even without the others."""
        if not batch.padded:
            return False
        shortest = [batch.requests[min(batch.padded, key=lambda i: batch.keys[i].width)]]
        padded = Batch(shortest, self.layout, batch.sizes)
        return isinstance(run_for(shortest, session, padded.feeds, batch.wanted()), BaseException)

    def _alone(self, request: Request, session: Session) -> Answer | None:
        started = self._clock()
        answer = serve_alone(request, session)
        if type(answer) is dict and (key := request.key):
            self.grouping.costs.add(key.rows * key.width, self._clock() - started)
        return answer


def _has_nan(outputs: Outputs) -> bool:
    arrays = (each for each in outputs.values() if isinstance(each, np.ndarray))
    return any(array.dtype.kind in "fV" and np.isnan(array).any() for array in arrays)


def _announce(label: str, message: str) -> None:
    _log.info("%s: %s", label, message)
    warn_caller(message)
