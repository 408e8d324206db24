"""Pauses batching after a merged run goes wrong, and resumes it later.

Time is counted in requests, so an idle pool forgets nothing.
"""

from __future__ import annotations

import logging
import math
import threading
import warnings
from contextlib import suppress

_log = logging.getLogger(__name__)

_SHORTEST, _LONGEST = 256, 16384  # requests


class Backoff:
    """What a pool's batching may do at present, and why it may not do more."""

    def __init__(self, label: str, standing: str | None) -> None:
        """`standing` is a reason not to merge or pad that lasts as long as the pool."""
        self.merges = self.pads = True
        self.most_items: float = math.inf
        """How many items the feeds of a merged run may hold."""
        self._label, self._standing = label, standing
        self._lock = threading.Lock()
        self._reason: str | None = None
        self._served = 0
        self._length, self._resume_at = _SHORTEST, -math.inf
        self._note, self._note_until = "", 0
        self._warned: dict[str, object] = {}

    @property
    def solo_reason(self) -> str | None:
        note = self._note if self._served < self._note_until else None
        return self._reason or self._standing or note

    def count(self, requests: int) -> None:
        """These requests are about to be served."""
        self._served += requests  # a count lost between threads only makes a pause last longer
        if self._reason:
            with self._lock:
                if not self._reason or self._served < self._resume_at:
                    return
                self.merges, self.pads, self.most_items, self._reason = True, True, math.inf, None
            _log.info("%s: requests merge as usual again", self._label)

    def pause(self, fault: str, *, only_padding: bool) -> None:
        with self._lock:
            if only_padding:
                self.pads, effect = False, "only equal lengths merge"
            else:
                self.merges, effect = False, "requests run one at a time"
            reason = self._extend(f"{effect} for now: {fault}")
        self._report(effect, reason)

    def halve_runs(self, items: int, fault: str) -> None:
        """A merged run failed with this many items in its feeds."""
        with self._lock:
            self.most_items = most = min(self.most_items, items // 2)
            reason = self._extend(f"merged runs are kept to {most} input values for now: {fault}")
        self._report("size", reason)

    def note(self, reason: str) -> None:
        """Say why one request is held back, which affects no other."""
        self._note, self._note_until = reason, self._served + _SHORTEST
        self._warn_once("request", reason)

    def explain(self, reason: str) -> None:
        """Say why some requests can never merge."""
        if not self._standing:
            self._standing = reason
            self._warn_once("standing", f"some requests will run one at a time: {reason}")

    def _extend(self, reason: str) -> str:
        """Start the pause again from now. One that comes soon after the last is twice as long."""
        if not self._reason:
            is_soon = self._served < self._resume_at + _LONGEST
            self._length = min(2 * self._length, _LONGEST) if is_soon else _SHORTEST
        self._reason, self._resume_at = reason, self._served + self._length
        return reason

    def _report(self, kind: str, reason: str) -> None:
        """Called outside the lock, since a log handler may do anything."""
        _log.info("%s: %s", self._label, reason)
        self._warn_once(kind, reason)

    def _warn_once(self, kind: str, reason: str) -> None:
        # Callers' threads come here too, and `setdefault` picks the first of them without a lock.
        if self._warned.setdefault(kind, token := object()) is token:
            with suppress(RuntimeWarning):  # a warnings filter of "error" must not fail a request
                warnings.warn(f"{reason[0].upper()}{reason[1:]}.", RuntimeWarning, stacklevel=1)
