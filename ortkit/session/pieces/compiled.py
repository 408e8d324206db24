"""A graph that a provider's own SDK runs, through the function that `ortkit_compile` returns."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortkit._util.text import describe_error, format_names, format_shape, printable
from ortkit.errors import InputError, ModelError, RunError
from ortkit.lazy_model import Model
from ortkit.memory import host
from ortkit.memory.spec import TensorSpec
from ortkit.model import flow
from ortkit.model.external import weight_files
from ortkit.model.source import ModelSource, unchanged
from ortkit.runtime import NO_LOCK, RunControl
from ortkit.session import chain, loading
from ortkit.session.hook_context import HookContext
from ortkit.session.inferred import ShapesKey
from ortkit.session.pieces.sizes import Sizes
from ortkit.session.pieces.staged import Ports, StandInSession
from ortkit.session.plan import LoadPlan
from ortkit.session.signature import Signature

_Function = Callable[[dict[str, Any]], Any]
_CLASSES: dict[str, Any] = {"tensor": np.ndarray, "sequence": list, "map": dict}


def load(
    plan: LoadPlan, source: ModelSource, model: Model, ports: Ports
) -> tuple[LoadPlan, StandInSession]:
    """Compile all or part of the plan's model. `model` describes `source`, as `ports` does."""
    if (graph := model.graph) is None:
        raise ModelError(f"The graph of {printable(source.label)} is not valid. Export it again.")

    def compile_in(context: HookContext) -> tuple[LoadPlan, _Function]:
        settled, device_id = plan.for_graph(context), plan.device.info.device_id
        about, own = context.arguments(plan.device, settled.options), settled.links[0]
        files = unchanged(source.label, [source.path, *weight_files(source)])
        with files, plan.provider.loading(device_id), own.config.guard or NO_LOCK:
            function = plan.provider.compile(device_id, settled.options, about)
        return dataclasses.replace(settled, links=[own], config=own.config), function

    plan, function = loading.open_in_context(plan, source, compile_in)
    native = StandInSession(ports, {}, *chain.locks(plan.links, plan.config))
    # The runtime, too, takes a Constant for a weight when it counts nodes.
    nodes = [node for node in flow.all_nodes(graph.model.graph.node) if node.op_type != "Constant"]
    name = " to ".join(dict.fromkeys(map(flow.node_name, nodes[:1] + nodes[-1:])))
    sizes = Sizes(model, graph, native.signature)
    checked = _Checked(plan.provider.name, function, native.signature, sizes)
    watched = plan.instruments.watch(checked.run, name, "Compiled", plan.provider.name)
    native.serve(_Selecting(watched), placement=Counter({plan.provider.name: len(nodes)}))
    return plan, native


class _Selecting:
    def __init__(self, function: _Function) -> None:
        self._function = function

    def run(self, names: Sequence[str], feeds: dict[str, Any], control: RunControl) -> list[Any]:
        if control.terminate:
            raise RunError("The run was stopped.")
        results = self._function(feeds)
        return [results[name] for name in names]


class _Checked:
    """Calls the SDK's function, and checks and copies what it returns."""

    def __init__(self, name: str, function: _Function, signature: Signature, sizes: Sizes) -> None:
        self._name, self._function, self._sizes = name, function, sizes
        self._inputs, self._outputs = list(signature.inputs), signature.outputs

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """The session's lock is held until the copies are made, so an SDK may reuse its buffers."""
        # In the graph's order, for an SDK that takes its inputs by position.
        feeds = {name: _read_only(feeds.get(name)) for name in self._inputs}
        inputs = tuple([(name, v.shape) for name, v in feeds.items() if type(v) is np.ndarray])
        predicted = self._sizes.predict(inputs)
        try:
            results = self._function(feeds)
            if isinstance(results, Mapping):
                results = {name: self._owned(name, item) for name, item in results.items()}
        except InputError:  # the plugin's own words about the feeds
            raise
        except (Exception, SystemExit) as error:
            raise RunError(
                f"Provider {self._name!r} failed to run the model: {describe_error(error)}."
            ) from error
        if type(results) is not dict:
            raise self._fault(f"a {type(results).__name__}, and not a dict of outputs by name")
        if results.keys() != self._outputs.keys():
            given, wanted = format_names(map(str, results)) or "none", format_names(self._outputs)
            raise self._fault(f"other outputs ({given}) than the model has ({wanted})")
        for name, spec in self._outputs.items():
            result = results[name]
            is_tensor = type(result) is np.ndarray
            if not (
                is_tensor and (result.dtype, result.shape) == (spec.dtype, predicted.get(name))
            ):
                self._check(name, result, inputs, has_formula=name in predicted)
        return results

    def _owned(self, name: str, result: Any) -> Any:
        spec = self._outputs.get(name)
        if spec is None or result is None:
            return result
        if spec.kind == "tensor":
            return _copied(result, spec)
        if spec.key_dtype is None and isinstance(result, list | tuple):
            return [_copied(item, spec) for item in result]
        return copy.deepcopy(result)

    def _check(self, name: str, result: Any, inputs: ShapesKey, *, has_formula: bool) -> None:
        spec = self._outputs[name]
        if result is None and spec.optional:
            return
        if not isinstance(result, _CLASSES[spec.kind]):
            raise self._fault(f"{type(result).__name__} for {name!r}, which is {spec}")
        for array in result if spec.kind == "sequence" else [result]:
            if isinstance(array, np.ndarray) and array.dtype != spec.dtype:
                raise self._fault(f"{array.dtype} for {name!r}, which is {spec}")
        if spec.kind == "tensor" and (has_formula or not spec.admits(result.shape)):
            # A declared shape can be wrong, and a formula is only a hint.
            shape: Any = self._sizes.confirmed(name, inputs).shape
            expected = spec if shape is None else dataclasses.replace(spec, shape=shape)
            if not expected.admits(result.shape):
                raise self._fault(
                    f"shape {format_shape(result.shape)} for {name!r}, which for these inputs "
                    f"is {expected}"
                )

    def _fault(self, what: str) -> RunError:
        return RunError(f"Provider {self._name!r} returned {what}. Report it to its author.")


def _read_only(feed: Any) -> Any:
    if type(feed) is not np.ndarray:
        return [_read_only(item) for item in feed] if type(feed) is list else feed
    view = feed.view()
    view.setflags(write=False)
    return view


def _copied(result: Any, spec: TensorSpec) -> Any:
    array = np.asarray(result)
    return host.normalized(array) if spec.dtype.kind == "O" else array.copy()
