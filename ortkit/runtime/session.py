"""The runtime's session and IO binding, safe to close, to fork over and to exit under."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn, TypeAlias

from ortkit._util.heap import release_free_memory
from ortkit.errors import ClosedError
from ortkit.runtime import lifecycle, values
from ortkit.runtime.fatal import GUARD_MARK
from ortkit.runtime.loader import (
    CPU_RUNTIME_NAME,
    config_entry,
    load,
    message_of,
    model_argument,
    session_class,
)
from ortkit.runtime.locks import NO_LOCK, DeviceLock
from ortkit.runtime.values import NativeValue, Place

RunControl: TypeAlias = Any
"""An onnxruntime.RunOptions. Setting its `terminate` stops the runs that were given it."""

_LOG_FATAL_ONLY = 4  # failures arrive as exceptions; the runtime need not print them too
_PRIVATE_CORE = "_sess"
_SHRINK_KEY = "memory.enable_memory_arena_shrinkage"


class NativeSession:
    """One loaded model. Failures of its runs arrive as the runtime's own exceptions."""

    new_uploader: Callable[[], Callable[[str, NativeValue], NativeValue]] | None = None
    """Makes a function for one binding, which is given each input and returns what to bind."""

    def __init__(
        self,
        model: str | bytes,
        session_options: Any,
        providers: Sequence[tuple[str, Mapping[str, str]]] | None,
        lock: DeviceLock = NO_LOCK,
        run_entries: Mapping[str, str] | None = None,
        guard: AbstractContextManager[Any] = NO_LOCK,
    ) -> None:
        """`providers` is None if they are already on `session_options`."""
        lifecycle.end_thread_if_exiting()
        session_options.log_severity_level = _LOG_FATAL_ONLY
        record_placement(session_options)
        # Entered side by side: Ctrl-C could leave the lock held inside a wrapper of the two.
        self.lock, self.guard = lock, guard
        self.unguarded = lock is guard is NO_LOCK
        self._run_entries = run_entries or {}
        self._control = self.new_control()
        model = model_argument(model)
        with lock, guard:
            self._adopt(session_class()(model, session_options, providers, enable_fallback=0))
        self._survives_fork = self.only_on_cpu and (
            session_options.intra_op_num_threads == session_options.inter_op_num_threads == 1
        )
        lifecycle.track(self)

    def _adopt(self, session: Any) -> None:
        self.providers: list[str] = session.get_providers()
        self.only_on_cpu = self.providers == [CPU_RUNTIME_NAME]
        self.inputs = [_describe(argument) for argument in session.get_inputs()]
        self.outputs = [_describe(argument) for argument in session.get_outputs()]
        self.overridable = [_describe(item) for item in session.get_overridable_initializers()]
        self.placement: Counter[str] = Counter()
        self.op_types: set[str] = set()
        """Those of every node, in bodies and functions too. The runtime gives none for .ort."""
        self.cpu_nodes = [] if self.only_on_cpu else nodes_on_cpu(session)
        for subgraph in session.get_provider_graph_assignment_info():
            nodes = list(filter(_is_the_models, subgraph.get_nodes()))
            if nodes:
                self.placement[subgraph.ep_name] += len(nodes)
            self.op_types.update([node.op_type for node in nodes])
        # The C class takes the same calls as the public one, in half the time.
        core = getattr(session, _PRIVATE_CORE, session)
        if hasattr(core, "create_ortvalue_from_shape_and_onnx_type"):
            # An arena never gives back its first region, so make that a small one.
            core.create_ortvalue_from_shape_and_onnx_type([1], 1, values.native_device(Place()))
        self._hold(core)

    def _hold(self, core: Any) -> None:
        """Send runs to `core`, under the session's lock, which also covers freeing it."""
        holder = self.lock.guard_release(_Guarded(core, self.lock, self.guard))
        self._holder: _Guarded | None = lifecycle.leaked_after_fork(holder)
        self._calls: Any = core if self.unguarded else self._holder

    def new_control(self, entries: Mapping[str, str] | None = None) -> RunControl:
        control = load().RunOptions()
        control.log_severity_level = _LOG_FATAL_ONLY
        for key, value in {**self._run_entries, **(entries or {})}.items():
            control.add_run_config_entry(key, value)
        return control

    def run(
        self, names: Sequence[str], feeds: Mapping[str, Any], control: RunControl = None
    ) -> list[Any]:
        """Outputs as Python objects, which the runtime can make only for numpy's own dtypes."""
        return self._calls.run(names, feeds, control or self._control)  # type: ignore[no-any-return]

    def run_values(
        self,
        names: Sequence[str],
        feeds: Mapping[str, NativeValue],
        place: Place,
        control: RunControl = None,
    ) -> list[NativeValue]:
        """Outputs as the runtime's values, allocated at `place`."""
        binding = NativeBinding(self)
        binding.bind_all(feeds, dict.fromkeys(names, place))
        binding.run(control)
        # An output keeps the runtime's binding alive. That must not hold a feed, which it could
        # free after the session whose allocator made it.
        binding.clear_inputs()
        return list(binding.outputs().values())

    def shrink(self, arenas: Sequence[Place]) -> None:
        # Arenas shrink only at the end of a run, so start one that stops before its first node.
        listed = ";".join(f"{place.kind}:{place.device_id}" for place in arenas)
        control = self.new_control({_SHRINK_KEY: listed})
        control.terminate = True
        with suppress(load().capi._pybind_state.Fail):
            self.run([name for name, _, _ in self.outputs], {}, control)
        release_free_memory()

    def free_through(self, defer: Callable[[Callable[[], object]], None]) -> None:
        """Once nothing uses the session, give `defer` a function that frees it."""
        holder = self._open_holder()
        last = lifecycle.leaked_after_fork(_Guarded(holder.core, self.lock, self.guard))
        weakref.finalize(holder, defer, lambda: vars(last).clear()).atexit = False

    def metadata(self) -> dict[str, str]:
        holder = self._open_holder()
        core = holder.core
        meta = core.get_modelmeta() if hasattr(core, "get_modelmeta") else core.model_meta
        return dict(meta.custom_metadata_map)

    def ports_on_host(self) -> list[str]:
        """The inputs that the runtime reads in host memory, and the outputs that it makes there."""
        holder = self._open_holder()
        core = holder.core
        if hasattr(core, "get_input_memory_infos"):
            places = [*core.get_input_memory_infos(), *core.get_output_memory_infos()]
        else:
            places = [*core.input_meminfos, *core.output_meminfos]
        ports = zip([*self.inputs, *self.outputs], places, strict=True)
        return [name for (name, _, _), place in ports if place.name == "Cpu"]

    def check_usable(self) -> None:
        _ = self._calls.run

    def _open_holder(self) -> _Guarded:
        """What keeps the session alive, even if another thread closes it. Raises ClosedError."""
        holder = self._holder
        self.check_usable()
        assert holder is not None
        return holder

    def close(self) -> None:
        """Refuse new calls. Those under way finish, and the last of them frees the session."""
        self._calls = _Refusing("This Session is closed. Make a new one.")
        was_open, self._holder = self._holder is not None, None
        if was_open:
            release_free_memory()

    def disown(self, *, parent_had_threads: bool) -> None:
        """In a forked child, refuse calls unless it is certain that they need no lost thread."""
        if self._holder is not None and (parent_had_threads or not self._survives_fork):
            self._calls = _Refusing(
                "This Session was made before the process forked, and its threads did not come "
                "along. Make it again in the child, or start workers with 'spawn'."
            )

    def stop_other_threads(self) -> None:
        if not isinstance(self._calls, _Refusing):
            self._calls = self._holder
        self._control.terminate = True
        self._control = self.new_control()


class NativeBinding:
    """An IO binding. It holds its session and its values, which the runtime's does not."""

    def __init__(self, session: NativeSession) -> None:
        holder = session._open_holder()
        # Attributes are freed in this order, and the binding points into all that follow.
        if isinstance(holder.core, session_class()):
            self._argument = holder.core.io_binding()
        else:
            self._argument = load().capi._pybind_state.SessionIOBinding(holder.core)
        # The C class is quicker than the public one, and can name any device.
        self._binding = getattr(self._argument, "_iobinding", self._argument)
        self._inputs: dict[str, NativeValue] = {}
        self._outputs: dict[str, NativeValue | Place] = {}
        self._holder = holder
        self._session = session
        self._upload = session.new_uploader and session.new_uploader()
        self._lock, self._guard = session.lock, session.guard
        self._lock.guard_release(self)

    def bind_all(
        self, inputs: Mapping[str, NativeValue], targets: Mapping[str, NativeValue | Place]
    ) -> None:
        """Bind values to be read, and values to be written or places to allocate them in.

        An input that is not where its consumer runs is copied there now, so off the CPU each
        input is bound again even if it is bound already.
        """
        binding, may_skip = self._binding, self._session.only_on_cpu
        if self._upload:
            inputs = {name: self._upload(name, value) for name, value in inputs.items()}
        with self._lock, self._guard:
            for name, value in inputs.items():
                if not may_skip or self._inputs.get(name) is not value:
                    binding.bind_ortvalue_input(name, value._ortvalue)
                    self._inputs[name] = value
            for name, target in targets.items():
                if isinstance(target, Place):
                    binding.bind_output(name, values.native_device(target))
                elif self._outputs.get(name) is not target:
                    binding.bind_ortvalue_output(name, target._ortvalue)
                self._outputs[name] = target

    def clear_inputs(self) -> None:
        with self._lock, self._guard:
            self._binding.clear_binding_inputs()
        self._inputs.clear()

    def run(self, control: RunControl = None) -> None:
        session = self._session
        session._calls.run_with_iobinding(self._argument, control or session._control)

    def run_on_arrays(
        self, feeds: Mapping[str, Any], control: RunControl = None, *, keep_others: bool = False
    ) -> None:
        """Bind arrays of numpy's own dtypes for one run. Only for a session that needs no lock.

        With `keep_others`, the other inputs stay bound, and the next run must replace these.
        """
        for name, array in feeds.items():
            self._binding.bind_input(name, array)
        self.run(control)
        if not keep_others:
            self._binding.clear_binding_inputs()

    def outputs(self) -> dict[str, NativeValue]:
        """What the last run, which must have succeeded, allocated. An empty optional is None."""
        allocated = {}
        with self._lock, self._guard:
            for index, (name, target) in enumerate(self._outputs.items()):
                if isinstance(target, Place):
                    value = allocated[name] = values.bound_output(self._binding, index)
                    if target != Place():  # a device's allocator may die with its session
                        values.keep_alive(self._lock.guard_release(value), self._holder)
        return allocated


def record_placement(settings: Any) -> None:
    key = "session.record_ep_graph_assignment_info"
    if config_entry(settings, key) is None:  # setting it twice would print a warning
        settings.add_session_config_entry(key, "1")


def nodes_on_cpu(session: Any) -> list[tuple[str, str]]:
    """The type and name of each, in an InferenceSession whose settings had `record_placement`."""
    parts = session.get_provider_graph_assignment_info()
    nodes = (n for part in parts if part.ep_name == CPU_RUNTIME_NAME for n in part.get_nodes())
    return [(node.op_type, _name_of(node)) for node in nodes if _is_the_models(node)]


def _is_the_models(node: Any) -> bool:
    """A guard does none of the model's work, and must fail on the host."""
    return GUARD_MARK not in _name_of(node)


def _name_of(node: Any) -> str:
    try:
        return str(node.name)
    except UnicodeDecodeError as error:
        return message_of(error)


def _describe(argument: Any) -> tuple[str, str, list[int | str | None]]:
    return argument.name, argument.type, argument.shape


class _Guarded:
    """A session whose every call is made under its lock, and never by a daemon thread at exit."""

    def __init__(self, core: Any, lock: DeviceLock, guard: AbstractContextManager[Any]) -> None:
        self.core = core
        # Entering the lock a second time, in C, is quicker than entering NO_LOCK in Python.
        self._lock, self._guard = lock, lock if guard is NO_LOCK else guard

    def run(self, *arguments: Any, method: str = "run") -> Any:
        try:
            with self._lock, self._guard:
                lifecycle.end_thread_if_exiting()
                return getattr(self.core, method)(*arguments)
        finally:
            self._lock.sweep()

    def run_with_iobinding(self, *arguments: Any) -> None:
        self.run(*arguments, method="run_with_iobinding")


class _Refusing:
    """Stands in for a session that cannot be used, so that runs need no check of their own."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError(self._reason)
