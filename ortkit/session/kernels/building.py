"""From a model with kernel nodes to a program of loaded pieces and kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.external_data_helper import load_external_data_for_tensor

from ortkit._util.text import printable
from ortkit.errors import ModelError, OptionsError, ShapeError
from ortkit.memory.dtypes import element_of
from ortkit.memory.spec import TensorSpec
from ortkit.model import flow
from ortkit.model.cutting import Cut, Piece
from ortkit.model.diagnosis import diagnose
from ortkit.model.external import (
    WEIGHTS_FOLDER,
    ExternalWeights,
    UnreachableError,
    external_weights,
)
from ortkit.model.names import plain_domain
from ortkit.model.reading import read_structure, read_whole
from ortkit.model.source import ModelSource
from ortkit.model.survey import survey
from ortkit.options import MOST_THREADS
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import bridge
from ortkit.session import loading
from ortkit.session.kernels.kernel import Kernel
from ortkit.session.kernels.staged import Ports, Program, Stage, StagedModel, StagedSession
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan
from ortkit.shapes import Edge, Operator, Operators
from ortkit.shapes.graph import infer
from ortkit.shapes.protos import declared_edge

_STOP_SPINNING = "session.force_spinning_stop"


def load(plan: LoadPlan) -> LoadedModel | None:
    """The model with its kernels, or None if no node of it has one."""
    source, options, config = plan.source, plan.options, plan.config
    operators = plan.model.operators()
    try:
        skimmed = read_structure(source)
    except ModelError:  # a plain load will explain it
        return None
    opsets = flow.opset_versions(*skimmed.functions, skimmed)

    def kernel_for(node: NodeProto) -> Operator | None:
        found = operators.find(node.domain, node.op_type, opsets.get(plain_domain(node.domain), 1))
        return found if found and found.kernel else None

    def has_kernel(node: NodeProto) -> bool:
        return kernel_for(node) is not None

    if not any(map(has_kernel, flow.model_nodes(skimmed))):
        return None
    external = _external_weights(source)
    cut = Cut(_read(source, options.dims, external), has_kernel)
    _check_threads(config, pieces=sum(isinstance(step, Piece) for step in cut.steps))
    if loading.forbids_cpu(plan):
        nodes = (step for step in cut.steps if not isinstance(step, Piece))
        raise loading.left_to_cpu(plan, [(f"Python kernel {n.op_type}", n.name) for n in nodes])
    builder = _Builder(cut, plan, external)
    steps = [
        builder.stage(step) if isinstance(step, Piece) else builder.kernel(step, kernel_for(step))
        for step in cut.steps
    ]
    program = Program(steps, builder.constants, plan.instruments)
    plan = builder.as_loaded(plan)
    native = StagedSession(builder.ports(), program, plan.config.run_entries)
    return StagedModel(native, native.signature, plan, plan.model, survey(source, plan.checks))


def _check_threads(config: SessionConfig, pieces: int) -> None:
    threads = pieces * (config.intra_threads + config.inter_threads - 2)
    if threads > 2 * MOST_THREADS:
        raise OptionsError(
            f"Kernels cut this model into {pieces} pieces, which would start {threads} threads, "
            f"and the limit is {2 * MOST_THREADS}. Lower the thread counts."
        )


class _Builder:
    """Builds the steps in order, because each needs the output types of the earlier ones."""

    def __init__(self, cut: Cut, plan: LoadPlan, external: ExternalWeights) -> None:
        self.cut = cut
        self._source = plan.source
        self._folder = external.folder
        # The dims are already fixed in the graph. Each piece has threads of its own, which must
        # not spin while the next step works.
        self._plan = dataclasses.replace(plan, options=plan.options.replace(dims={})).with_entries(
            {_STOP_SPINNING: "1", **external.entries}
        )
        self._latest = self._plan
        self._known = dict(cut.inputs)
        self.constants: dict[str, Any] = {}
        if cut.constants.outputs:
            # The runtime reads them, so that every kind of weight works as it does elsewhere.
            self.constants = self.stage(cut.constants).run({}, None)

    def stage(self, piece: Piece) -> Stage:
        data = self.cut.model_of(piece, self._known).SerializeToString()
        source = ModelSource(self._source.label, data=data)
        internal = set(piece.inputs) - self.cut.inputs.keys()
        self._latest, model = loading.load_graph(self._plan, source, internal)
        proved = _proved_shapes(source)
        for name, type_name, _ in model.native.outputs:
            spec = _confirmed(model.signature.outputs[name], proved.get(name, Edge()))
            self._known.setdefault(name, _value_info(name, spec, type_name))
        return Stage(model, piece.inputs, piece.outputs)

    def kernel(self, node: NodeProto, operator: Operator | None) -> Kernel:
        assert operator is not None
        _read_external_attributes(node, self._source, self._folder)
        declared = {n: self.cut.declared[n].type for n in node.output if n in self.cut.declared}
        edges = {name: declared_edge(self._known[name].type) for name in node.input if name}
        is_fixed = self.constants.keys() - self.cut.overridable
        fixed = {name: self.constants[name] for name in edges if name in is_fixed}
        for name, array in fixed.items():
            edges[name] = dataclasses.replace(edges[name], shape=getattr(array, "shape", None))
        kernel = Kernel(operator, node, declared, edges, fixed)
        self._known.update({n: _value_info(n, spec) for n, spec in kernel.results.items()})
        return kernel

    def as_loaded(self, plan: LoadPlan) -> LoadPlan:
        """The whole model's plan, with what the provider decided when it saw a piece."""
        options = self._latest.options.replace(dims=plan.options.dims)
        return dataclasses.replace(self._latest, options=options)

    def ports(self) -> Ports:
        cut = self.cut
        outputs = {
            name: value if value.type.tensor_type.HasField("shape") else self._known[name]
            for name, value in cut.outputs.items()
        }
        metadata = {entry.key: entry.value for entry in cut.model.metadata_props}
        return Ports(cut.inputs, outputs, metadata, cut.overridable)


def _external_weights(source: ModelSource) -> ExternalWeights:
    try:
        return external_weights(source)
    except UnreachableError:  # the piece that needs them will fail, and be diagnosed
        folder = source.path.parent if source.path else Path()
        return ExternalWeights(folder, {}, {WEIGHTS_FOLDER: str(folder)} if source.path else {})


def _read(source: ModelSource, dims: Mapping[str, int], external: ExternalWeights) -> ModelProto:
    """The model with `dims` fixed. External weights stay in their files."""
    model = read_whole(source, external.locations)
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in dims:
                dim.dim_value = dims[dim.dim_param]
    return model


def _read_external_attributes(node: NodeProto, source: ModelSource, folder: Path) -> None:
    for tensor in (t for attribute in node.attribute for t in (attribute.t, *attribute.tensors)):
        if tensor.data_location == tensor.EXTERNAL:
            try:
                if source.path is None:
                    raise ValueError("the model has no folder")
                load_external_data_for_tensor(tensor, str(folder))
            except (TypeError, ValueError, OSError, onnx.checker.ValidationError) as error:
                problem = f"Cannot read an attribute of {flow.describe_node(node)}: {error}."
                raise diagnose(source, error) or ModelError(printable(problem)) from error


def _proved_shapes(piece: ModelSource) -> Mapping[str, Edge]:
    try:
        return infer(piece, Operators(), strict=False)
    except (ModelError, ShapeError):  # too deeply nested to follow, which a run does not mind
        return {}


def _confirmed(spec: TensorSpec, proved: Edge) -> TensorSpec:
    """Keep only the inferred sizes: the runtime's can be wrong, and later steps enforce them."""
    if spec.kind != "tensor" or spec.shape is None:
        return spec
    dims = proved.shape or (None,) * len(spec.shape)
    return dataclasses.replace(spec, shape=tuple(d if isinstance(d, int) else None for d in dims))


def _value_info(name: str, spec: TensorSpec, type_name: str = "") -> ValueInfoProto:
    if spec.kind != "tensor" or spec.optional:
        return helper.make_value_info(name, bridge.parse_type(type_name))
    # The runtime would trust a dim's name, and exporters give one name to unrelated dims.
    shape = spec.shape and [dim if isinstance(dim, int) else None for dim in spec.shape]
    return helper.make_tensor_value_info(name, element_of(spec.dtype).code, shape)
