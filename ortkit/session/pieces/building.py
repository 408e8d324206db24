"""From a model and the lanes of its nodes to a program of loaded pieces."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor

from ortkit._util.machine import usable_cores
from ortkit._util.text import printable
from ortkit.analysis.lookups import SizedLookups
from ortkit.device import Tensor
from ortkit.errors import ModelError, OptionsError
from ortkit.lazy_model import Model
from ortkit.memory.spec import TensorSpec
from ortkit.model import flow
from ortkit.model.cutting import ALONE, CPU, Cut, Piece
from ortkit.model.diagnosis import diagnose
from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.reading import LARGEST_FILE, read_structure, read_whole
from ortkit.model.source import ModelSource
from ortkit.model.survey import survey
from ortkit.options import MOST_THREADS
from ortkit.runtime import NativeSession, RunControl, bridge
from ortkit.session import chain, loading
from ortkit.session.fallback import left_to_cpu
from ortkit.session.loaded import PYTHON, LoadedModel
from ortkit.session.pieces import compiled
from ortkit.session.pieces.kernel import Kernel
from ortkit.session.pieces.lanes import Lanes, is_guard
from ortkit.session.pieces.staged import Ports, Program, StagedModel, StandInSession, Step
from ortkit.session.plan import LoadPlan
from ortkit.shapes import Edge
from ortkit.shapes.protos import declaration, declared_edge

_STOP_SPINNING = "session.force_spinning_stop"


def load(plan: LoadPlan) -> LoadedModel | None:
    """None if the runtime is to load the whole model on the plan's provider."""
    compiles = plan.provider.compiles
    if plan.source.is_ort_format:
        need = f"Provider {plan.provider.name!r}" if compiles else "cpu_nodes"
        raise (ModelError if compiles else OptionsError)(
            f"{need} needs a model's graph, and {printable(plan.source.label)} is an .ort file. "
            "Use its .onnx original."
        )
    # The runtime's pieces get their guards as they load. An SDK's are cut out for the CPU.
    source = loading.guarded_source(plan) if compiles else plan.source
    try:
        structure = read_structure(source)
    except ModelError as error:
        raise diagnose(source, error) or error from None
    lanes = Lanes(plan, structure)
    if lanes.are_all_first and not compiles:
        return None
    # An output that is an input or a weight is no work for an SDK, and some refuse it.
    computed = flow.producers(structure.graph.node)
    is_whole = lanes.are_all_first and all(each.name in computed for each in structure.graph.output)
    why = "an SDK compiles the graph" if compiles else "the model is cut into pieces"
    builder = _Builder(plan.without("fuse", why), source, lanes)
    settled, native = builder.whole(structure) if is_whole else builder.in_pieces()
    settled = settled._replace(options=settled.options.replace(dims=plan.options.dims))
    return StagedModel(native, native.signature, settled, plan.model, survey(source, plan.checks))


class _Builder:
    """Loads the pieces in order, because each needs the output types of the earlier ones."""

    def __init__(self, plan: LoadPlan, source: ModelSource, lanes: Lanes) -> None:
        """`source` is the plan's model, with any guards that must be cut out of it."""
        self._plan, self._source, self._lanes = plan, source, lanes
        self._folder, self._locations = _external_weights(source, plan)
        self._plans: dict[int, LoadPlan] = {}
        self._settled: dict[int, LoadPlan] = {}
        self._natives: list[NativeSession] = []
        self._known: dict[str, ValueInfoProto] = {}
        self._constants: dict[str, Any] = {}

    def whole(self, original: ModelProto) -> tuple[LoadPlan, StandInSession]:
        """An SDK gets the model's own file if it can, which it may read faster than bytes."""
        plan, source = self._plan, self._source
        if original.functions or plan.options.dims:
            model = self._read()
            source = self._source_of(model)
        else:
            model = original
        weights = flow.weight_names(model.graph)
        ports = Ports(
            {value.name: value for value in model.graph.input if value.name not in weights},
            {v.name: v if _has_rank(v) else self._typed(v) for v in model.graph.output},
            _metadata(model),
        )
        return compiled.load(plan, source, plan.model, ports)

    def in_pieces(self) -> tuple[LoadPlan, StandInSession]:
        cut, lanes = Cut(self._read(), self._lanes.of), self._lanes
        kernels = [piece.nodes[0] for piece in cut.pieces if piece.lane == ALONE]
        for node in kernels:
            _check_at_top(node, lanes)
        refused = [
            (node.op_type, flow.node_name(node))
            for outer in cut.nodes
            if lanes.of(outer) == CPU and not lanes.is_named(outer)
            for node in flow.all_nodes([outer])
            if not is_guard(node)
        ]
        if self._plan.forbids_cpu and (refused or kernels):
            in_python = [(f"Python kernel {node.op_type}", node.name) for node in kernels]
            raise left_to_cpu(self._plan, refused + in_python)
        for lane in {CPU, *(piece.lane for piece in cut.pieces)} - {ALONE}:
            self._plans[lane] = self._plan_for(lane, len(cut.pieces) - len(kernels))

        self._known.update(cut.inputs)
        if cut.constants.outputs:
            # The runtime reads them, so that every kind of weight works as it does elsewhere.
            self._constants.update(self._step(cut, cut.constants).run({}, None))
            self._natives.clear()
        steps = [self._step(cut, piece) for piece in cut.pieces]
        needed = {*cut.outputs, *(name for step in steps for name in step.inputs)}
        constants = {name: value for name, value in self._constants.items() if name in needed}

        plan, pieces = self._as_loaded(), self._natives
        outputs = {n: v if _has_rank(v) else self._known[n] for n, v in cut.outputs.items()}
        ports = Ports(cut.inputs, outputs, _metadata(cut.model), cut.overridable)
        native = StandInSession(ports, plan.config.run_entries)
        graph = plan.model.graph if plan.provider.compiles else None
        lookups = SizedLookups(graph, plan.model.operators()) if graph else None
        native.serve(
            Program(steps, constants, lookups),
            placement=sum((piece.placement for piece in pieces), Counter({PYTHON: len(kernels)})),
            pieces=pieces,
            only_on_cpu=not refused and all(piece.only_on_cpu for piece in pieces),
        )
        native.cpu_nodes = refused + [node for piece in pieces for node in piece.cpu_nodes]
        return plan, native

    def _read(self) -> ModelProto:
        """The model with `dims` fixed. External weights stay in their files."""
        model = self._lanes.expanded(read_whole(self._source, self._locations))
        graph, dims = model.graph, self._plan.options.dims
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param in dims:
                    dim.dim_value = dims[dim.dim_param]
        if self._plan.provider.compiles:  # an SDK takes every weight for a constant
            weights = flow.weight_names(graph)
            inputs = [value for value in graph.input if value.name not in weights]
            del graph.input[:]
            graph.input.extend(inputs)
            model.ir_version = max(model.ir_version, 4)  # before which weights had to be inputs
        return model

    def _source_of(self, model: ModelProto) -> ModelSource:
        return ModelSource(self._source.label, data=model.SerializeToString(), folder=self._folder)

    def _plan_for(self, lane: int, pieces: int) -> LoadPlan:
        plan = self._lanes.plan(lane)
        intra, inter = plan.config.intra_threads, plan.config.inter_threads
        most = max(1, 2 * MOST_THREADS // max(pieces, 1) - inter + 2)
        if intra > max(most, usable_cores()):
            raise OptionsError(
                f"This model is cut into {pieces} pieces, each with threads of its own, and a "
                f"session may start {2 * MOST_THREADS}. Lower intra_threads to {most}."
            )
        # The dims are already fixed in the graph.
        options = plan.options.replace(dims={}, fuse=False, intra_threads=min(intra, most))
        config = dataclasses.replace(plan.config, intra_threads=min(intra, most))
        # A piece's threads must not spin while the next piece works.
        return plan._replace(options=options, config=config, entries={_STOP_SPINNING: "1"})

    def _as_loaded(self) -> LoadPlan:
        """The whole model's plan, with what the providers decided when they saw their pieces."""
        plan = self._settled.get(0, self._plan)
        links = list(plan.links or [chain.ChainMember(plan.device, plan.options, plan.config)])
        links += [link for lane, own in self._settled.items() if lane > 0 for link in own.links]
        unapplied = {**self._plan.unapplied, **plan.unapplied}
        config = chain.combined(links)
        return plan._replace(links=links, config=config, unapplied=unapplied)

    def _step(self, cut: Cut, piece: Piece) -> Step:
        if piece.lane == ALONE:
            return self._kernel_step(cut, piece)
        # A constant that another lane had to compute becomes a weight, if there is room for it.
        folded = {n: self._constants.get(n) for n in piece.inputs if n not in cut.overridable}
        arrays = {name: value for name, value in folded.items() if isinstance(value, np.ndarray)}
        if sum(array.nbytes for array in arrays.values()) > LARGEST_FILE // 2:
            arrays = {}
        piece = piece._replace(inputs=[name for name in piece.inputs if name not in arrays])
        model = cut.model_of(piece, self._known)
        model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in arrays.items())
        if self._plans[piece.lane].provider.compiles:
            return self._compiled_step(cut, piece, model)
        internal = set(piece.inputs) - cut.inputs.keys()
        plan, loaded = loading.load(self._plans[piece.lane], self._source_of(model), internal)
        for name, type_name, _ in loaded.native.outputs:
            spec = loaded.signature.outputs[name]
            self._known.setdefault(name, _confirmed(name, spec, type_name, self._lanes.shapes))
        self._settled[piece.lane] = plan
        self._natives.append(loaded.native)

        def run(feeds: dict[str, Any], control: RunControl) -> dict[str, Any]:
            for name, feed in feeds.items():
                if isinstance(feed, Tensor) and feed.device is not loaded.device:
                    feeds[name] = feed.to_numpy()
            return loaded.run(feeds, None, control)

        return Step(run, piece.inputs, piece.outputs)

    def _compiled_step(self, cut: Cut, piece: Piece, model: ModelProto) -> Step:
        names = piece.outputs
        outputs = {n: self._typed(cut.declared.get(n) or ValueInfoProto(name=n)) for n in names}
        self._known.update(outputs)
        del model.graph.output[:]
        model.graph.output.extend(outputs.values())
        source, ports = self._source_of(model), {name: self._known[name] for name in piece.inputs}
        self._settled[piece.lane], native = compiled.load(
            self._plans[piece.lane],
            source,
            Model(source, self._plan.model.operators),
            Ports(ports, outputs, {}),
        )
        self._natives.append(native)

        def run(feeds: dict[str, Any], control: RunControl) -> dict[str, Any]:
            return dict(zip(names, native.run(names, feeds, control), strict=True))

        return Step(run, piece.inputs, names)

    def _kernel_step(self, cut: Cut, piece: Piece) -> Step:
        (node,), operator = piece.nodes, self._lanes.kernel(piece.nodes[0])
        assert operator is not None
        _read_external_attributes(node, self._source, self._folder)
        declared = {n: cut.declared[n].type for n in node.output if n in cut.declared}
        edges = {name: declared_edge(self._known[name].type) for name in piece.inputs}
        is_fixed = self._constants.keys() - cut.overridable
        fixed = {name: self._constants[name] for name in edges if name in is_fixed}
        for name, array in fixed.items():
            edges[name] = dataclasses.replace(edges[name], shape=getattr(array, "shape", None))
        kernel = Kernel(operator, node, declared, edges, fixed)
        self._known.update({name: declaration(name, edge) for name, edge in kernel.results.items()})
        run = self._plan.instruments.watch(kernel.run, flow.node_name(node), node.op_type, PYTHON)
        return Step(lambda feeds, _: run(feeds), piece.inputs, piece.outputs)

    def _typed(self, declared: ValueInfoProto) -> ValueInfoProto:
        """An output of an SDK's graph. Its sizes are inferred, as declared ones may be wrong."""
        found = declaration(declared.name, self._lanes.shapes.get(declared.name, Edge()))
        declared = copy.deepcopy(declared)
        for dim in declared.type.tensor_type.shape.dim:
            dim.Clear()
        for value in (*filter(_has_rank, (found, declared)), found, declared):
            if declared_edge(value.type).dtype is not None:
                return value
        raise ModelError(
            f"The type of {declared.name!r}, which provider {self._plan.provider.name!r} computes, "
            "cannot be inferred. Declare it in the model, or give the engine an Operator for it."
        )


def _check_at_top(outer: NodeProto, lanes: Lanes) -> None:
    for node in flow.all_nodes(inner for body in flow.bodies(outer) for inner in body.node):
        if lanes.kernel(node):
            raise ModelError(
                printable(
                    f"A Python kernel cannot run inside a control-flow body, and "
                    f"{flow.describe_node(node)} is inside {flow.describe_node(outer)}. "
                    "Move it out, or compile the operator and give it in op_libraries."
                )
            )


def _has_rank(value: ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.HasField("shape"))


def _metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _external_weights(source: ModelSource, plan: LoadPlan) -> tuple[Path | None, Mapping[str, str]]:
    """Their folder, and each file's real place within it."""
    try:
        external = external_weights(source)
    except UnreachableError as error:
        # The runtime refuses a piece whose weights are missing or out of bounds. An SDK may not.
        if plan.provider.compiles and source.path:
            problem = f"{printable(source.label)} cannot be loaded: {error}."
            raise diagnose(source, error) or ModelError(problem) from error
        return source.path.parent if source.path else source.folder, {}
    return external.folder if external.locations else None, external.locations


def _read_external_attributes(node: NodeProto, source: ModelSource, folder: Path | None) -> None:
    for tensor in (t for attribute in node.attribute for t in (attribute.t, *attribute.tensors)):
        if tensor.data_location == tensor.EXTERNAL:
            try:
                if folder is None:
                    raise ValueError("the model has no folder")
                load_external_data_for_tensor(tensor, str(folder))
            except (TypeError, ValueError, OSError, onnx.checker.ValidationError) as error:
                problem = f"Cannot read an attribute of {flow.describe_node(node)}: {error}."
                raise diagnose(source, error) or ModelError(printable(problem)) from error


def _confirmed(
    name: str, spec: TensorSpec, type_name: str, inferred: Mapping[str, Edge]
) -> ValueInfoProto:
    """Keep only the inferred sizes: the runtime's can be wrong, and later steps enforce them."""
    if spec.kind != "tensor" or spec.optional:
        return helper.make_value_info(name, bridge.parse_type(type_name))
    shape = inferred.get(name, Edge()).shape
    if shape is None and spec.shape is not None:
        shape = (None,) * len(spec.shape)
    return declaration(name, Edge(shape, spec.dtype))
