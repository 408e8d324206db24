"""Searching other ways to run a model: on other providers, and in their own lower precisions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ortkit._util.files import write_atomically
from ortkit.device import Device, provider_of
from ortkit.engine import Engine, parts_of
from ortkit.errors import ModelError, OptionsError, ProviderError, RunError
from ortkit.optimize import speed
from ortkit.optimize.choices import Version
from ortkit.optimize.search import PassSearch, Setup
from ortkit.options import Options
from ortkit.report.formats.optimize import Attempt, Speedup, Status
from ortkit.rewrite.passes import Pass
from ortkit.rewrite.working import WorkingModel
from ortkit.runtime import CPU_RUNTIME_NAME, short_name
from ortkit.session import Session

ALL = "all"
_HEADING = b"# `ortkit optimize` wrote this, and replaces it when it writes the model again.\n"
_HOPELESS = 1 / 4  # of the original's speed, which no pass makes up for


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

    A file of the user's own is never replaced.
    """
    name = output.stem if output.suffix.lower() == ".onnx" else output.name
    path = output.parent / f"{name}.toml"
    while path.exists() and not _is_ours(path):
        path = path.with_suffix(".new.toml")
    if is_needed or path.exists():
        options.save(path)
        write_atomically(path, _HEADING + path.read_bytes())
    return path


def _is_ours(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_HEADING)) == _HEADING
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


class RouteSearch:
    """As PassSearch, where even the unchanged model is a version to be timed and judged."""

    def __init__(self, setup: Setup, model: WorkingModel, route: Route) -> None:
        """`setup` is that of the original."""
        self._setup, self._route = setup, route
        self._own = replace(setup, options=route.options, reference=setup.options)
        self.best, self.tried = Version(model), list[Version]()
        self.attempts: list[Attempt] = []

    def run(self, passes: Sequence[Pass]) -> Speedup | None:
        """Returns the best version's speed over the original's, or None if none is accurate."""
        try:
            with self._own.open(self.best.model) as session:
                if not self._passes_unchanged(session):
                    return None
                if self._route.lowers_precision:  # which does the work of a pass to 16 bits
                    passes = [each for each in passes if each.bits != 16]
                self._search(session, passes)
            with self._own.open(self.best.model) as session:
                return self._setup.time("the result again", self._setup.original, session)
        except (ModelError, OptionsError, ProviderError, RunError) as error:
            self.attempts.append(Attempt(name=self.best.name, status="failed", reason=str(error)))
            return None

    def close(self) -> None:
        """It keeps no session open."""

    def _passes_unchanged(self, session: Session) -> bool:
        setup, name = self._setup, self.best.name
        gain = setup.time(name, setup.original, session)
        status: Status = "not faster"
        if speed.is_faster(gain) or (gain.value > _HOPELESS and not self._route.lowers_precision):
            stage = f"checking the accuracy of {name}"
            setup.progress(stage)
            judged = setup.gate.check(session, lambda done: setup.progress(stage, done))
            self.best = replace(self.best, judged=judged, gain=gain, speedup=gain)
            self.tried.append(self.best)
            status = "inaccurate" if judged.failure else "kept"
        reason = self.best.failure or ""
        self.attempts.append(Attempt(name=name, status=status, reason=reason, speedup=gain))
        return status == "kept"

    def _search(self, session: Session, passes: Sequence[Pass]) -> None:
        unchanged = self.best
        with closing(PassSearch(replace(self._own, original=session), unchanged.model)) as search:
            search.run(passes)
        self.attempts += search.attempts
        for version in search.tried:
            speedup = version.speedup and speed.compound(unchanged.speedup, version.speedup)
            self.tried.append(replace(version, speedup=speedup))
            if version is search.best:
                self.best = self.tried[-1]
