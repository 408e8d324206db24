"""Loading a model for an engine that may know custom operators, at no cost if it needs none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ortkit.device import Device
from ortkit.errors import ModelError, ProviderError
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.operators import OperatorCatalog
from ortkit.plugin.records import SessionConfig
from ortkit.session import loading
from ortkit.session.inferred import InferredShapes
from ortkit.session.loaded import LoadedModel

if TYPE_CHECKING:
    from ortkit.shapes import Operator


def load(
    source: ModelSource,
    device: Device,
    options: Options,
    config: SessionConfig,
    catalog: OperatorCatalog,
) -> LoadedModel:
    """The engine's own kernels always apply; plugins' do once the runtime lacks an operator."""

    def with_kernels() -> LoadedModel | None:
        operators = catalog.with_plugins()
        if not _may_use_kernels(source, operators):
            return None
        from ortkit.session import kernels  # imports onnx

        settings = loading.unfused(options, config, "Python kernels cut the model into pieces")
        return kernels.load(source, device, *settings, operators)

    if _may_use_kernels(source, catalog.given) and (model := with_kernels()):
        return model
    try:
        model = _load_whole(source, device, options, config)
    except (ModelError, ProviderError) as error:
        from ortkit.model.diagnosis import lacks_operator

        if not lacks_operator(error.__cause__):
            raise
        if model := with_kernels():
            return model
        raise type(error)("\n".join([str(error), *catalog.set_aside()])) from error.__cause__
    operators = catalog.with_plugins if options.op_libraries else catalog.without_plugins
    model.inferred = InferredShapes(source, model.signature, operators)
    return model


def _load_whole(
    source: ModelSource, device: Device, options: Options, config: SessionConfig
) -> LoadedModel:
    if not options.fuse:
        return loading.load(source, device, options, config)
    from ortkit.rewrite import fusion

    return fusion.load(source, device, options, config)


def _may_use_kernels(source: ModelSource, operators: Iterable[Operator]) -> bool:
    """Whether the model could hold a node that has a kernel. Most are ruled out without onnx."""
    domains = {operator.domain or "ai.onnx" for operator in operators if operator.kernel}
    outline = outline_if_any(source) if domains else None
    return outline is not None and (outline.has_functions or not domains.isdisjoint(outline.opsets))
