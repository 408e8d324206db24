"""A graph that a provider's own SDK runs, through the function that `ortkit_compile` returns."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ortkit._util.text import describe_error, format_names, format_shape, printable
from ortkit.errors import ModelError, RunError
from ortkit.lazy_model import Model
from ortkit.memory import host
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.model import flow
from ortkit.model.reading import read_structure
from ortkit.model.source import ModelSource
from ortkit.model.survey import survey
from ortkit.plugin.provider import Provider
from ortkit.runtime import RunControl
from ortkit.session import chain, loading
from ortkit.session.hook_context import HookContext
from ortkit.session.inferred import InferredShapes, ShapesKey
from ortkit.session.kernels.staged import Ports, StagedModel, StandInSession
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan


def load_graph(
    plan: LoadPlan, source: ModelSource, internal: Collection[str] = ()
) -> tuple[LoadPlan, LoadedModel]:
    """As `loading.load_graph`, for a provider that compiles."""
    if source.is_ort_format:
        raise ModelError(
            f"{printable(source.label)} is in ORT format, which provider {plan.provider.name!r} "
            "cannot compile. Use its .onnx original."
        )
    model = plan.model if source is plan.model.source else Model(source, plan.model.operators)
    structure = read_structure(source)
    graph, weights = structure.graph, flow.weight_names(structure.graph)
    ports = Ports(
        {value.name: value for value in graph.input if value.name not in weights},
        {value.name: value for value in graph.output},
        {entry.key: entry.value for entry in structure.metadata_props},
    )

    def compile_in(context: HookContext) -> tuple[LoadPlan, CompiledRun]:
        own, device_id = plan.for_graph(context), plan.device.info.device_id
        about = context.arguments(own.device, own.options)
        with own.provider.loading(device_id):
            return own, CompiledRun(
                own.provider, own.provider.compile(device_id, own.options, about)
            )

    plan, core = loading.open_in_context(plan, source, compile_in)
    native = StandInSession(ports, core, {}, *chain.locks(plan.links[:1], plan.links[0].config))
    nodes = [node.op_type for node in flow.all_nodes(graph.node) if node.op_type != "Constant"]
    native.only_on_cpu, native.providers = False, []
    native.placement = Counter({plan.provider.name: len(nodes)})
    core.outputs, core.inferred = native.signature.outputs, InferredShapes(model, native.signature)
    found = survey(source, plan.checks)
    return plan, StagedModel(native, native.signature, plan, model, found, internal)


class CompiledRun:
    """Calls the SDK's function, and checks and copies what it returns."""

    outputs: Mapping[str, TensorSpec]
    inferred: InferredShapes

    def __init__(self, provider: Provider, function: Callable[[dict[str, Any]], Any]) -> None:
        self._name, self._function = provider.name, function

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], control: RunControl) -> list[Any]:
        """It runs under the session's lock, so an SDK may reuse its buffers in the next run."""
        if control.terminate:
            raise RunError("The run was stopped.")
        try:
            results = self._function({name: _read_only(feed) for name, feed in feeds.items()})
            if not isinstance(results, Mapping):
                raise self._fault(f"a {type(results).__name__}, not a dict of outputs by name")
            if results.keys() != self.outputs.keys():
                given, wanted = format_names(map(str, results)), format_names(self.outputs)
                raise self._fault(f"the outputs {given}, and the model has {wanted}")
            shapes = tuple([(name, getattr(feed, "shape", ())) for name, feed in feeds.items()])
            return [self._owned(name, results[name], shapes) for name in names]
        except _FaultError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(
                f"Provider {self._name!r} failed to run the model: {describe_error(error)}."
            ) from error

    def _owned(self, name: str, result: Any, inputs: ShapesKey) -> Any:
        spec = self.outputs[name]
        if spec.kind != "tensor" or (result is None and spec.optional):
            return copy.deepcopy(result)
        array = np.asarray(result)
        if spec.dtype.kind == "O":
            array = host.normalized(array)
        if array.dtype != spec.dtype:
            raise self._fault(f"{name!r} as {array.dtype}, and the model makes it {spec}")
        if (expected := self._other_shape(name, array.shape, inputs)) is not None:
            raise self._fault(
                f"{name!r} with shape {format_shape(array.shape)}, and for these inputs the "
                f"model makes it {format_shape(expected)}"
            )
        return array.copy()

    def _other_shape(self, name: str, shape: Shape, inputs: ShapesKey) -> Any:
        predicted = self.inferred.predict(inputs).get(name)
        if predicted is not None:
            return None if predicted == shape else predicted
        return None if self.outputs[name].admits(shape) else self.outputs[name].shape

    def _fault(self, what: str) -> RunError:
        return _FaultError(f"Provider {self._name!r} returned {what}. Report it to its author.")


class _FaultError(RunError):
    """The SDK's function returned something that does not fit the model."""


def _read_only(feed: Any) -> Any:
    if type(feed) is not np.ndarray:
        return feed
    view = feed.view()
    view.flags.writeable = False
    return view
