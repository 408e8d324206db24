"""A provider whose SDK is onnx's reference evaluator, and which records what it compiles."""

import onnx
from onnx.reference import ReferenceEvaluator

from ortkit.plugin import ProviderInfo, SessionConfig, hookimpl


class Sdk:
    """`wrap` turns the function that runs a graph into the one that ortkit is given."""

    def __init__(self, refuses=(), wrap=lambda run: run, then=(), name="sdk", **info):
        self.refuses, self.wrap, self.then = refuses, wrap, then
        self.info = ProviderInfo(name=name, api_version=1, **info)
        self.sources, self.graphs = [], []

    @hookimpl
    def ortkit_provider_info(self):
        return self.info

    @hookimpl
    def ortkit_session_config(self, options):
        return SessionConfig.from_options(options, then=self.then)

    @hookimpl
    def ortkit_supports(self, node):
        return node.op_type not in self.refuses

    @hookimpl
    def ortkit_compile(self, model):
        source = model.source
        proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        onnx.checker.check_model(proto)
        self.sources.append(source)
        self.graphs.append(proto.graph)
        evaluator = ReferenceEvaluator(proto)
        names = evaluator.output_names
        return self.wrap(lambda feeds: dict(zip(names, evaluator.run(None, feeds), strict=True)))

    @property
    def compiled(self):
        """The operators of each graph that it was given."""
        return [sorted(node.op_type for node in graph.node) for graph in self.graphs]
