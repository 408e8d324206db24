"""Engine: composes providers into devices, sessions and pools."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ortkit._util.closing import Closeable
from ortkit._util.machine import usable_cores
from ortkit.device import Device, provider_of
from ortkit.device.selection import AUTO, DeviceSelector, is_named
from ortkit.errors import OptionsError
from ortkit.lazy_model import Model
from ortkit.model.source import ModelLike, ModelSource, locate
from ortkit.options import DEFAULTS, MOST_THREADS, Options
from ortkit.plugin.extensions import Extensions
from ortkit.plugin.operators import OperatorCatalog
from ortkit.plugin.registry import Registry
from ortkit.runtime import unlocked_after_fork
from ortkit.session import Session, variants
from ortkit.session.plan import NO_INSTRUMENTS, Instruments, plan_load

if TYPE_CHECKING:
    from ortkit.serving import Pool
    from ortkit.shapes import Operator, Shapes

_Child = TypeVar("_Child", bound="Session | Pool")


class Engine(Closeable):
    """Makes sessions and pools on the installed providers.

    Closing an engine closes what it made; dropping it does not.

    Args:
        providers: Provider plugins that have no entry point, by name.
        operators: Custom operators that have no entry point.

    Example:
        >>> with ortkit.Engine() as engine:
        ...     print(engine.session("model.onnx", provider="cpu").inputs["x"])
        float32 [n, 4]
    """

    def __init__(
        self,
        providers: Mapping[str, object] | None = None,
        operators: Iterable[Operator] | None = None,
    ) -> None:
        providers = {} if providers is None else providers
        if not (isinstance(providers, Mapping) and all(isinstance(key, str) for key in providers)):
            raise OptionsError(
                "providers maps names to plugins. To choose one, pass provider= to session()."
            )
        self._registry = Registry(providers)
        self._extensions = Extensions(self._registry)
        self._operators = OperatorCatalog(operators, self._extensions)
        self._selector = DeviceSelector(self._registry)
        self._children: weakref.WeakSet[Session | Pool] = weakref.WeakSet()
        self._lock = unlocked_after_fork(threading.RLock())
        self._closed = False

    def device(self, provider: str | Sequence[str] = AUTO) -> Device:
        """The device that `provider` selects: "auto", a name, "name:1", or a list to try in order.

        Raises:
            ProviderError: None of them can run here.
        """
        self._check_open()
        wanted = Options(provider=provider).provider
        return self._selector.first_that_works(wanted, lambda device, _: device)

    def session(
        self, model: ModelLike, options: Options | None = None, **overrides: Any
    ) -> Session:
        """Load a model.

        Args:
            model: A file, a folder, bytes, an onnx.ModelProto or hf://org/repo/path.
            options: How to run it.
            **overrides: Fields of Options, which win over `options`.

        Raises:
            ModelError: The model cannot be found, read or loaded.
            OptionsError: An option is not valid.
            ProviderError: The provider cannot run, load the model or honour an option.
        """
        self._check_open()
        return open_session(self, model, resolve(options, overrides))

    def pool(self, model: ModelLike, options: Options | None = None, **overrides: Any) -> Pool:
        """Load a model for `pool_size` workers. Arguments and errors are those of `session`."""
        from ortkit.serving import Pool

        self._check_open()
        options = resolve(options, overrides)
        options = options.replace(pool_size=max(options.pool_size, len(options.devices or ())))
        return self._adopt(Pool(locate(model), partial(self._open_all, options)))

    def infer_shapes(
        self,
        model: ModelLike,
        inputs: Mapping[str, Sequence[int | str | None]] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> Shapes:
        """The shape and dtype of each value, without loading the weights or running the model.

        Args:
            model: As for `session`.
            inputs: Shapes for inputs, by name.
            dims: Sizes for named dims. The rest stay symbolic.

        Raises:
            ShapeError: A shape function failed, or the shapes contradict each other.
        """
        from ortkit.shapes.graph import infer  # imports onnx

        self._check_open()
        return infer(locate(model), self._operators.with_plugins(), inputs, dims)

    def close(self) -> None:
        self._close(cancel=False)

    @property
    def closed(self) -> bool:
        return self._closed

    def __exit__(self, *exception: object) -> None:
        self._close(cancel=isinstance(exception[1], KeyboardInterrupt))

    def _close(self, *, cancel: bool) -> None:
        with self._lock:
            self._closed = True
            children = list(self._children)
        for child in children:
            if isinstance(child, Session):
                child.close()
            else:
                child.close(cancel=cancel)

    def _open_all(
        self,
        options: Options,
        source: ModelSource,
        undo: ExitStack,
        instruments: Instruments = NO_INSTRUMENTS,
    ) -> list[Session]:
        """A session for each worker. Those on one device share one, where its provider allows."""
        known = self._operators
        # Plugins are imported only for a model that may use their operators.
        operators = known.with_plugins if options.op_libraries else known.without_plugins
        if options.inner_outputs:
            from ortkit.rewrite.inner_outputs import with_inner_outputs  # imports onnx

            source = with_inner_outputs(source, options.inner_outputs, operators())
        model, sessions = Model(source, operators), []
        places: Sequence[str | Sequence[str]] = options.devices or [options.provider]
        for index, wanted in enumerate(places):
            workers = len(range(index, options.pool_size, len(places)))
            open_on = partial(self._open, model, options, workers, instruments)
            sessions.append(first := undo.enter_context(open_on(wanted)))
            is_shared = _shares_sessions(first.device, first.options)
            # Asked for as the first was, so that the others find what it compiled.
            same = wanted if is_named(wanted) else [first.device.name]
            for _ in range(workers - 1):
                sessions.append(first if is_shared else undo.enter_context(open_on(same)))
        return sessions

    def _open(
        self,
        model: Model,
        options: Options,
        workers: int,
        instruments: Instruments,
        wanted: str | Sequence[str],
    ) -> Session:
        """A session on the first provider that works, for `workers` of the pool's workers."""

        def open_on(device: Device, passed_over: Mapping[str, str]) -> Session:
            fitted = _with_threads(options, workers, _shares_sessions(device, options))
            strict = is_named(wanted)
            plan = plan_load(model, device, fitted, strict=strict, instruments=instruments)
            loaded = variants.load(plan, self._operators)
            if not loaded.native.only_on_cpu:
                from ortkit.session.fallback import check_fallback

                check_fallback(plan, loaded, cpu_is_allowed=self._selector.allows_cpu(wanted))
            return Session(loaded, passed_over)

        return self._selector.first_that_works(wanted, open_on)

    def _adopt(self, child: _Child) -> _Child:
        with self._lock:
            if self._closed:
                child.close()
                raise self._closed_error()
            self._children.add(child)
        return child


class EngineParts(NamedTuple):
    registry: Registry
    extensions: Extensions
    operators: OperatorCatalog
    selector: DeviceSelector


def parts_of(engine: Engine) -> EngineParts:
    """For ortkit's other packages. Properties would become part of the public class."""
    return EngineParts(engine._registry, engine._extensions, engine._operators, engine._selector)


def open_session(
    engine: Engine, model: ModelLike, options: Options, instruments: Instruments = NO_INSTRUMENTS
) -> Session:
    """`Engine.session`, for a caller that may watch the model through `instruments`."""
    wanted = options.devices[0] if options.devices else options.provider
    options = options.replace(provider=wanted, pool_size=1, devices=None, batching=None)
    return engine._adopt(engine._open_all(options, locate(model), ExitStack(), instruments)[0])


def resolve(options: Options | None, overrides: Mapping[str, Any]) -> Options:
    """The Options that a call's `options` and keywords add up to."""
    if not isinstance(options, Options | None):
        raise OptionsError(
            f"options must be an ortkit.Options, not {type(options).__name__}. "
            "Pass fields by name, or read a file with Options.load(path)."
        )
    options = (options or DEFAULTS).replace(**overrides)
    _check_devices_fit_provider(options)
    return options


def _check_devices_fit_provider(options: Options) -> None:
    if options.devices is None or options.provider == AUTO:
        return
    wanted = [options.provider] if isinstance(options.provider, str) else options.provider
    named, spread = (
        {name.partition(":")[0] for name in names} for names in (wanted, options.devices)
    )
    if named.isdisjoint(spread):
        raise OptionsError(
            f"provider is {options.provider!r}, and devices names only others. Leave one out."
        )


def _shares_sessions(device: Device, options: Options) -> bool:
    concurrency = provider_of(device).info.concurrency
    if concurrency == "shared" and not device.memory_info.host_readable:
        return not options.capture_graph  # a session's graphs share one stream, and take turns
    # Where one lock covers the process, a second session would only cost memory.
    return concurrency != "session"


def _with_threads(options: Options, workers: int, shared: bool) -> Options:
    """Thread counts for one session, so that the whole pool fits the usable cores."""
    sharing = workers if shared else 1
    inter = options.inter_threads or 1
    # Each caller computes too, and the callers of a session share its `intra - 1` other threads.
    cores = usable_cores() * sharing // options.pool_size
    intra = options.intra_threads or max(1, min(cores - sharing * inter + 1, MOST_THREADS))
    total = (intra + inter - 2) * (options.pool_size // sharing)
    if total > 2 * MOST_THREADS:
        raise OptionsError(
            f"This pool would start {total} threads, and the limit is {2 * MOST_THREADS}. "
            "Lower pool_size or the thread counts."
        )
    return options.replace(intra_threads=intra, inter_threads=inter)
