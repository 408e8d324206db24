"""Model: what is known about one model, with each fact worked out when it is first needed.

A load makes one, and its sessions keep it. Pools, samples and tools ask it, and do not read the
file again. Only the graph and what follows from it import onnx, which a plain session never needs.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ortkit._util.files import version_of
from ortkit.errors import ModelError
from ortkit.memory.spec import TensorSpec
from ortkit.model.external import weight_files
from ortkit.model.outline import Outline, outline_if_any
from ortkit.model.source import ModelSource

if TYPE_CHECKING:
    from ortkit.analysis import ModelAnalysis
    from ortkit.model.graph import Graph
    from ortkit.shapes import Operators

_LARGEST_MODEL_KEPT_WHOLE = 2**20


def no_operators() -> Operators:
    from ortkit.shapes import Operators

    return Operators()


class Model:
    """A model's outline, graph, shapes and analysis. They last whatever becomes of its files.

    Args:
        source: The model. If it is bytes, they are not kept alive.
        operators: Gives the custom operators that the model may use.
    """

    def __init__(
        self, source: ModelSource, operators: Callable[[], Operators] = no_operators
    ) -> None:
        self.label, self.operators = source.label, operators
        self._given = weakref.ref(source)
        self._file = source if source.path else None
        self._versions = {file: version_of(file) for file in (source.path, *weight_files(source))}
        self._copy = ModelSource(source.label, data=_small_copy(source))
        self._analyses: dict[object, ModelAnalysis] = {}

    @property
    def given(self) -> ModelSource:
        """What to load. If that is bytes, whoever made this Model must still be holding them."""
        given = self._file or self._given()
        assert given is not None
        return given

    @property
    def source(self) -> ModelSource:
        """The model as it was given. Once that is gone or changed, a copy without large weights."""
        is_unchanged = all(version_of(file) == was for file, was in self._versions.items())
        return (is_unchanged and (self._file or self._given())) or self._copy

    @cached_property
    def outline(self) -> Outline | None:
        """None for an .ort or a damaged file."""
        return outline_if_any(self.source)

    @cached_property
    def graph(self) -> Graph | None:
        """With its functions inlined and no guards. None for an .ort or a damaged file."""
        from ortkit.model.graph import read_graph

        # A file is better than the copy, as small external tensors are found beside it.
        return read_graph(self.source, guards=False)

    def analysis(self, inputs: Mapping[str, TensorSpec] | None = None) -> ModelAnalysis:
        """The shapes and the meaning of the inputs: a session's, or else the declared ones."""
        from ortkit.analysis import ModelAnalysis

        key = None if inputs is None else tuple(inputs.items())
        if key not in self._analyses:
            self._analyses[key] = ModelAnalysis(self, inputs)
        return self._analyses[key]


def _small_copy(source: ModelSource) -> bytes:
    """Empty for an .ort file, and for a damaged one, which loading it will explain."""
    if source.is_ort_format:
        return b""
    with suppress(ValueError, ModelError), source.open() as file:
        start = file.read(_LARGEST_MODEL_KEPT_WHOLE)
        return source.skimmed() if file.read(1) else source.data or start
    return b""


NO_MODEL = Model(ModelSource("<closed>", data=b""))
"""What a closed session keeps, so that the graph's memory is freed."""
