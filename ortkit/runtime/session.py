"""The runtime's session and IO binding, safe to close, to fork over and to exit under.

Every native call that releases the GIL is made from this module, which is how the exit handler
knows when they have all returned.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn, TypeAlias

from ortkit.errors import ClosedError
from ortkit.runtime import values
from ortkit.runtime.loader import CPU_RUNTIME_NAME, load
from ortkit.runtime.values import NativeValue, Place

RunControl: TypeAlias = Any
"""An onnxruntime.RunOptions. Setting its `terminate` stops the runs that were given it."""

_LOG_FATAL_ONLY = 4  # failures arrive as exceptions; the runtime need not print them too
_live: weakref.WeakSet[NativeSession] = weakref.WeakSet()
_exiting_thread: int | None = None


class NativeSession:
    """One loaded model. Failures of its runs arrive as the runtime's own exceptions."""

    def __init__(
        self,
        model: str | bytes,
        session_options: Any,
        providers: Sequence[tuple[str, Mapping[str, str]]] | None,
        lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        """`providers` is None if they are already on `session_options`. `lock` guards each call."""
        end_thread_if_exiting()
        session_options.log_severity_level = _LOG_FATAL_ONLY
        session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self.lock = lock or nullcontext()
        with self.lock:
            session = load().InferenceSession(model, session_options, providers, enable_fallback=0)
        self.providers: list[str] = session.get_providers()
        self.inputs = [_describe(argument) for argument in session.get_inputs()]
        self.outputs = [_describe(argument) for argument in session.get_outputs()]
        self.overridable = [_describe(item) for item in session.get_overridable_initializers()]
        self.placement: Counter[str] = Counter()
        for subgraph in session.get_provider_graph_assignment_info():
            self.placement[subgraph.ep_name] += len(subgraph.get_nodes())

        self.only_on_cpu = self.providers == [CPU_RUNTIME_NAME]
        self._survives_fork = self.only_on_cpu and (
            session_options.intra_op_num_threads == session_options.inter_op_num_threads == 1
        )
        # The C class takes the same calls as the public one, in half the time.
        self._core = getattr(session, "_sess", session)
        self._calls: Any = self._core if lock is None else _Guarded(self._core, lambda: lock)
        self._control = new_control()
        _live.add(self)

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
        fetched = values.to_vector(())
        self._calls.run_with_ortvaluevector(
            control or self._control,
            list(feeds),
            values.to_vector(list(feeds.values())),
            names,
            fetched,
            [values.native_device(place)] * len(names),
        )
        return values.from_vector(fetched)

    def shrink(self, arenas: Sequence[Place]) -> None:
        # Arenas shrink only at the end of a run, so start one that stops before its first node.
        control = new_control(
            {
                "memory.enable_memory_arena_shrinkage": ";".join(
                    f"{place.kind}:{place.device_id}" for place in arenas
                )
            }
        )
        control.terminate = True
        run = self._calls.run
        with suppress(load().capi._pybind_state.Fail):
            run([name for name, _, _ in self.outputs], {}, control)

    def keeper(self) -> object:
        """What a device value from this session must hold: some die with their provider."""
        return self._core

    def close(self) -> None:
        """Refuse new calls. Those under way finish, and the last of them frees the session."""
        self._calls = _Refusing("This Session is closed. Make a new one.")
        self._core = None

    def _disown(self) -> None:
        """In a forked child: never destroy the session, which would join threads that are gone."""
        if self._core is None:
            return
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._core))
        if not (self._survives_fork and _threads_at_fork == 1):
            self._calls = _Refusing(
                "This Session was made before the process forked, and its threads did not come "
                "along. Make it again in the child, or start workers with 'spawn'."
            )

    def _stop_other_threads(self) -> None:
        self._calls = _Guarded(self._calls, end_thread_if_exiting)
        self._control.terminate = True
        self._control = new_control()


class NativeBinding:
    """An IO binding. It holds its session and its values, which the runtime's does not."""

    def __init__(self, session: NativeSession, run_entries: Mapping[str, str]) -> None:
        self._session = session
        self._control = new_control(run_entries) if run_entries else None
        core = session._core
        session._calls.run  # noqa: B018 - raises if the session can no longer be used
        self._binding = load().capi._pybind_state.SessionIOBinding(core)
        self._inputs: dict[str, NativeValue] = {}
        self._outputs: dict[str, NativeValue | Place] = {}
        self._core = core

    def bind_input(self, name: str, value: NativeValue) -> None:
        """Bind a value. One that is not where its consumer runs is copied there now, once."""
        with self._session.lock:
            self._binding.bind_ortvalue_input(name, value._ortvalue)
        self._inputs[name] = value

    def bind_output(self, name: str, target: NativeValue | Place) -> None:
        """Bind a value to be written, or a place where the next run is to allocate one."""
        if isinstance(target, Place):
            self._binding.bind_output(name, values.native_device(target))
        else:
            self._binding.bind_ortvalue_output(name, target._ortvalue)
        self._outputs[name] = target

    def clear_inputs(self) -> None:
        self._binding.clear_binding_inputs()
        self._inputs.clear()

    def run(self, control: RunControl = None) -> None:
        session = self._session
        control = control or self._control or session._control
        session._calls.run_with_iobinding(self._binding, control)

    def outputs(self) -> dict[str, NativeValue]:
        """What the last run produced. Call it only after a run that succeeded."""
        fetched = values.from_vector(self._binding.get_outputs())
        return dict(zip(self._outputs, fetched, strict=True))

    def __del__(self) -> None:
        # The native binding must go before the session that it points into.
        self._binding = None


def new_control(entries: Mapping[str, str] | None = None) -> RunControl:
    control = load().RunOptions()
    control.log_severity_level = _LOG_FATAL_ONLY
    for key, value in (entries or {}).items():
        control.add_run_config_entry(key, value)
    return control


def end_thread_if_exiting() -> AbstractContextManager[None]:
    """Quietly end a daemon thread that would be in native code when the interpreter stops."""
    if _exiting_thread not in (None, threading.get_ident()):
        raise SystemExit
    return nullcontext()


def _describe(argument: Any) -> tuple[str, str, list[int | str | None]]:
    return argument.name, argument.type, argument.shape


class _Guarded:
    """A session whose every call is made inside a guard."""

    def __init__(self, calls: Any, guard: Callable[[], AbstractContextManager[Any]]) -> None:
        self._calls = calls
        self._guard = guard

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._calls, name)

        def guarded(*arguments: Any) -> Any:
            with self._guard():
                return method(*arguments)

        return guarded


class _Refusing:
    """Stands in for a session that cannot be used, so that runs need no check of their own."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError(self._reason)


_threads_at_fork = 0


def _before_fork() -> None:
    global _threads_at_fork
    _threads_at_fork = len(sys._current_frames())


def _after_fork_in_child() -> None:
    for session in list(_live):
        session._disown()


@atexit.register
def _leave_native_code() -> None:
    """A daemon thread that comes back from a run during finalisation aborts the process."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    for session in list(_live):
        session._stop_other_threads()
    while any(
        thread != _exiting_thread and frame.f_globals is globals()
        for thread, frame in sys._current_frames().items()
    ):
        time.sleep(0.002)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
