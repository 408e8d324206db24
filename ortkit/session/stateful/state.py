"""State: one sequence of runs of a model that remembers the earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from ortkit.device import Tensor
from ortkit.session.feeds import Feeds
from ortkit.session.handle import Handle
from ortkit.session.stateful.stepper import Stepper


class State(Handle[Stepper]):
    """A cache or a recurrent state, kept on the device. Make one with `Session.stateful`.

    It serves one caller at a time; a second waits. Other states of the session run beside it.
    """

    def __init__(self, adopt: Callable[[State], State], stepper: Stepper) -> None:
        super().__init__(adopt, stepper)  # `adopt` is a method of the session, and keeps it alive
        self._adopt = adopt
        self.links: Mapping[str, str] = MappingProxyType(stepper.links)
        """The input that each linked output is fed back to."""

    def run(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Take one step.

        Args:
            feeds: As for `Session.run`, less the linked inputs. The attention mask, the positions
                and a merged decoder's branch flag may be left out too.
            outputs: The names of the outputs to return. By default, all that are not linked.

        Returns:
            Arrays that the caller owns, by output name.

        Raises:
            InputError: A feed does not fit the model or the tokens seen so far, or the empty
                state's shape is not known.
            LimitError: The step would go past `max_length`, or past the model's positions.
            RunError: The model failed. The state is as it was, or else the next step says not.
        """
        with self._lock:
            return self._open_state().run(feeds, outputs)

    def reset(self, initial: Feeds | None = None) -> None:
        """Start again, from an empty cache and a recurrent state of zeros.

        Args:
            initial: Values to start from instead, by input name. They are copied. An input that
                is not linked keeps its value for every step, until the next reset. Saved `tensors`
                bring back those that were kept when they were saved.

        Raises:
            InputError: A value does not fit its input. The state is then unchanged.
        """
        with self._lock:
            self._open_state().reset({} if initial is None else initial)

    def reorder(self, rows: Iterable[int]) -> None:
        """Have row `i` continue old row `rows[i]`, as beam search needs.

        The batch may grow or shrink. Padding, and the inputs kept by `reset`, follow their rows.

        Raises:
            InputError: The state has no such row. It is then unchanged.
        """
        with self._lock:
            self._open_state().store.reorder(rows)

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens of every row, padding included.

        Raises:
            InputError: There are fewer, or the state cannot go back, as a recurrent state or a
                sliding window that has moved cannot. It is then unchanged.
        """
        with self._lock:
            self._open_state().store.rewind(count)

    def copy(self) -> State:
        """An independent State with the same past."""
        with self._lock:
            twin = self._open_state().copy()
        return self._adopt(State(self._adopt, twin))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """A copy of the state on the device, by input name, which later steps leave alone."""
        with self._lock:
            return self._open_state().store.tensors()

    @property
    def length(self) -> int:
        """The tokens seen, padding included. For a model that takes no tokens, the steps."""
        return self._open_state().store.contents.history.length
