"""A model loaded on a device, and the runs that return new outputs."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Any, NoReturn, Protocol

from numpy import ndarray

from ortkit import runtime
from ortkit.device import Tensor
from ortkit.errors import ClosedError, OrtkitError, RunError
from ortkit.lazy_model import NO_MODEL, Model
from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import HOST_MEMORY
from ortkit.model.survey import Survey
from ortkit.runtime import NO_LOCK, DeviceLock, NativeSession, NativeValue, Place, RunControl
from ortkit.session.buffer_cache import BufferCache, Uploader
from ortkit.session.feeds import Checked, FeedReader, Feeds
from ortkit.session.inferred_shapes import InferredShapes
from ortkit.session.limits import FeedLimits
from ortkit.session.plan import LoadPlan
from ortkit.session.signature import Signature, is_beyond_numpy, is_numeric_tensor

_MOST_SHAPES_COUNTED = 4096

PYTHON = "python"
"""What stands for a provider's name where a Python kernel runs a node."""

# An output that the runtime allocated keeps its whole arena alive, so it is copied out whenever
# that is cheap: when it is small, or all of them together are small beside the run's time.
_ALWAYS_COPIED_BYTES = 16 * 1024
_COPIED_BYTES_PER_SECOND = 50e6


class PlainRuns:
    """Counts the runs that are not replayed, as those can overwrite memory that a graph reads."""

    def __init__(self) -> None:
        self.epoch = 0
        """Changes when every captured graph is due for another check."""
        self._counts: Counter[Hashable] = Counter()

    def count(self, shapes: Hashable = None) -> int:
        """Note a run. Returns how many there have been of these shapes."""
        if len(self._counts) >= _MOST_SHAPES_COUNTED:
            self._counts.clear()
        count = self._counts[shapes] = self._counts[shapes] + 1
        # Checking after every plain run would make mixed traffic slower than no replay at all.
        self.epoch += count.bit_count() == 1
        return count


class Runner(Protocol):
    """LoadedModel is the plain one, and StagedModel runs pieces. The others wrap those.

    Any number of threads may call one. Every failure is an OrtkitError.
    """

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        """Outputs on the host, which are the caller's. `control` lets another thread stop it."""

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        """Outputs as Tensors on the device."""


class LoadedModel:
    """What a Session shares with its bindings and scratchpads."""

    binds = True
    """Whether the runtime can write outputs straight into given buffers."""

    def __init__(
        self,
        native: NativeSession,
        signature: Signature,
        plan: LoadPlan,
        form: Model,
        found: Survey,
        internal: Collection[str] = (),
    ) -> None:
        """`form` is the plan's model, its fused form or a piece of it. `found` is its survey."""
        # The plan itself is not kept, as it may hold the model's bytes.
        self.native = native
        self.signature = signature
        self.original = plan.model
        """The whole model, as the caller gave it."""
        self.inferred = InferredShapes(plan.model, signature)
        self.device, self.device_id = plan.device, plan.device.info.device_id
        self.options, self.config, self.unapplied = plan.options, plan.config, plan.unapplied
        self.stream = plan.config.stream
        self.provider = plan.provider.prebound()
        providers = [*(link.provider for link in plan.links), plan.provider]
        self.provider_names = {each.info.runtime_name: each.name for each in providers}
        """What users call each provider that may take nodes, by the runtime's name for it."""
        self.plain_runs = PlainRuns()
        self.reader = FeedReader(signature, plan.device, self.provider, self.stream)
        copy = partial(self.provider.copy, stream=self.stream)
        self.limits = FeedLimits(form, native, signature, found.fewest_positions, copy, internal)
        self._has_limits = self.limits.is_needed

        if native.lock is NO_LOCK and self.binds and not plan.device.memory_info.host_readable:
            numeric = {name for name, spec in signature.feedable.items() if is_numeric_tensor(spec)}
            on_device = numeric.difference(native.ports_on_host(), signature.passed_through)
            native.new_uploader = partial(Uploader, self.provider, self.device_id, on_device)
        if plan.config.free_later:
            native.free_through(plan.config.free_later)
        self._arena_is_lent = False
        self._numpy_outputs = not any(map(is_beyond_numpy, signature.outputs.values()))

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        """The hot path: each call and attribute here shows in benchmarks/overhead.py."""
        signature = self.signature
        names = signature.output_names if outputs is None else signature.select(outputs)
        started = perf_counter()
        if self._numpy_outputs and signature.is_plain(feeds):
            try:
                if self._has_limits:
                    self.limits.check(feeds)
                results = self.native.run(names, feeds, control)
            except Exception as error:
                # Reading the feeds raises if one of their shapes was the trouble.
                self.fail(error, self.reader.read(feeds))
        else:
            checked = self.reader.read(feeds)  # held to the end, as results may point into it
            results = self._run_checked(names, checked, control)
        owned, keeps_large = {}, None
        for name, result in zip(names, results):  # noqa: B905 - strict would slow every call
            if type(result) is not ndarray:
                result = _owned_items(result)
            elif result.nbytes <= _ALWAYS_COPIED_BYTES or name in signature.passed_through:
                result = result.copy()
            else:
                if keeps_large is None:
                    keeps_large = _is_costly_to_copy(results, perf_counter() - started)
                    self._arena_is_lent |= keeps_large
                if not keeps_large:
                    result = result.copy()
            owned[name] = result
        return owned

    def run_tensors(
        self, feeds: Feeds, outputs: Iterable[str] | None, staging: BufferCache | None = None
    ) -> dict[str, Any]:
        names, memory = self.signature.select(outputs), self.device.memory_info
        are_numeric = (is_numeric_tensor(self.signature.outputs[name]) for name in names)
        if memory.host_readable or not (self.binds and all(are_numeric)):
            return {name: self._as_tensors(item) for name, item in self.run(feeds, names).items()}
        checked = self.reader.read(feeds)
        self.limits.check(checked)
        if staging is not None:
            checked = staging.stage(checked)
        with self.exclusive():
            try:
                fetched = self._run_values(names, checked, memory.place)
            except Exception as error:
                self.fail(error, checked)
            return {
                name: Tensor(self.device, self._to_keep(name, value, checked))
                for name, value in zip(names, fetched, strict=True)
            }

    @property
    def pieces(self) -> list[NativeSession]:
        """The runtime's sessions that do the work, in the order in which they run."""
        return [self.native]

    def close(self) -> None:
        # A result that was left in the arena should not keep all the rest of it alive.
        if self._arena_is_lent and self.config.mem_arena:
            with suppress(ClosedError):
                self.native.shrink([Place()])
        self.native.close()
        self.limits.close()
        self.original, self.inferred = NO_MODEL, InferredShapes(NO_MODEL, self.signature)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The collector must never wait for a lock.
        if not is_finalizing() and self.native.unguarded:
            with suppress(SystemExit):
                self.close()

    def exclusive(self) -> DeviceLock:
        """To hold while a run has inputs or outputs in memory that a captured graph writes."""
        return self.native.lock if self.options.capture_graph else NO_LOCK

    def fail(self, error: Exception, feeds: Mapping[str, Checked]) -> NoReturn:
        """Raise the OrtkitError for a run that did not finish."""
        runtime.end_thread_if_exiting()
        if isinstance(error, OrtkitError):
            raise error
        self.limits.explain(feeds, error)
        raise RunError(f"The model failed {_as_clause(runtime.explain(error))}.") from error

    def wait_for(self, buffers: Sequence[Buffer]) -> None:
        if not self.device.memory_info.host_readable:
            self.provider.wait_for(self.device_id, buffers, self.stream)

    def capturing(self) -> AbstractContextManager[Any]:
        """To hold, inside `exclusive`, around a run that may capture a graph."""
        return (self.config.capture_guard or nullcontext)()

    def new_buffer_cache(self) -> BufferCache:
        return BufferCache(self.provider, self.device_id, pinned=self.options.pinned)

    def _to_keep(self, name: str, value: NativeValue, feeds: Mapping[str, Checked]) -> Buffer:
        """A device output in memory that is the caller's alone."""
        output = Buffer.from_value(value, self.device.memory_info)
        if name in self.signature.passed_through or self.options.capture_graph:
            feed = feeds.get(name)
            source = feed if isinstance(feed, Buffer) else output
            return self.provider.duplicate(self.device_id, source, self.stream)
        return self.provider.adopt_output(self.device_id, output)

    def _run_checked(
        self, names: Sequence[str], checked: Mapping[str, Checked], control: RunControl
    ) -> list[Any]:
        outputs = self.signature.outputs
        self.limits.check(checked)
        try:
            if self._numpy_outputs or not any(is_beyond_numpy(outputs[name]) for name in names):
                feeds = {name: _native_feed(value) for name, value in checked.items()}
                return self.native.run(names, feeds, control)
            with self.exclusive():
                return list(map(_from_value, self._run_values(names, checked, Place(), control)))
        except Exception as error:
            self.fail(error, checked)

    def _run_values(
        self,
        names: Sequence[str],
        checked: Mapping[str, Checked],
        place: Place,
        control: RunControl = None,
    ) -> list[NativeValue]:
        feeds = {}
        for name, value in checked.items():
            if isinstance(value, Buffer) and value.dtype.kind != "O":
                feeds[name] = value.value
            else:
                from ortkit.runtime import bridge

                plain = value.read() if isinstance(value, Buffer) else value
                feeds[name] = bridge.to_value(plain, self.signature.type_names[name])
        return self.native.run_values(names, feeds, place, control)

    def _as_tensors(self, result: Any) -> Any:
        """Arrays as Tensors: numbers on the device, and strings on the host."""
        if isinstance(result, list):
            return [self._as_tensors(item) for item in result]
        if not isinstance(result, ndarray):
            return result
        if result.dtype.kind == "O":
            return Tensor(self.device, Buffer.from_array(result))
        return Tensor(self.device, self.provider.import_host(self.device_id, result))


def _is_costly_to_copy(results: Sequence[Any], run_seconds: float) -> bool:
    nbytes = sum([result.nbytes for result in results if type(result) is ndarray])
    return bool(nbytes > run_seconds * _COPIED_BYTES_PER_SECOND)


def _native_feed(value: Checked) -> Any:
    if not isinstance(value, Buffer):
        return value
    return value.storage if value.storage is not None and value.element.in_numpy else value.value


def _from_value(value: NativeValue) -> Any:
    if value is None:
        return None
    if value.is_tensor() and value.data_type() != "tensor(string)":
        return Buffer.from_value(value, HOST_MEMORY).read()
    from ortkit.runtime import bridge

    return bridge.from_value(value)


def _owned_items(result: Any) -> Any:
    """A sequence's arrays can be the very ones that were fed."""
    if isinstance(result, list):
        return [item.copy() if isinstance(item, ndarray) else item for item in result]
    return result


def _as_clause(message: str) -> str:
    return message if message.startswith("while ") else f"to run: {message}"
