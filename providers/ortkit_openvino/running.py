"""Compiling a graph, keeping the result, and running it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ortkit.errors import LimitError, OrtkitError, ProviderError
from ortkit.plugin import ModelInfo
from ortkit_openvino import sdk
from ortkit_openvino.faults import inputs_that_lose_nan
from ortkit_openvino.settings import Settings

_INT32 = range(-(2**31), 2**31)
_WIDE = ("int64", "uint64", "uint32")
_TAKE_BOUNDS = ("Slice", "StridedSlice", "Minimum", "Maximum")
_SOURCE_LINE = re.compile(r"(?m)^(Exception from|Check .* failed at) \S+$")
_NO_BOUND = 2.0**63  # how exporters write "to the end"
_NARROW = "and OpenVINO computes with 32 bits. Put the nodes that read it in cpu_nodes."


def compile_model(model: ModelInfo, settings: Settings, cache_dir: Path) -> Any:
    core, saved = sdk.core(), cache_dir / "compiled.blob"
    if saved.exists():
        return core.import_model(sdk.package().tensor_from_file(saved), *settings)
    try:
        graph = core.read_model(model.source)
        _refuse_wide_constants(graph)
        compiled = core.compile_model(graph, *settings)
    except OrtkitError:
        raise
    except Exception as error:  # OpenVINO's own classes have no common base
        words = " ".join(_SOURCE_LINE.sub("", str(error)).split()).rstrip(".")
        fix = "If that names a node or an operator, put it in cpu_nodes."
        raise ProviderError(f"OpenVINO cannot compile the model: {words}. {fix}") from error
    if "CACHE_DIR" not in settings.properties:
        try:
            saved.write_bytes(compiled.export_model().getbuffer())
        except (OSError, RuntimeError):  # a full disk, or a device that cannot export
            with suppress(OSError):
                saved.unlink()
    return compiled


class Runner:
    """One request, whose output buffers the next run reuses."""

    def __init__(self, compiled: Any, model: ModelInfo) -> None:
        self._request = compiled.create_infer_request()
        # Ports keep their places, but not their names: an input takes that of a Dropout after it.
        self._inputs = [name for name, _ in zip(model.inputs, compiled.inputs, strict=True)]
        self._outputs = list(model.outputs)
        self._wide = [name for name in self._inputs if model.inputs[name].dtype.name in _WIDE]
        structure = model.structure
        losing = inputs_that_lose_nan(structure.graph) if structure else self._inputs
        self._nan_free = [
            n for n in self._inputs if n in losing and model.inputs[n].dtype.kind == "f"
        ]
        on_cpu = compiled.get_property("EXECUTION_DEVICES") == ["CPU"]
        self._has_one_thread = on_cpu and compiled.get_property("INFERENCE_NUM_THREADS") == 1

    def run(self, feeds: dict[str, Any]) -> Mapping[str, Any]:
        request = self._request
        for name in self._wide:
            if (number := _beyond_int32(feeds[name])) is not None:
                raise LimitError(f"{name!r} holds {number}, {_NARROW}")
        for name in self._nan_free:
            if np.isnan(feeds[name].max(initial=0)):
                raise LimitError(
                    f"{name!r} holds a NaN, which OpenVINO would turn into a plausible number in "
                    "this model. Fill in the missing values, or use provider='cpu'."
                )
        # Giving the feeds to `infer` would make the same copies, with far more work in Python.
        for name, tensor in zip(self._inputs, request.input_tensors, strict=True):
            tensor.shape = feeds[name].shape
            tensor.data[...] = feeds[name]
        if self._has_one_thread:
            # There `infer` drops an error, such as of shapes that do not fit. It then returns the
            # answer of the run before, or crashes.
            request.start_async()
            request.wait()
            results = [tensor.data for tensor in request.output_tensors]
        else:
            results = request.infer(share_outputs=True).values()
        return dict(zip(self._outputs, results, strict=True))


def _beyond_int32(array: Any) -> int | None:
    for index in (array.argmax(), array.argmin()) if array.size else ():  # quicker than max and min
        if (number := array.item(index)) not in _INT32:
            return int(number)
    return None


def _refuse_wide_constants(graph: Any) -> None:
    """OpenVINO would clip them, which is right only for a bound such as the end of a slice."""
    for node in graph.get_ops():
        if node.get_type_name() == "Constant" and node.get_element_type().to_dtype().name in _WIDE:
            readers = [port.get_node().get_type_name() for port in node.output(0).target_inputs]
            numbers = node.data[np.abs(node.data.astype(float)) != _NO_BOUND]
            is_bound = all(each in _TAKE_BOUNDS for each in readers)
            if not is_bound and (number := _beyond_int32(numbers)) is not None:
                raise ProviderError(
                    f"The constant {node.friendly_name!r} holds {number}, {_NARROW}"
                )
