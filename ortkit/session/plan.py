"""LoadPlan: all that decides how one model is loaded on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ortkit._util.text import suggest
from ortkit.device import Device, provider_of
from ortkit.errors import OptionsError, ProviderError
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.provider import Provider
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession, RunControl

if TYPE_CHECKING:
    from ortkit.session.kernels.kernel import Kernel

_DEFAULTS = Options()


class Instruments:
    """The two places at which a profiler can watch a model. These defaults watch nothing."""

    open_native: Callable[..., NativeSession] = NativeSession
    """Makes the runtime's session for each piece of the model."""

    def run_kernel(
        self, kernel: Kernel, values: Mapping[str, Any], control: RunControl
    ) -> Mapping[str, Any]:
        return kernel.run(values, control)


NO_INSTRUMENTS = Instruments()


@dataclass(frozen=True)
class LoadPlan:
    source: ModelSource
    device: Device
    options: Options
    """What will take effect."""
    config: SessionConfig
    """The same, as the runtime's settings."""
    unapplied: Mapping[str, str]
    """The options that will not take effect, each with why."""
    instruments: Instruments = NO_INSTRUMENTS

    @property
    def provider(self) -> Provider:
        return provider_of(self.device)

    @property
    def provider_names(self) -> dict[str, str]:
        """What users call each provider that may take nodes, by the runtime's name for it."""
        return {CPU_RUNTIME_NAME: "cpu", self.provider.info.runtime_name: self.provider.name}

    def without(self, option: str, reason: str) -> LoadPlan:
        """This plan with one option at its default, and listed as unapplied if it was set."""
        default = getattr(_DEFAULTS, option)
        if getattr(self.options, option) == default:
            return self
        options = self.options.replace(**{option: default})
        return dataclasses.replace(
            self, options=options, unapplied={**self.unapplied, option: reason}
        )

    def with_entries(self, entries: Mapping[str, str]) -> LoadPlan:
        """This plan with more session config entries. The provider's own win."""
        config = dataclasses.replace(self.config, entries={**entries, **self.config.entries})
        return dataclasses.replace(self, config=config)


def plan_load(
    source: ModelSource,
    device: Device,
    options: Options,
    *,
    strict: bool,
    instruments: Instruments = NO_INSTRUMENTS,
) -> LoadPlan:
    """Ask the provider what it makes of `options`. Under `strict`, it must honour them all."""
    provider = provider_of(device)
    known, unapplied = provider.info.option_keys, {}
    if known is not None and (unknown := [k for k in options.provider_options if k not in known]):
        advice = suggest(unknown[0], known) if known else "It takes none."
        unapplied["provider_options"] = f"it has no option {unknown[0]!r}. {advice}"
        kept = {key: value for key, value in options.provider_options.items() if key in known}
        options = options.replace(provider_options=kept)
    config = provider.session_config(device.info.device_id, options)
    unapplied.update(config.unapplied)
    if strict and unapplied:
        name, reason = next(iter(unapplied.items()))
        ending = reason if reason.endswith((".", "?")) else f"{reason}. Leave that option out."
        raise ProviderError(f"Provider {provider.name!r} cannot honour {name}: {ending}")
    if options.dims:
        _check_dims(source, options.dims)
    effective = options.replace(
        **{name: getattr(_DEFAULTS, name) for name in config.unapplied}
    ).replace(
        provider=device.name,
        intra_threads=config.intra_threads,
        inter_threads=config.inter_threads,
        spin=config.spin,
        mem_arena=config.mem_arena,
    )
    return LoadPlan(source, device, effective, config, unapplied, instruments)


def _check_dims(source: ModelSource, dims: Mapping[str, int]) -> None:
    """The runtime ignores a name that it does not find."""
    if source.is_ort_format:
        raise OptionsError("The dims of an .ort file cannot be fixed. Use its .onnx original.")
    if outline := outline_if_any(source):
        declared = (dim for shape in outline.inputs.values() for dim in shape or ())
        names = dict.fromkeys(dim for dim in declared if isinstance(dim, str))
        for name in dims:
            if name not in names:
                raise OptionsError(f"The model has no dim {name!r}. {suggest(name, names)}")
