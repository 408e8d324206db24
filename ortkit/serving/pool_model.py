"""One model as a pool serves it. A reload replaces this object, and keeps the rest of the pool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeAlias

from ortkit._util.text import printable
from ortkit.model.source import ModelSource
from ortkit.serving.request import Request, serve_alone
from ortkit.serving.stats import Meter
from ortkit.session import Session, model_of

if TYPE_CHECKING:
    from ortkit.serving.batching import Batcher, FixedBatcher

SessionOpener: TypeAlias = Callable[[ModelSource, ExitStack], Sequence[Session]]
"""Loads a session for each worker, and enters each in the stack."""

_AHEAD_PER_WORKER = 2  # enough that no worker idles while `map`'s consumer takes a result


class PoolModel:
    def __init__(self, sessions: Sequence[Session], source: ModelSource, meter: Meter) -> None:
        """`sessions` has an entry for each worker."""
        self.sessions = tuple(sessions)
        self.options = options = sessions[0].options
        self.label = printable(source.label)
        self.reader = model_of(sessions[0]).reader
        self.signature = model_of(sessions[0]).signature
        self.batcher: Batcher | FixedBatcher | None = None
        if options.batching:
            from ortkit.serving.batching import new_batcher

            self.batcher = new_batcher(options.batching, sessions, source, meter)
        self.grouping = self.batcher.grouping if self.batcher else None
        self.prefetch_depth = _AHEAD_PER_WORKER * len(sessions)
        """How many requests must be under way to keep every worker busy."""
        if self.grouping:
            most = options.queue_size + len(sessions)
            self.prefetch_depth = min(self.prefetch_depth * self.grouping.reach, most)

    @property
    def solo_reason(self) -> str | None:
        return self.batcher.solo_reason if self.batcher else None

    def serve(self, requests: Sequence[Request], worker: int) -> None:
        session = self.sessions[worker]
        if self.batcher:
            self.batcher.serve(requests, session)
        elif (answer := serve_alone(requests[0], session)) is not None:
            requests[0].answer(answer)

    def close(self) -> None:
        for session in self.sessions:
            session.close()
