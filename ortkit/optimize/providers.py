"""Other ways to run a model: on other providers, and in their own lower precisions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ortkit._util.files import write_atomically
from ortkit.device import Device, provider_of
from ortkit.engine import Engine, parts_of
from ortkit.errors import OptionsError, ProviderError
from ortkit.options import Options
from ortkit.runtime import CPU_RUNTIME_NAME, short_name

ALL = "all"
_HEADING = "# `ortkit optimize` wrote this, and replaces it when it writes {!a} again.\n"


class Route(NamedTuple):
    """One way to run a model, other than the original's."""

    name: str
    device: Device
    options: Options
    lowers_precision: bool = False


def means_all(options: Options) -> bool:
    names = [options.provider] if isinstance(options.provider, str) else options.provider
    if ALL in names and len(names) > 1:
        raise OptionsError(f"The provider {ALL!r} tries every one, so give no other with it.")
    return ALL in names


def for_reference(options: Options) -> Options:
    """Every provider is judged against the original on the CPU, which computes in float32."""
    if options.provider_options or options.devices:
        raise OptionsError(
            f"provider_options and devices belong to one provider. Name it in place of {ALL!r}, "
            "or leave them out."
        )
    return options.replace(provider=short_name(CPU_RUNTIME_NAME))


def save_beside(output: Path, options: Options, *, is_needed: bool) -> Path:
    """Writes the Options of a new model, if it needs any or an earlier model's are there.

    A file of the user's own is never replaced, nor that of another model with the same stem.
    """
    name = output.stem if output.suffix.lower() == ".onnx" else output.name
    path, heading = output.parent / f"{name}.toml", _HEADING.format(output.name).encode()
    while path.exists() and not _starts_with(path, heading):
        path = path.with_suffix(".new.toml")
    if is_needed or path.exists():
        options.save(path)
        write_atomically(path, heading + path.read_bytes())
    return path


def _starts_with(path: Path, heading: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(heading)) == heading
    return False


def ready_devices(engine: Engine) -> list[Device]:
    """One of each provider that has real hardware here. "auto" would choose the first."""
    parts, devices = parts_of(engine), []
    for provider in parts.registry.ranked()[0]:
        with suppress(ProviderError):
            devices.append(parts.selector.named(provider.name, hardware_only=True))
    return devices


def routes(
    first: Device, others: Sequence[Device], options: Options, *, may_lower: bool
) -> Iterator[Route]:
    """The original runs on `first`, with `options`. A setting that they hold is never replaced."""
    for device in dict.fromkeys([first, *others]):
        plain = options.replace(provider=device.name)
        if device is not first:
            yield Route(device.name, device, plain)
        for choice in (
            provider_of(device).tuning_choices(device.info.device_id) if may_lower else ()
        ):
            own = choice.changes.get("provider_options", {})
            is_free = options.provider_options.keys().isdisjoint(own)
            if choice.lowers_precision and is_free and not choice.cuts_integers:
                changes = {k: v for k, v in choice.changes.items() if k != "provider_options"} | own
                words = ", ".join(f"{key}={value}" for key, value in changes.items())
                yield Route(f"{device.name} ({words})", device, choice.applied_to(plain), True)
