"""Session: one model, ready to run on one device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from ortkit._util.closing import Closeable
from ortkit.device import Device
from ortkit.errors import ModelError, ProviderError
from ortkit.memory.spec import TensorSpec
from ortkit.options import Options
from ortkit.runtime import Place, short_name, unlocked_after_fork
from ortkit.session.feeds import Feeds
from ortkit.session.loaded import LoadedModel, Runner

if TYPE_CHECKING:
    from ortkit.analysis import ModelAnalysis
    from ortkit.session.binding import Binding
    from ortkit.session.scratchpad import Scratchpad
    from ortkit.session.stateful import State, StateCatalog

_Child = TypeVar("_Child", bound=Closeable)


class Session(Closeable):
    """A loaded model. Make one with `Engine.session`. Any number of threads may run it."""

    def __init__(self, model: LoadedModel, fallbacks: Mapping[str, str]) -> None:
        self._model = model
        self._runner = _runner_for(model)
        self._closed = False
        self._states: StateCatalog | None = None
        self._children: weakref.WeakSet[Closeable] = weakref.WeakSet()
        self._children_lock = unlocked_after_fork(threading.RLock())
        self.device: Device = model.device
        """Where it runs, and where its tensors are made."""
        self.provider: str = model.provider.name
        """The name of the provider that runs it, such as "cpu"."""
        self.options: Options = model.options
        """What took effect."""
        self.unapplied: Mapping[str, str] = dict(model.unapplied)
        """The options that the provider could not honour, each with why."""
        self.fallbacks: Mapping[str, str] = dict(fallbacks)
        """The providers that were passed over, each with why."""
        self.inputs: Mapping[str, TensorSpec] = MappingProxyType(model.signature.inputs)
        """What the model takes, by name."""
        self.outputs: Mapping[str, TensorSpec] = MappingProxyType(model.signature.outputs)
        """What the model gives, by name."""

    def run(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Run the model once.

        Args:
            feeds: Arrays, Tensors or DLPack producers, by input name. Nothing is cast.
            outputs: The names of the outputs to compute. By default, all.

        Returns:
            Arrays that the caller owns, by output name. A sequence is a list, a map is a dict, and
            an empty optional is None.

        Raises:
            InputError: A feed has the wrong name, dtype or shape.
            LimitError: A feed is too long for the model, or holds an id beyond its table.
            RunError: The model failed. The session stays usable.

        Example:
            >>> session.run({"x": np.ones((1, 4), np.float32)})["y"].tolist()
            [[2.0, 2.0, 2.0, 2.0]]
        """
        return self._runner.run(feeds, outputs)

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """As `run`, but each array is a Tensor left on the device, to feed to the next model."""
        self._check_open()
        return self._runner.run_tensors(feeds, outputs)

    def bind(self, feeds: Feeds, out: Mapping[str, Any] | None = None) -> Binding:
        """Tie the model to the caller's buffers, for repeated runs with no copies.

        Args:
            feeds: A contiguous array, Tensor or DLPack producer for each input.
            out: The same for outputs. Those left out are allocated.

        Raises:
            InputError: A buffer does not fit, is read-only, overlaps another or needs a copy.

        Example:
            >>> x, y = np.ones((1, 4), np.float32), np.empty((1, 4), np.float32)
            >>> session.bind({"x": x}, out={"y": y}).run()
            >>> y.tolist()
            [[2.0, 2.0, 2.0, 2.0]]
        """
        self._check_open()
        from ortkit.session.binding import Binding

        return self._adopt(Binding(self, self._model, feeds, {} if out is None else out))

    def scratchpad(self) -> Scratchpad:
        """A way to run that reuses its output buffers across calls and changing shapes."""
        from ortkit.session.scratchpad import Scratchpad

        return self._adopt(Scratchpad(self, self._model, self._runner))

    def stateful(
        self, links: Mapping[str, str] | None = None, max_length: int | None = None
    ) -> State:
        """A way to run that feeds outputs back as inputs, and keeps them on the device.

        Args:
            links: The input that each such output becomes. By default, found from the graph.
            max_length: The most tokens that the state may see or, for a model that takes no
                tokens, the most steps. A cache that is updated in place has this size.

        Raises:
            InputError: The links do not fit the model, or cannot be found for certain.

        Example:
            state = session.stateful()
            logits = state.run({"input_ids": ids})["logits"]
        """
        from ortkit.session.stateful import State
        from ortkit.session.stateful.stepper import Stepper

        self._check_open()
        states = states_of(self)
        return self._adopt(State(self._adopt, Stepper(states, states.layout(links), max_length)))

    @property
    def metadata(self) -> Mapping[str, str]:
        """What the model's author stored in it, such as class names or a sample rate."""
        try:
            return MappingProxyType(self._model.native.metadata())
        except UnicodeDecodeError as error:
            raise ModelError("The model's metadata is not UTF-8. Export it again.") from error

    def placement(self) -> dict[str, int]:
        """How many nodes each provider was given, before the runtime's last fusions."""
        self._check_open()
        names, counts = self._model.provider_names, self._model.native.placement
        return {names.get(name) or short_name(name): nodes for name, nodes in counts.items()}

    def shrink_memory(self) -> None:
        """Give back the arena memory that nothing is using."""
        self._check_open()
        config = self._model.config
        arenas = [Place()] if config.mem_arena else []
        if config.device_arena:
            arenas.append(self.device.memory_info.place)
        if arenas:
            self._model.native.shrink(arenas)

    def close(self) -> None:
        """Close the session with its bindings, scratchpads and states. Runs under way finish."""
        with self._children_lock:
            self._closed = True
            for child in list(self._children):
                child.close()
        self._model.close()
        self._runner, self._states = self._model, None  # lets go of any page-locked memory
        if self._model.config.free_later:
            with suppress(ProviderError):  # a device that has failed frees nothing more
                self.device.synchronize()

    @property
    def closed(self) -> bool:
        return self._closed

    def _adopt(self, child: _Child) -> _Child:
        with self._children_lock:
            self._check_open()
            self._children.add(child)
        return child

    def __repr__(self) -> str:
        return f"<ortkit.Session {'closed' if self._closed else 'on ' + self.device.name}>"


def _runner_for(model: LoadedModel) -> Runner:
    plain: Runner = model
    if model.options.pinned:
        from ortkit.session.scratchpad import PinnedRunner

        plain = PinnedRunner(model)
    if not model.options.capture_graph:
        return plain
    from ortkit.session.replay import ReplayRunner

    return ReplayRunner(model, plain)


def replayed_runs(session: Session) -> int | None:
    """How many runs and steps were answered by a replayed graph. None if it replays neither."""
    replays = session.options.capture_graph == "all" or session._states
    return getattr(session._runner, "replayed", None) if replays else None


def states_of(session: Session) -> StateCatalog:
    from ortkit.session.stateful import StateCatalog  # imports onnx

    with session._children_lock:
        session._states = session._states or StateCatalog(session._model, session._runner)
        return session._states


def model_of(session: Session) -> LoadedModel:
    """For ortkit's other packages. A property would become part of the public class."""
    return session._model


def analysis_of(session: Session) -> ModelAnalysis:
    """The one analysis of the session's model, with the inputs that the session takes."""
    session._check_open()
    return session._model.original.analysis(session.inputs)


def runner_of(session: Session) -> Runner:
    return session._runner
