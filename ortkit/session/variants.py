"""Choosing the form in which a model is loaded: as it is, fused, or in pieces."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from time import perf_counter
from typing import TYPE_CHECKING

from ortkit import runtime
from ortkit._util.log import log_info
from ortkit._util.machine import processor_name
from ortkit._util.text import printable
from ortkit.errors import ModelError, ProviderError
from ortkit.lazy_model import Model
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.operators import OperatorCatalog
from ortkit.rewrite.target import Target
from ortkit.runtime import NativeSession
from ortkit.session import loading
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan

if TYPE_CHECKING:
    from ortkit.shapes import Operator

_RUNTIME_DOMAINS = {"ai.onnx", "ai.onnx.ml", "com.microsoft"}


def load(plan: LoadPlan, catalog: OperatorCatalog) -> LoadedModel:
    started = perf_counter()
    if plan.options.capture_graph:
        from ortkit.session.replay import load_capturing  # imports onnx

        model = load_capturing(plan, lambda chosen: _load(chosen, catalog))
    else:
        model = _load(plan, catalog)
    label, seconds = printable(plan.source.label), perf_counter() - started
    log_info(__name__, "Loaded %s on %s in %.3f s", label, plan.device.name, seconds)
    return model


def _load(plan: LoadPlan, catalog: OperatorCatalog) -> LoadedModel:
    """The engine's own kernels always apply; plugins' do once the runtime lacks an operator."""
    has_kernels = _may_use_kernels(plan.model, catalog.given)
    if has_kernels or plan.provider.compiles or plan.options.cpu_nodes:
        outline = plan.model.outline
        is_custom = has_kernels or bool(outline and outline.opsets.keys() - _RUNTIME_DOMAINS)
        if model := _in_pieces(plan, catalog, is_custom=is_custom):
            return model
    try:
        return _fused_if_possible(plan) if plan.options.fuse else loading.load(plan)[1]
    except (ModelError, ProviderError) as error:
        from ortkit.model.diagnosis import lacks_operator

        if not lacks_operator(error.__cause__):
            raise
        has_kernels = _may_use_kernels(plan.model, catalog.with_plugins())
        if has_kernels and (model := _in_pieces(plan, catalog, is_custom=True)):
            return model
        raise type(error)("\n".join([str(error), *catalog.set_aside()])) from error.__cause__


def fused_graph(plan: LoadPlan) -> ModelSource:
    """The graph to run in place of the plan's, with its guards. Raises NotFusedError."""
    from ortkit.rewrite import fusion

    return fusion.find(plan.source, rewrite_target(plan), plan.checks, plan.model.operators())


def rewrite_target(plan: LoadPlan) -> Target:
    def open_trial(model: bytes) -> NativeSession:
        source = ModelSource(plan.source.label, data=model)
        config = dataclasses.replace(plan.config, intra_threads=1, inter_threads=1)
        own = plan.options.provider_options
        options = Options(intra_threads=1, inter_threads=1, provider_options=own)
        trial = LoadPlan(plan.model, source, plan.device, options, config, {})
        return loading.open_native(trial, source)[1]

    identity = [
        dict(plan.config.provider_options),
        *(plan.device.name, plan.device.info.name, processor_name()),
    ]
    return Target(plan.provider.info.runtime_name, identity, open_trial)


def _fused_if_possible(plan: LoadPlan) -> LoadedModel:
    from ortkit.rewrite.fusion import NotFusedError

    try:
        fused = plan._replace(source=fused_graph(plan), is_guarded=True)
    except NotFusedError as refusal:
        reason = str(refusal)
    else:
        try:
            return loading.load(fused)[1]
        except (ModelError, ProviderError) as error:
            # If the fault is the original's, loading that will explain it.
            reason = f"the fused graph does not load: {runtime.explain(error.__cause__ or error)}"
    return loading.load(plan.without("fuse", reason))[1]


def _in_pieces(plan: LoadPlan, catalog: OperatorCatalog, *, is_custom: bool) -> LoadedModel | None:
    """None if the runtime is to load the whole model."""
    from ortkit.session import pieces  # imports onnx

    if is_custom:  # until now the load knew only the engine's own operators, and not its plugins'
        plan = plan._replace(model=Model(plan.source, catalog.with_plugins))
    return pieces.load(plan)


def _may_use_kernels(model: Model, operators: Iterable[Operator]) -> bool:
    """Whether the model could hold a node that has a kernel. Most are ruled out without onnx."""
    domains = {operator.domain or "ai.onnx" for operator in operators if operator.kernel}
    outline = model.outline if domains else None
    return outline is not None and (outline.has_functions or not domains.isdisjoint(outline.opsets))
