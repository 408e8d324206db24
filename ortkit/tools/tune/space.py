"""What is worth trying: each provider's devices, and the changes to the best Options so far."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import psutil

from ortkit._util.json_values import plain
from ortkit._util.machine import usable_cores
from ortkit._util.workers import TaskFailed
from ortkit.device import provider_of
from ortkit.device.selection import AUTO
from ortkit.engine import Engine, parts_of
from ortkit.errors import ProviderError
from ortkit.options import MOST_THREADS, MOST_WORKERS, Batching, Options
from ortkit.plugin.records import TuningChoice, Unavailable
from ortkit.plugin.registry import Registry
from ortkit.report.wording import format_options
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.worker_tasks import Reference

Change: TypeAlias = Mapping[str, Any]
"""Fields of Options."""

# What is set for one device means nothing, or something else, on another.
_OF_THE_DEVICE = (
    "provider_options",
    "pinned",
    "arena_limit",
    "arena_extend",
    "capture_graph",
    "devices",
)
_OF_THE_ARITHMETIC = ("provider", "provider_options", "fuse", "optimization")
_MAX_BATCHES = (16, 4, 32, 64)
_DELAYS_MS = (0.0, 8.0)


@dataclass(frozen=True)
class DeviceKind:
    devices: list[str]
    """Devices of one make. Only the first is searched alone."""
    choices: Sequence[TuningChoice]
    compiles: bool = False
    """Whether its provider's own SDK runs the graph, so that the runtime's settings do nothing."""


def providers_to_search(default: Options) -> dict[str, bool]:
    """Each provider, and whether the user named it."""
    listed = [default.provider] if isinstance(default.provider, str) else default.provider
    named = dict.fromkeys(default.devices or (name for name in listed if name != AUTO), True)
    if AUTO not in listed or default.devices:
        return named
    return dict.fromkeys(Registry({}).names(), False) | named


def find_device_kinds(name: str, *, named: bool) -> list[DeviceKind]:
    """For a worker, as a probe may crash.

    Raises TaskFailed. Its status is "absent" for a provider that nobody installed or named.
    """
    engine = Engine()
    selector = parts_of(engine).selector
    try:
        first = selector.named(name, hardware_only=not named)
    except ProviderError as error:
        status = "failed" if named or selector.is_installed(name) else "absent"
        raise TaskFailed(status, str(error)) from None
    provider = provider_of(first)
    infos = [first.info] if ":" in name else provider.probe()
    assert not isinstance(infos, Unavailable)
    kinds: dict[str, DeviceKind] = {}
    for info in infos:
        if info is first.info or not info.software:
            kind = DeviceKind([], provider.tuning_choices(info.device_id), provider.compiles)
            device = engine.device(f"{provider.name}:{info.device_id}")
            kinds.setdefault(info.name, kind).devices.append(device.name)
    return list(kinds.values())


def alters_arithmetic(options: Options, default: Options) -> bool:
    """Whether it may compute in another way, and not just at another time or on other threads."""
    return any(getattr(options, name) != getattr(default, name) for name in _OF_THE_ARITHMETIC)


@dataclass(frozen=True)
class Space:
    goal: Goal
    reference: Reference
    kinds: Sequence[DeviceKind]
    callers: int

    def neighbours(self, best: Options) -> Iterator[tuple[Change, Options]]:
        """Each change that makes a difference, with the Options that it gives."""
        for change in self._changes(best):
            options = _apply(change, best)
            if options != best and self._can_be_checked(options, best):
                yield change, options

    def _changes(self, best: Options) -> Iterator[Change]:
        """The most promising first."""
        yield from self._devices(best)
        yield from self._pools(best)
        yield {"fuse": not best.fuse}
        yield from self._batching(best)
        yield from self._provider_choices(best)
        yield from self._fixed_dims(best)
        yield from _thread_counts(best)
        if any(kind.compiles and best.provider in kind.devices for kind in self.kinds):
            return
        yield {"spin": best.spin is False}
        yield from ({"optimization": level} for level in ("extended", "basic", "all"))
        yield {"mem_arena": not best.mem_arena}
        if usable_cores() > best.pool_size:
            yield {"inter_threads": 1 if best.inter_threads != 1 else 2, "intra_threads": None}

    def _can_be_checked(self, options: Options, best: Options) -> bool:
        """Random outputs cannot show that another way to compute them is right."""
        return not self.reference.random or not (
            alters_arithmetic(options, best) or options.batching != best.batching
        )

    def _devices(self, best: Options) -> Iterator[Change]:
        for kind in self.kinds:
            if best.provider not in kind.devices:
                yield {"provider": kind.devices[0]}
            elif 1 < len(kind.devices) <= self.callers and not best.devices:
                yield {"devices": kind.devices, "intra_threads": None}

    def _pools(self, best: Options) -> Iterator[Change]:
        cores, fewest = usable_cores(), len(best.devices or [best.provider])
        for size in dict.fromkeys((cores, cores // 2, 2 * fewest, 4 * fewest, fewest)):
            size = min(size, self.callers, MOST_WORKERS)
            if fewest <= size <= max(cores, 2 * fewest) and size != best.pool_size:
                yield {"pool_size": size, "intra_threads": None}

    def _batching(self, best: Options) -> Iterator[Change]:
        share = self.callers // best.pool_size  # no worker can gather more
        batch_dims = self.reference.batch_dims
        if batching := best.batching:
            for size in _MAX_BATCHES:
                if size <= share:
                    yield {"batching": replace(batching, max_batch=size)}
            yield from ({"batching": replace(batching, max_delay_ms=ms)} for ms in _DELAYS_MS)
            yield {"batching": None}
        elif share > 1 and self.reference.can_batch and not batch_dims & best.dims.keys():
            sizes = self.reference.sizes(self.reference.requests)
            pad = {dim: 0 for dim in sizes if len(sizes[dim]) > 1 and dim not in batch_dims}
            yield {"batching": Batching(pad=pad)}
            yield {"batching": Batching()}

    def _provider_choices(self, best: Options) -> Iterator[Change]:
        for kind in self.kinds:
            for choice in kind.choices if best.provider in kind.devices else ():
                allowed = self.goal.lower_precision or not choice.lowers_precision
                if allowed and (self.goal.fix_dims or "dims" not in choice.changes):
                    yield choice.changes

    def _fixed_dims(self, best: Options) -> Iterator[Change]:
        free = self.reference.batch_dims if best.batching else frozenset()
        steady = {
            dim: min(sizes)
            for dim, sizes in self.reference.sizes(self.reference.requests).items()
            if len(sizes) == 1 and min(sizes) > 0 and dim not in free
        }
        if self.goal.fix_dims and steady:
            yield {"dims": {**best.dims, **steady}}


def _thread_counts(best: Options) -> Iterator[Change]:
    cores = usable_cores() // best.pool_size
    physical = min(cores, psutil.cpu_count(logical=False) or cores)
    for count in sorted({cores, physical, cores // 2, cores // 4, 1} - {0}, reverse=True):
        yield {"intra_threads": min(count, MOST_THREADS)}


def _apply(change: Change, best: Options) -> Options:
    if "provider" in change:
        best = best.replace(**{name: getattr(Options(), name) for name in _OF_THE_DEVICE})
    return TuningChoice(change).applied_to(best)


def describe_difference(options: Options, base: Options) -> str:
    changed = {name: value for name, value in vars(options).items() if value != vars(base)[name]}
    if changed.get("batching") and base.batching:
        before, after = vars(base.batching), vars(changed.pop("batching"))
        changed |= {name: value for name, value in after.items() if value != before[name]}
    return describe_change(changed)


def describe_change(change: Change) -> str:
    """In the words of an Options file."""
    words: dict[str, object] = {}
    for name, value in change.items():
        if name == "batching":
            words |= _batching_words(value)
        elif name == "provider_options":
            words |= value
        elif name == "devices" and value:
            words[name] = ",".join(value)
        elif value is not None:
            words[name] = value
    return format_options(words)


def _batching_words(batching: Batching | None) -> dict[str, object]:
    if batching is None:
        return {"batching": False}
    usual = plain(Batching())
    unusual = {name: value for name, value in plain(batching).items() if value != usual[name]}
    return {"max_batch": batching.max_batch, **unusual}
