"""The records that hooks return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

from ortkit.options import Options

API_VERSION = 1
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")  # the finest first
_LEVELS = ("none", "basic", "extended", "all")
_INT8_FORMS = ("runtime", "qdq", None)

# Options that mean something only where a provider does the work.
_NEED_SUPPORT = {
    "arena_limit": "it has no arena whose size can be limited",
    "arena_extend": "it has no arena whose growth can be set",
    "pinned": "it has no pinned memory",
    "capture_graph": "it cannot capture graphs",
    "dim_ranges": "it does not compile for ranges of shapes",
}


@dataclass(frozen=True, kw_only=True)
class ProviderInfo:
    """What a provider is. Returning it must be quick, and must not touch a device."""

    name: str
    """Its own name, such as "xnnpack"."""
    runtime_name: str = ""
    """The runtime's name for it, such as "XnnpackExecutionProvider". A provider that runs graphs
    itself, through `ortkit_compile`, gives none."""
    api_version: int
    """The version of the hooks that it was written for: 1."""
    priority: int = 0
    """`provider="auto"` tries the highest first. The CPU has 10, so a plugin must opt in."""
    concurrency: Literal["shared", "session", "process"] = "shared"
    """Runs may overlap freely; or not within a session; or not at all, nor with copies."""
    install_hint: str = ""
    """The fix that is shown when it cannot run and gives none."""
    option_keys: Collection[str] | None = None
    """The keys allowed in `Options.provider_options`. None passes any key through."""
    memory_from: str | None = None
    """A plugin whose memory hooks serve this one too, so that the two share tensors."""
    static_shapes: bool = False
    """Whether it takes only fixed dims. `ortkit bench` and the conformance suite then fix them."""
    named_operators: Collection[str] = ()
    """Operators whose nodes its hooks refer to by name. A Session gives each such node a name,
    and takes it out of any function, before the hooks see the model."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device that a provider found."""

    device_id: int = 0
    """The number in "provider:1"."""
    name: str = ""
    """A description for people."""
    software: bool = False
    """A GPU emulated on the CPU, which `provider="auto"` passes over."""


@dataclass(frozen=True)
class Unavailable:
    """Why a provider has no device here, and what would give it one."""

    reason: str
    """What stands in the way."""
    fix: str = ""
    """What the user can do about it."""
    broken: bool = field(default=False, kw_only=True)
    """Whether the user seems to have the device, or to have installed the provider, and something
    is amiss. `provider="auto"` then warns as it passes over the provider."""

    def __str__(self) -> str:
        return f"{self.reason.rstrip('.')}. {self.fix}".strip()


@dataclass(frozen=True, kw_only=True)
class SessionConfig:
    """Options as the runtime's settings. Start from `from_options`."""

    intra_threads: int
    """Threads within an operator."""
    inter_threads: int
    """Operators that may run at once."""
    spin: bool | None = None
    """Whether idle threads spin. None lets them spin for a millisecond."""
    mem_arena: bool = True
    """Whether the host's arena is on."""
    mem_pattern: bool = True
    """Whether the runtime may plan memory for each input shape."""
    device_arena: bool = False
    """Whether the device has an arena that `Session.shrink_memory` should shrink."""
    provider_options: Mapping[str, object] = field(default_factory=dict)
    """Given to the execution provider, as text."""
    then: Sequence[str] | Mapping[str, Mapping[str, object]] = ()
    """Providers that take the nodes which this one cannot, before the CPU does. A mapping gives
    each its `provider_options`."""
    optimization: Literal["none", "basic", "extended", "all"] | None = None
    """The graph level to use while `Options.optimization` is at its default."""
    entries: Mapping[str, str] = field(default_factory=dict)
    """For SessionOptions.add_session_config_entry."""
    run_entries: Mapping[str, str] = field(default_factory=dict)
    """For RunOptions.add_run_config_entry in every run. `ortkit_binding_config` adds to them."""
    serial: bool = False
    """Whether this session's runs must take turns, whatever the provider's `concurrency`."""
    guard: AbstractContextManager[Any] | None = None
    """Held around the load and every run. It must be re-entrant, and usable from any thread."""
    capture_guard: Callable[[], AbstractContextManager[Any]] | None = None
    """Makes what is held around a run that may capture a graph, to keep other threads away."""
    capture_cuts_int64: bool = False
    """Whether `capture_graph` makes it compute on the low 32 bits of each int64. A model that
    needs the other bits then runs plainly."""
    free_later: Callable[[Callable[[], object]], None] | None = None
    """Called by a finaliser with a function that frees a dropped session, to call it when that is
    safe: in `ortkit_synchronize` at the latest. By default the finaliser frees the session."""
    stream: int | None = None
    """The stream that the session computes on, which its hooks then receive."""
    precision: Literal["float32", "tf32", "float16", "bfloat16"] = "float32"
    """The coarsest type in which it computes float32 operators. Default tolerances follow it."""
    int8: Literal["runtime", "qdq"] | None = "runtime"
    """The form of int8 that `optimize` writes for it: the runtime's own integer operators, pairs of
    QuantizeLinear and DequantizeLinear around float operators, or none."""
    symmetric_int8: bool = False
    """Whether those pairs must be signed with a zero point of 0, and leave biases in float32."""
    unapplied: Mapping[str, str] = field(default_factory=dict)
    """Fields of Options that the caller set and the provider cannot honour, each with why."""

    def __post_init__(self) -> None:
        allowed = {"optimization": (*_LEVELS, None), "precision": PRECISIONS, "int8": _INT8_FORMS}
        for name, choices in allowed.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        if not all(isinstance(name, str) for name in self.then or ()):
            raise ValueError(f"then must hold providers' names, not {self.then!r}")

    @classmethod
    def from_options(
        cls, options: Options, *, honours: Collection[str] = (), **changes: Any
    ) -> SessionConfig:
        """Map the options that mean the same on every provider.

        Args:
            options: What `ortkit_session_config` was given.
            honours: Which of `arena_limit`, `arena_extend`, `pinned`, `capture_graph` and
                `dim_ranges` the provider applies. Any other that is set is marked as unapplied.
            **changes: Fields to set instead. An `unapplied` is added to those marked here.
        """
        unapplied = {
            name: reason
            for name, reason in _NEED_SUPPORT.items()
            if getattr(options, name) and name not in honours
        }
        settings: dict[str, Any] = {
            "intra_threads": options.intra_threads or 1,
            "inter_threads": options.inter_threads or 1,
            "spin": options.spin,
            "mem_arena": options.mem_arena,
            "provider_options": dict(options.provider_options),
            **changes,
            "unapplied": {**unapplied, **changes.get("unapplied", {})},
        }
        return cls(**settings)


@dataclass(frozen=True)
class TuningChoice:
    """A setting that `ortkit tune` should try, on top of the best that it has found so far."""

    changes: Mapping[str, Any]
    """Fields of Options. Any `provider_options` are added to those already set."""
    lowers_precision: bool = field(default=False, kw_only=True)
    """`tune` tries such a choice only under `--lower-precision`. `optimize` tries it too, and
    holds it to the limits on accuracy."""
    cuts_integers: bool = field(default=False, kw_only=True)
    """Whether it lowers the precision by dropping the high bits of integers. Samples may not show
    the harm in that, so `optimize` never tries it."""

    def applied_to(self, options: Options) -> Options:
        """These options with the choice made."""
        own = {**options.provider_options, **self.changes.get("provider_options", {})}
        return options.replace(**{**self.changes, "provider_options": own})
