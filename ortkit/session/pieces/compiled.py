"""A graph that a provider's own SDK runs, through the function that `ortkit_compile` returns."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from ortkit._util.text import describe_error, format_names, format_shape, printable
from ortkit.errors import InputError, ModelError, RunError
from ortkit.lazy_model import Model
from ortkit.memory import host
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.model import flow
from ortkit.model.external import weight_files
from ortkit.model.source import ModelSource, unchanged
from ortkit.runtime import NO_LOCK, RunControl
from ortkit.session import chain, loading
from ortkit.session.feeds import ShapesKey
from ortkit.session.hook_context import HookContext
from ortkit.session.pieces.sizes import Sizes
from ortkit.session.pieces.staged import Ports, StandInSession, read_only
from ortkit.session.plan import LoadPlan, NamedRun
from ortkit.session.signature import Signature, is_numeric_tensor

_CLASSES: dict[str, Any] = {"tensor": ndarray, "sequence": list, "map": dict}


def load(
    plan: LoadPlan, source: ModelSource, model: Model, ports: Ports
) -> tuple[LoadPlan, StandInSession]:
    """Compile all or part of the plan's model. `model` describes `source`, as `ports` does."""
    if (graph := model.graph) is None:
        raise ModelError(f"The graph of {printable(source.label)} is not valid. Export it again.")

    def compile_in(context: HookContext) -> tuple[LoadPlan, NamedRun]:
        settled, device_id = plan.for_graph(context), plan.device.info.device_id
        about, own = context.arguments(plan.device, settled.options), settled.links[0]
        files = unchanged(source.label, [source.path, *weight_files(source)])
        with files, plan.provider.loading(device_id), own.config.guard or NO_LOCK:
            function = plan.provider.compile(device_id, settled.options, about)
        return settled._replace(links=[own], config=own.config), function

    plan, function = loading.open_in_context(plan, source, compile_in)
    native = StandInSession(ports, {}, *chain.locks(plan.links, plan.config))
    # The runtime, too, takes a Constant for a weight when it counts nodes.
    nodes = [node for node in flow.all_nodes(graph.model.graph.node) if node.op_type != "Constant"]
    name = " to ".join(dict.fromkeys(map(flow.node_name, nodes[:1] + nodes[-1:])))
    watched = plan.instruments.watch(function, name, "Compiled", plan.provider.name)
    sizes = Sizes(model, graph, native.signature)
    checked = _Checked(plan.provider.name, watched, native.signature, sizes)
    native.serve(checked, placement=Counter({plan.provider.name: len(nodes)}))
    return plan, native


class _Checked:
    """Calls the SDK's function, and checks and copies what it returns."""

    def __init__(self, name: str, function: NamedRun, signature: Signature, sizes: Sizes) -> None:
        self._name, self._function, self._sizes = name, function, sizes
        self._inputs, self._outputs = list(signature.inputs), signature.outputs
        self._numeric = {n: s.dtype for n, s in self._outputs.items() if is_numeric_tensor(s)}

    def run(self, names: Sequence[str], feeds: dict[str, Any], control: RunControl) -> list[Any]:
        """The hot path. It holds the session's lock, so an SDK may reuse its buffers afterwards."""
        if control.terminate:
            raise RunError("The run was stopped.")
        given, shapes = {}, []
        for name in self._inputs:  # in the graph's order, for an SDK that takes them by position
            feed = feeds.get(name)
            if type(feed) is ndarray:
                shapes.append((name, feed.shape))
            given[name] = read_only(feed)
        predicted = self._sizes.predict(inputs := tuple(shapes))
        try:
            results = self._function(given)
            if type(results) is not dict and isinstance(results, Mapping):
                results = dict(results)  # an SDK may fetch a result only when it is asked for
        except InputError:  # the plugin's own words about the feeds
            raise
        except (Exception, SystemExit) as error:
            raise self._failure(error) from error
        if type(results) is not dict or results.keys() != self._outputs.keys():
            raise self._fault(self._describe_misfit(results))
        owned = []
        for name in names:
            result, dtype, shape = results[name], self._numeric.get(name), predicted.get(name)
            if type(result) is ndarray and result.dtype is dtype and result.shape == shape:
                owned.append(result.copy())
            else:
                owned.append(result := self._owned(result, self._outputs[name]))
                self._check(name, result, inputs, shape)
        return owned

    def _describe_misfit(self, results: object) -> str:
        if not isinstance(results, dict):
            return f"a {type(results).__name__}, and not a dict of outputs by name"
        found, wanted = format_names(map(str, results)) or "none", format_names(self._outputs)
        return f"other outputs ({found}) than the model has ({wanted})"

    def _owned(self, result: Any, spec: TensorSpec) -> Any:
        try:
            if spec.kind == "tensor" and result is not None:
                return _copied(result, spec)
            if spec.key_dtype is None and isinstance(result, list | tuple):
                return [_copied(item, spec) for item in result]
            return copy.deepcopy(result)
        except Exception as error:  # an SDK may compute a result only when it is read
            raise self._failure(error) from error

    def _check(self, name: str, result: Any, inputs: ShapesKey, predicted: Shape | None) -> None:
        spec = self._outputs[name]
        if result is None and spec.optional:
            return
        if not isinstance(result, _CLASSES[spec.kind]):
            raise self._fault(f"{type(result).__name__} for {name!r}, which is {spec}")
        for array in result if spec.kind == "sequence" else [result]:
            if isinstance(array, ndarray) and array.dtype != spec.dtype:
                raise self._fault(f"{array.dtype} for {name!r}, which is {spec}")
        likely = spec if predicted is None else dataclasses.replace(spec, shape=predicted)
        if spec.kind == "tensor" and not likely.admits(result.shape):
            # A declared shape can be wrong, and a predicted one is only a hint.
            shape: Any = self._sizes.confirmed(name, inputs).shape
            expected = spec if shape is None else dataclasses.replace(spec, shape=shape)
            if not expected.admits(result.shape):
                raise self._fault(
                    f"shape {format_shape(result.shape)} for {name!r}, which for these inputs "
                    f"is {expected}"
                )

    def _failure(self, error: BaseException) -> RunError:
        reason = describe_error(error)
        return RunError(f"Provider {self._name!r} failed to run the model: {reason}.")

    def _fault(self, what: str) -> RunError:
        return RunError(f"Provider {self._name!r} returned {what}. Report it to its author.")


def _copied(result: Any, spec: TensorSpec) -> Any:
    array = np.asarray(result)
    return host.normalized(array) if spec.dtype.kind == "O" else array.copy()
