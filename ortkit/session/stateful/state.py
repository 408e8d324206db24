"""State: one sequence of runs of a model that remembers the earlier ones."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from ortkit._util.closing import Closeable
from ortkit.device import Tensor
from ortkit.runtime import unlocked_after_fork
from ortkit.session.feeds import Feeds
from ortkit.session.stateful.stepper import Stepper


class State(Closeable):
    """A cache or a recurrent state, kept on the device. Make one with `Session.stateful`.

    It serves one caller at a time; a second waits. Other states of the session run beside it.
    """

    def __init__(self, session: Closeable, stepper: Stepper) -> None:
        self._session = session  # so that its engine can still close this
        self._stepper: Stepper | None = stepper
        self._lock = unlocked_after_fork(threading.Lock())
        links = {link.output: link.input for link in stepper.layout.links}
        self.links: Mapping[str, str] = MappingProxyType(links)
        """The input that each linked output is fed back to."""

    def run(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Take one step.

        Args:
            feeds: As for `Session.run`, less the linked inputs. A merged decoder's branch flag
                may be left out too.
            outputs: The names of the outputs to return. By default, all that are not linked.

        Returns:
            Arrays that the caller owns, by output name.

        Raises:
            InputError: A feed does not fit, or the empty state's shape is not known.
            LimitError: The step would go past `max_length`, or past the model's positions.
            RunError: The model failed. The state is as it was, or else the next step says not.
        """
        with self._lock:
            return self._open_stepper().run(feeds, outputs)

    def reset(self, initial: Feeds | None = None) -> None:
        """Start again, from an empty cache and a recurrent state of zeros.

        Args:
            initial: Values to start from instead, by input name. They are copied. An input that
                is not linked keeps its value for every step, until the next reset.

        Raises:
            InputError: A value does not fit its input. The state is then unchanged.
        """
        with self._lock:
            self._open_stepper().reset({} if initial is None else initial)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The state on the device, by input name. Later steps overwrite it.

        A cache that is updated in place has room to spare after its first `length` tokens.
        """
        with self._lock:
            return self._open_stepper().tensors()

    @property
    def length(self) -> int:
        """The tokens in the cache or, for a state that does not grow, the steps taken."""
        return self._open_stepper().length

    def close(self) -> None:
        self._stepper = None

    @property
    def closed(self) -> bool:
        return self._stepper is None

    def _open_stepper(self) -> Stepper:
        stepper = self._stepper
        if stepper is None:
            raise self._closed_error()
        return stepper
