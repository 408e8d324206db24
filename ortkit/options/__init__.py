"""Options and Batching: how to run a model, as plain data, and its TOML form."""

from __future__ import annotations

import copy
import dataclasses
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np

from ortkit._util.text import printable, suggest
from ortkit.errors import OptionsError

MOST_THREADS = 512
MOST_WORKERS = 256
_LARGEST_INT = 2**63 - 1


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How a pool merges waiting requests into one run. docs/serving.md describes each field."""

    max_batch: int = 8
    max_delay_ms: float = 2.0
    pad: Mapping[str, int | float | str] = field(default_factory=dict)
    verify: bool = True
    tolerance: float = 1e-4
    buckets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    split: bool = False

    def __post_init__(self) -> None:
        for name, check in _BATCHING_CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a model. docs/options.md describes each field."""

    provider: str | Sequence[str] = "auto"
    intra_threads: int | None = None
    inter_threads: int | None = None
    spin: bool | None = None
    mem_arena: bool = True
    arena_limit: int | None = None
    arena_extend: Literal["power_of_two", "exact"] | None = None
    pinned: bool = False
    map_weights: bool = False
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    fuse: bool = False
    dims: Mapping[str, int] = field(default_factory=dict)
    dim_ranges: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    cpu_fallback: bool = True
    cpu_nodes: Sequence[str] = ()
    provider_options: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    runtime_config: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    op_libraries: Sequence[str | os.PathLike[str]] = ()
    inner_outputs: Sequence[str] = ()
    capture_graph: bool | Literal["all"] = False
    pool_size: int = 1
    devices: Sequence[str] | None = None
    queue_size: int = 1024
    overload: Literal["wait", "error"] = "wait"
    batching: Batching | None = None

    def __post_init__(self) -> None:
        self._set({name: getattr(self, name) for name in _CHECKS})

    def _set(self, values: Mapping[str, Any]) -> None:
        """Check these fields and store them, on an object that nobody else has yet."""
        for name, value in values.items():
            if name not in _CHECKS:
                raise OptionsError(f"There is no option {name!r}. {suggest(name, _CHECKS)}")
            is_unset = value is None and name in _MAY_BE_NONE
            object.__setattr__(self, name, None if is_unset else _CHECKS[name](name, value))
        for name, (least, _, most) in self.dim_ranges.items():
            if not least <= self.dims.get(name, least) <= most:
                raise OptionsError(
                    f"dims fixes {name!r} at {self.dims[name]}, and dim_ranges allows {least} to "
                    f"{most}. Leave it out of one."
                )

    def replace(self, /, **changes: Any) -> Options:
        """A copy with some fields changed. OptionsError if a name or a value is not valid."""
        changed = copy.copy(self)
        Options._set(changed, changes)
        return changed

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Options:
        """Read a TOML file, or raise OptionsError. Fields left out keep their defaults."""
        from ortkit.options.file import read_fields

        fields = read_fields(path)
        try:
            return cls().replace(**fields)
        except OptionsError as error:
            raise OptionsError(f"{printable(os.fspath(path))}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file, atomically. TOML has no None, so such fields are left out."""
        from ortkit.options.file import write_fields

        table = {name: value for name, value in vars(self).items() if value is not None}
        if self.batching:
            table["batching"] = vars(self.batching)
        write_fields(path, table)


class _Table(dict[str, Any]):
    """A dict that cannot change, so that Options can be shared and hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (dict(self),)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("Options cannot be changed in place. Use options.replace(...).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


_Check = Callable[[str, Any], Any]


def _count(most: int) -> _Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise OptionsError(f"{name} must be a whole number, not {value!r}.")
        if not 1 <= value <= most:
            allowed = "at least 1" if most == _LARGEST_INT and value < 1 else f"from 1 to {most}"
            raise OptionsError(f"{name} must be {allowed}, not {value}.")
        return operator.index(value)

    return check


def _amount(name: str, value: Any) -> float:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if isinstance(value, bool) or not is_number or not 0 <= value <= _LARGEST_INT:
        raise OptionsError(f"{name} must be a finite number from 0, not {value!r}.")
    return float(value)


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise OptionsError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def _capture_mode(name: str, value: Any) -> bool | str:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not (isinstance(value, str) and value.lower() == "all"):
        raise OptionsError(f'{name} must be true, false or "all", not {value!r}.')
    return "all"


def _one_of(*choices: str) -> _Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise OptionsError(f"{name} cannot be {value!r}. {suggest(value, choices)}")
        return value.lower()

    return check


def _table_of(check_value: _Check) -> _Check:
    def check(name: str, value: Any) -> _Table:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise OptionsError(f"{name} must map names to values, not be {value!r}.")
        return _Table({key: check_value(f"{name}[{key!r}]", item) for key, item in value.items()})

    return check


def _scalar(name: str, value: Any) -> str | int | float:
    if not isinstance(value, str | int | float):
        raise OptionsError(f"{name} must be text, a number, true or false, not {value!r}.")
    return value


def _dim_range(name: str, value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, list | tuple) else ()
    whole = all(isinstance(s, int | np.integer) and not isinstance(s, bool) for s in sizes)
    if not (whole and len(sizes) == 3 and 0 <= sizes[0] <= sizes[1] <= sizes[2] <= _LARGEST_INT):
        raise OptionsError(
            f"{name} must be three whole numbers in order: the least, the usual and the most, "
            f"such as (1, 128, 512). It is {value!r}."
        )
    return tuple(map(operator.index, sizes))


def _entries(name: str, value: Any) -> Any:
    """The runtime's keys hold dots, which TOML reads as nested tables unless they are quoted."""

    def flatten(table: Mapping[Any, Any], prefix: str) -> Iterator[tuple[Any, Any]]:
        for key, item in table.items():
            if isinstance(item, Mapping):
                yield from flatten(item, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}" if prefix else key, item

    flat = dict(flatten(value, "")) if isinstance(value, Mapping) else value
    return _table_of(_scalar)(name, flat)


def _fill(name: str, value: Any) -> str | int | float:
    fill = _scalar(name, value.item() if isinstance(value, np.generic) else value)
    if isinstance(fill, float) and math.isnan(fill):
        raise OptionsError(f"{name} cannot be NaN, which would spread through any mask. Try 0.")
    return fill


def _buckets(name: str, value: Any) -> tuple[int, ...]:
    sizes = value.tolist() if isinstance(value, np.ndarray) else value
    if not (isinstance(sizes, list | tuple | range | Set) and sizes):
        raise OptionsError(f"{name} must be a list of sizes, such as [16, 32, 64], not {value!r}.")
    return tuple(sorted({_count(_LARGEST_INT)(f"Each of {name}", size) for size in sizes}))


def _batching(name: str, value: Any) -> Batching:
    if isinstance(value, Batching):
        return value
    if not isinstance(value, Mapping):
        raise OptionsError(f"{name} must be an ortkit.Batching or None, not {value!r}.")
    for key in value:
        if key not in _BATCHING_CHECKS:
            raise OptionsError(f"{name} has no field {key!r}. {suggest(key, _BATCHING_CHECKS)}")
    return Batching(**value)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    texts = tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items)
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise OptionsError(f"{name} must be a name or a list of names, not {value!r}.")
    return texts


def _device_names(name: str, value: Any) -> tuple[str, ...]:
    names = _texts(name, value.split(",") if isinstance(value, str) else value)
    if not names:
        raise OptionsError(f"{name} is empty. Name at least one, such as 'cpu'.")
    return tuple(text.strip().lower() for text in names)


def _provider(name: str, value: Any) -> str | tuple[str, ...]:
    names = _device_names(name, value)
    return names[0] if isinstance(value, str) and len(names) == 1 else names


_CHECKS: dict[str, _Check] = {
    "provider": _provider,
    "intra_threads": _count(MOST_THREADS),
    "inter_threads": _count(MOST_THREADS),
    "spin": _switch,
    "mem_arena": _switch,
    "arena_limit": _count(_LARGEST_INT),
    "arena_extend": _one_of("power_of_two", "exact"),
    "pinned": _switch,
    "map_weights": _switch,
    "optimization": _one_of("none", "basic", "extended", "all"),
    "fuse": _switch,
    "dims": _table_of(_count(_LARGEST_INT)),
    "dim_ranges": _table_of(_dim_range),
    "cpu_fallback": _switch,
    "cpu_nodes": _texts,
    "provider_options": _table_of(_scalar),
    "runtime_config": _entries,
    "op_libraries": _texts,
    "inner_outputs": _texts,
    "capture_graph": _capture_mode,
    "pool_size": _count(MOST_WORKERS),
    "devices": _device_names,
    "queue_size": _count(_LARGEST_INT),
    "overload": _one_of("wait", "error"),
    "batching": _batching,
}
_MAY_BE_NONE = {each.name for each in dataclasses.fields(Options) if each.default is None}
_BATCHING_CHECKS: dict[str, _Check] = {
    "max_batch": _count(_LARGEST_INT),
    "max_delay_ms": _amount,
    "pad": _table_of(_fill),
    "verify": _switch,
    "tolerance": _amount,
    "buckets": _table_of(_buckets),
    "split": _switch,
}
DEFAULTS = Options()
