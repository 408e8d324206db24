"""What a pool holds back after a merged run goes wrong, and for how long.

Time is counted in requests, so an idle pool forgets nothing. Each hold ends, and one that has to
be renewed lasts twice as long.
"""

from __future__ import annotations

import logging
import math
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass

_log = logging.getLogger(__name__)

_SHORTEST, _LONGEST = 256, 16384  # requests
_FAULT_WEIGHT, _MOST_DOUBT = 4, 12  # a good run takes away 1, so three faults close together count


@dataclass
class _Hold:
    reason: str = ""
    left: int = 0
    """The requests until it ends."""
    length: int = _SHORTEST

    def start(self, reason: str) -> None:
        self.reason, self.left = reason, self.length
        self.length = min(2 * self.length, _LONGEST)


class _Method:
    """Merging, or padding. After a fault each use is checked, and after several it pauses."""

    def __init__(self, paused: str, checked: str) -> None:
        self.pause, self.checks = _Hold(), _Hold()
        self._paused, self._checked = paused, checked
        self._doubt = 0

    def fail(self, fault: str) -> str:
        """Returns what is done about it."""
        if not self.checks.left:
            self.checks.start(f"{self._checked}: {fault}")
        self.checks.left = max(self.checks.left, self.checks.length // 2)
        self._doubt = min(self._doubt + _FAULT_WEIGHT, _MOST_DOUBT)
        if self._doubt == _MOST_DOUBT and not self.pause.left:
            self.pause.start(f"{self._paused}: {fault}")
        return self._paused if self.pause.left else self._checked

    def succeed(self, checked: int) -> None:
        self._doubt = max(0, self._doubt - 1)
        self.checks.left = max(0, self.checks.left - checked)
        if not self.checks.left:
            self.pause.length = _SHORTEST


class Holds:
    """Also keeps `solo_reason`, logs each hold, and warns once of each kind of reason."""

    def __init__(self, label: str, standing: str | None) -> None:
        """`standing` is a reason that holds for as long as the pool lives."""
        self.most_items: float = math.inf
        """How many items the feeds of a merged run may hold."""
        self.solo_reason = standing
        self._label, self._standing = label, standing
        self._lock = threading.RLock()  # callers' threads take it too
        self._merging = _Method(
            "requests run one at a time for now", "every merged request is checked for now"
        )
        self._padding = _Method(
            "only equal lengths merge for now", "every padded run is checked for now"
        )
        self._size, self._request = _Hold(), _Hold()
        self._timed = [self._merging.pause, self._padding.pause, self._size, self._request]
        self._is_quiet = True
        self._warned: set[str] = set()
        self._held: str | None = None
        self._logged: str | None = None

    @property
    def merges(self) -> bool:
        return not self._merging.pause.left

    @property
    def pads(self) -> bool:
        return not self._padding.pause.left

    def doubts(self, is_padded: bool) -> bool:
        """Whether every request of such a run must be compared with a solo run."""
        return bool(self._merging.checks.left or (is_padded and self._padding.checks.left))

    def count(self, requests: int) -> None:
        """These requests are about to be served."""
        if not self._is_quiet:
            with self._lock:
                for hold in self._timed:
                    hold.left = max(0, hold.left - requests)
                if not self._size.left:
                    self.most_items = math.inf
                self._publish()

    def succeed(self, is_padded: bool, checked: int) -> None:
        """A merged run was right, as far as its `checked` requests show."""
        if not self._is_quiet:
            with self._lock:
                for method in (self._merging, self._padding) if is_padded else (self._merging,):
                    method.succeed(checked)
                self._publish()

    def fail(self, fault: str, *, of_padding: bool) -> None:
        """A merged run did not give a request what it gets alone."""
        with self._lock:
            action = (self._padding if of_padding else self._merging).fail(fault)
            self._publish()
        self._warn(action, f"{action.capitalize()}: {fault}.")

    def limit(self, items: int, fault: str) -> None:
        """A merged run failed with this many items in its feeds."""
        with self._lock:
            self.most_items = min(self.most_items, items // 2)
            reason = f"merged runs are kept to {self.most_items} input values for now: {fault}"
            self._size.start(reason)
            self._publish()
        self._warn("size", f"Large {reason}.")

    def note(self, reason: str) -> None:
        """One request is held back, which affects no other."""
        with self._lock:
            self._request.reason, self._request.left = reason, _SHORTEST
            self._publish()
        self._warn("request", f"{reason[0].upper()}{reason[1:]}.")

    def explain(self, reason: str) -> None:
        """Some requests can never merge."""
        with self._lock:
            if self._standing:
                return
            self._standing = reason
            self._publish()
        self._warn("standing", f"Some requests will run one at a time: {reason}.")

    def log_change(self) -> None:
        """For workers, which call it outside every lock, since a handler may do anything."""
        if (held := self._held) != self._logged:
            self._logged = held
            _log.info("%s: %s", self._label, held or "requests merge as usual again")

    def _publish(self) -> None:
        *grave, request = self._timed
        holds = (*grave, self._merging.checks, self._padding.checks)
        reason = next((hold.reason for hold in holds if hold.left), None)
        self._is_quiet = not (reason or request.left)
        noted = request.reason if request.left else None
        self._held, self.solo_reason = reason, reason or self._standing or noted

    def _warn(self, kind: str, message: str) -> None:
        with self._lock:
            if kind in self._warned:
                return
            self._warned.add(kind)
        with suppress(RuntimeWarning):  # a warnings filter of "error" must not fail a request
            warnings.warn(message, RuntimeWarning, stacklevel=1)
