"""A drop-in for onnxruntime.InferenceSession: change the import, and nothing else."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

from ortkit import runtime
from ortkit._util.machine import usable_cores
from ortkit._util.text import printable, warn_caller
from ortkit.device.selection import AUTO
from ortkit.engine import Engine
from ortkit.errors import ModelError, ProviderError
from ortkit.model.source import ModelSource, locate
from ortkit.options import Options
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.session import loading, variants
from ortkit.session.plan import LoadPlan, plan_load

if TYPE_CHECKING:
    from ortkit.rewrite.fusion import Fused

__all__ = ["InferenceSession"]

_OPTIONS_VARIABLE = "ORTKIT_OPTIONS"
_Base: Any = runtime.load().InferenceSession


class InferenceSession(_Base):  # type: ignore[misc]
    """The runtime's session, which never falls back to a provider that was not listed.

    Its arguments are the runtime's. Threads default to the cores that the process may use.

    Args:
        options: An Options or the path of its file, by default $ORTKIT_OPTIONS. Its fields that are
            not at their defaults win over the other arguments.

    Raises:
        ProviderError: None of the listed providers starts.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        options: Options | str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        settings = sess_options or runtime.load().SessionOptions()
        settings.intra_op_num_threads = settings.intra_op_num_threads or usable_cores()
        providers = _as_list(providers)
        required = _names(providers)
        if options := options or os.environ.get(_OPTIONS_VARIABLE):
            options = options if isinstance(options, Options) else Options.load(options)
            plan = _plan(locate(path_or_bytes), options, settings)
            if options.provider != AUTO:
                required = [plan.provider.info.runtime_name]
            if options.fuse and (fused := _fused(plan, options, required)):
                path_or_bytes, plan = fused.model, plan.with_entries(fused.entries)
            mode = settings.execution_mode
            chosen = loading.prepare(plan, settings)
            if not options.inter_threads:
                settings.execution_mode = mode
            if options.provider != AUTO:
                providers, provider_options = chosen, None
        keywords["enable_fallback"] = 0
        available = _only_available(providers, provider_options)
        super().__init__(runtime.model_argument(path_or_bytes), settings, *available, **keywords)
        _check_providers(required, self.get_providers())
        runtime.leaked_after_fork(self)
        _check_names(self)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """As the runtime's, but a ProviderError if none of `providers` starts."""
        providers = _as_list(providers)
        super().set_providers(*_only_available(providers, provider_options))
        _check_providers(_names(providers), self.get_providers())


def _plan(source: ModelSource, options: Options, settings: Any) -> LoadPlan:
    """`options` over what the caller has put on `settings`."""
    device = Engine().device(CPU_RUNTIME_NAME if options.provider == AUTO else options.provider)
    options = options.replace(
        intra_threads=options.intra_threads or settings.intra_op_num_threads,
        inter_threads=options.inter_threads or max(1, settings.inter_op_num_threads),
        mem_arena=options.mem_arena and settings.enable_cpu_mem_arena,
    )
    # There is no `unapplied` here to list an option in, so each must hold.
    return plan_load(source, device, options, strict=True)


def _fused(plan: LoadPlan, options: Options, listed: list[str]) -> Fused | None:
    """The fused graph for the provider that will run it, or else a warning that says why not."""
    from ortkit.rewrite.fusion import NotFusedError

    try:
        if options.provider == AUTO:
            available = runtime.load().get_available_providers()
            first = next((name for name in listed if name in available), CPU_RUNTIME_NAME)
            plan = plan_load(plan.source, Engine().device(first), options, strict=False)
        return variants.fused_graph(plan)
    except (NotFusedError, ProviderError) as refusal:
        warn_caller(f"{printable(plan.source.label)} is not fused: {str(refusal).rstrip('.')}.")
        return None


def _as_list(providers: Any) -> Any:
    """The runtime lets one name pass for a list of it, with a warning."""
    return [providers] if isinstance(providers, str) else providers


def _names(providers: Sequence[Any] | None) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]


def _only_available(providers: Any, provider_options: Any) -> tuple[Any, Any]:
    """The arguments without what this build lacks, of which the runtime would only warn."""
    available = runtime.load().get_available_providers()
    kept = [name in available for name in _names(providers)]
    if all(kept):
        return providers, provider_options
    if not any(kept):
        _check_providers(_names(providers), [])
    options = provider_options and list(compress(provider_options, kept))
    return list(compress(providers, kept)), options


def _check_names(session: Any) -> None:
    """The runtime decodes a name each time that it is read, so any later call could fail."""
    try:
        for each in (*session.get_inputs(), *session.get_outputs()):
            _ = each.name, each.shape
    except UnicodeDecodeError as error:
        from ortkit.model.diagnosis import name_is_not_text

        raise ModelError(f"The model {name_is_not_text(error.object)}") from None


def _check_providers(listed: list[str], started: list[str]) -> None:
    if not listed or listed[0] in started:
        return
    problem = f"ONNX Runtime could not start {listed[0]}"
    fallback = next((name for name in listed if name in started), None)
    if fallback is None:
        raise ProviderError(f"{problem}, and would have run on the CPU. `ortkit doctor` says why.")
    warn_caller(f"{problem}, so {fallback} is used.")
