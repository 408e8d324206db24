"""The hook arguments that depend on the model. Each part is worked out when it is first read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ortkit._util.text import printable
from ortkit.errors import ModelError, ProviderError
from ortkit.memory.spec import TensorSpec
from ortkit.model.external import WEIGHTS_FOLDER, weight_digests
from ortkit.model.source import ModelSource

if TYPE_CHECKING:
    from onnx import ModelProto


class ModelInfo:
    """The graph that is about to be loaded: the model, its fused form, or one piece of it."""

    def __init__(
        self,
        source: ModelSource,
        dims: Mapping[str, int],
        entries: Mapping[str, str],
        scratch: Callable[[], Path],
    ) -> None:
        self._source, self._dims, self._entries, self._scratch = source, dims, entries, scratch

    @cached_property
    def source(self) -> Path | bytes:
        """Its file, or its bytes if it has none, which then hold its external weights too.

        If those bytes would be over 2 GB, it is a temporary file that lasts until the load ends.
        """
        folder = self._entries.get(WEIGHTS_FOLDER)
        if self._source.path or not folder or self._source.is_ort_format:
            return self._source.path or self._source.data or b""
        from ortkit.model.reading import with_own_weights  # imports onnx

        return with_own_weights(self._source, Path(folder), self._scratch)

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """Its declared inputs, with `Options.dims` fixed. ProviderError for an .ort file."""
        return self._declared[0]

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Its declared outputs, likewise."""
        return self._declared[1]

    @cached_property
    def digest(self) -> str:
        """A SHA-256 in hex, which changes with its graph and weights, external ones included."""
        import hashlib  # loads OpenSSL, which most sessions never need

        own, *weights = self._source.sha256(), *weight_digests(self._source, self._entries)
        return hashlib.sha256("".join([own, *weights]).encode()).hexdigest() if weights else own

    @property
    def structure(self) -> ModelProto | None:
        """A copy with the values of its small tensors only. None for an .ort or a damaged file."""
        from ortkit.model.reading import read_structure  # imports onnx

        try:
            return read_structure(self._source)
        except ModelError:
            return None

    @property
    def is_compiled(self) -> bool:
        """Whether it is an EPContext file, which the runtime refuses to compile again."""
        nodes = model.graph.node if (model := self.structure) else ()
        return any(node.op_type == "EPContext" for node in nodes)

    @cached_property
    def _declared(self) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
        from ortkit.analysis.ports import declared_specs  # imports onnx

        if self._source.is_ort_format:
            raise ProviderError(
                f"The provider needs the inputs and outputs of {printable(self._source.label)}, "
                "which cannot be read from an .ort file. Use its .onnx original."
            )
        inputs, outputs = declared_specs(self._source)
        return self._fixed(inputs), self._fixed(outputs)

    def _fixed(self, specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        def fixed(spec: TensorSpec) -> TensorSpec:
            dims = [self._dims.get(d, d) if isinstance(d, str) else d for d in spec.shape or ()]
            return dataclasses.replace(spec, shape=tuple(dims)) if dims else spec

        return {name: fixed(spec) for name, spec in specs.items()}


class ModelArguments(NamedTuple):
    """Where one provider's hooks get `model` and `cache_dir` from."""

    model: ModelInfo
    cache_dir: Callable[[], Path]
