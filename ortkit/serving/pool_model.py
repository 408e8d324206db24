"""One model as a pool serves it. A reload replaces this object, and keeps the rest of the pool."""

from __future__ import annotations

from collections.abc import Sequence

from ortkit._util.text import printable
from ortkit.serving.request import Request, Scheduler, serve_alone
from ortkit.session import Session, model_of


class PoolModel:
    """Gives each request a run of its own. The subclasses in `batching` merge or split them."""

    grouping: Scheduler | None = None

    def __init__(self, sessions: Sequence[Session]) -> None:
        """`sessions` has an entry for each worker."""
        loaded = model_of(sessions[0])
        self.sessions, self.options = tuple(sessions), sessions[0].options
        self.label = printable(loaded.original.label)
        self.reader, self.signature = loaded.reader, loaded.signature
        self.prefetch_depth = 2 * len(sessions)
        """How many requests keep every worker busy while `map`'s consumer takes a result."""

    @property
    def solo_reason(self) -> str | None:
        return None

    def prepare(self, request: Request) -> None:
        """Check a request and give it its key, on its caller's thread, if it is to be batched."""

    def serve(self, requests: Sequence[Request], session: Session) -> None:
        if (answer := serve_alone(requests[0], session)) is not None:
            requests[0].answer(answer)

    def close(self) -> None:
        for session in self.sessions:
            session.close()
