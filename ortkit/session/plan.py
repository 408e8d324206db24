"""LoadPlan: all that decides how one model is loaded on one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ortkit._util.text import suggest
from ortkit.device import Device, provider_of
from ortkit.errors import OptionsError, ProviderError
from ortkit.lazy_model import Model
from ortkit.model.outline import Outline
from ortkit.model.source import ModelSource
from ortkit.options import DEFAULTS, Options
from ortkit.plugin.model_info import ModelArguments
from ortkit.plugin.provider import Provider
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession
from ortkit.runtime.fatal import Checks
from ortkit.session import chain
from ortkit.session.hook_context import HookContext

NamedRun = Callable[[dict[str, Any]], Mapping[str, Any]]

_HINTS = ("dim_ranges",)  # which ask for nothing, so it is no error if they have no effect


class Instruments:
    """The two places at which a profiler can watch a model. These defaults watch nothing."""

    open_native: Callable[..., NativeSession] = NativeSession
    """Makes the runtime's session for each piece of the model."""

    def watch(self, run: NamedRun, name: str, op_type: str, provider: str) -> NamedRun:
        """Wraps what the runtime never sees: a Python kernel, or a graph that an SDK runs."""
        return run


NO_INSTRUMENTS = Instruments()


class LoadPlan(NamedTuple):
    model: Model
    """The model as the caller gave it."""
    source: ModelSource
    """The form of it that is to be loaded, which may be a fused one."""
    device: Device
    options: Options
    """What will take effect."""
    config: SessionConfig
    """The same, as the runtime's settings."""
    unapplied: Mapping[str, str]
    """The options that will not take effect, each with why."""
    instruments: Instruments = NO_INSTRUMENTS
    strict: bool = False
    """Whether an option that the provider cannot honour is an error."""
    entries: Mapping[str, str] = MappingProxyType({})
    """Session config entries that a piece of the model needs. The provider's own win."""
    links: Sequence[chain.ChainMember] = ()
    """The providers that share the nodes. Known only to a plan from `for_graph`."""
    then: Sequence[chain.ChainMember] = ()
    """The rest of a chain that began before this provider."""
    is_guarded: bool = False
    """Whether this form of the model already has the guards that it needs."""

    @property
    def is_on_cpu(self) -> bool:
        return self.provider.info.runtime_name == CPU_RUNTIME_NAME

    @property
    def forbids_cpu(self) -> bool:
        return not (self.options.cpu_fallback or self.is_on_cpu)

    @property
    def checks(self) -> Checks:
        return Checks(
            indices=not self.is_on_cpu,
            # The nodes of a captured graph are all on the device.
            integers=self.is_on_cpu or not self.options.capture_graph,
            compiled=self.provider.compiles,
            named=tuple(sorted(self.provider.info.named_operators)),
        )

    @property
    def provider(self) -> Provider:
        return provider_of(self.device)

    def for_graph(self, context: HookContext) -> LoadPlan:
        """This plan with the settings that depend on what is loaded, and with its whole chain."""
        plan = self
        if self.provider.configures_each_model:
            plan = _configured(self, context.arguments(self.device, self.options))
        first = chain.ChainMember(plan.device, plan.options, plan.config)
        links = chain.follow([first, *self.then], context)
        return plan._replace(links=links, config=chain.combined(links))

    def on(self, device: Device, options: Options) -> LoadPlan:
        """A plan for the part of this model that another provider takes."""
        plan = self._replace(device=device, options=options, strict=False)
        return plan if plan.provider.configures_each_model else _configured(plan, None)

    def without(self, option: str, reason: str) -> LoadPlan:
        """This plan with one option at its default, and listed as unapplied if it was set."""
        default = getattr(DEFAULTS, option)
        if getattr(self.options, option) == default:
            return self
        options = self.options.replace(**{option: default})
        return self._replace(options=options, unapplied={**self.unapplied, option: reason})


def plan_load(
    given: Model | ModelSource,
    device: Device,
    options: Options,
    *,
    strict: bool,
    instruments: Instruments = NO_INSTRUMENTS,
) -> LoadPlan:
    """Ask the provider what it makes of `options`. Under `strict`, it must honour them all.

    A provider whose answer depends on the model is asked later, by `LoadPlan.for_graph`.
    """
    model = given if isinstance(given, Model) else Model(given)
    source, provider, unapplied = model.given, provider_of(device), {}
    if problem := provider.unknown_option(options.provider_options):
        unapplied["provider_options"] = f"it has {problem}"
        if strict:
            _refuse(provider, unapplied)
        known = provider.info.option_keys or ()
        kept = {key: value for key, value in options.provider_options.items() if key in known}
        options = options.replace(provider_options=kept)
    if options.dims or options.dim_ranges:
        _check_dims(model, [*options.dims, *options.dim_ranges])
    config = SessionConfig.from_options(options)
    plan = LoadPlan(model, source, device, options, config, unapplied, instruments, strict)
    return plan if provider.configures_each_model else _configured(plan, None)


def has_one_shape(outline: Outline | None, dims: Mapping[str, int]) -> bool:
    return outline is not None and all(
        shape is not None and all(isinstance(dim, int) or dim in dims for dim in shape)
        for shape in outline.inputs.values()
    )


def _configured(plan: LoadPlan, about: ModelArguments | None) -> LoadPlan:
    options = plan.options
    config = plan.provider.session_config(plan.device.info.device_id, options, about)
    if plan.strict:
        _refuse(plan.provider, config.unapplied)
    unapplied = {**plan.unapplied, **config.unapplied}
    changes = {name: getattr(DEFAULTS, name) for name in config.unapplied}
    is_default = "optimization" in changes or options.optimization == DEFAULTS.optimization
    if config.optimization and is_default:
        changes["optimization"] = config.optimization
    for name in ("intra_threads", "inter_threads", "spin", "mem_arena"):
        changes[name] = getattr(config, name)
    effective = options.replace(**changes | {"provider": plan.device.name})
    return plan._replace(options=effective, config=config, unapplied=unapplied)


def _refuse(provider: Provider, unapplied: Mapping[str, str]) -> None:
    for name, reason in unapplied.items():
        if name not in _HINTS:
            ending = reason if reason.endswith((".", "?")) else f"{reason}. Leave that option out."
            raise ProviderError(f"Provider {provider.name!r} cannot honour {name}: {ending}")


def _check_dims(model: Model, dims: Sequence[str]) -> None:
    """The runtime ignores a name that it does not find."""
    if model.source.is_ort_format:
        raise OptionsError("The dims of an .ort file cannot be fixed. Use its .onnx original.")
    if outline := model.outline:
        names = outline.dim_names
        for name in dims:
            if name not in names:
                raise OptionsError(f"The model has no dim {name!r}. {suggest(name, names)}")
