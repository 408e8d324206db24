"""Batch inference on Ray Data, which does the scheduling. docs/ray.md is the manual."""

from __future__ import annotations

import importlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from ortkit._util import ray_batches
from ortkit._util.machine import usable_cores
from ortkit._util.scratch import working_folder
from ortkit._util.text import format_shape, printable, suggest, warn_caller
from ortkit.analysis.coupling.conditions import Conditions
from ortkit.engine import Engine, resolve
from ortkit.errors import InputError, ModelError, OrtkitError, RunError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.model.external import external_names
from ortkit.model.source import ModelLike, ModelSource, locate
from ortkit.options import Options
from ortkit.serving.batching.plans import prove_rows
from ortkit.session import Session, model_of

__all__ = ["Predictor", "StoredModel", "put"]

_PART_BYTES = 16 * 2**20


@dataclass(frozen=True)
class StoredModel:
    """A model in Ray's object store. `put` makes one, and `Predictor` takes it."""

    _label: str
    _file_name: str
    # The ObjectRefs of each file's parts, by its path within the model's folder.
    _files: Mapping[str, Sequence[Any]] = field(repr=False)


def put(model: ModelLike) -> StoredModel:
    """Copy a model and its external weights to Ray's object store, where any node can get them."""
    source = locate(model)
    if source.path is None:
        return StoredModel(source.label, "model", {"model": _put_parts(source)})
    folder = source.path.parent
    weights = [ModelSource(name, folder / name) for name in _weight_files(source, folder)]
    files = {source.path.name: _put_parts(source)} | {w.label: _put_parts(w) for w in weights}
    return StoredModel(source.label, source.path.name, files)


class Predictor:
    """A class for `Dataset.map_batches`: columns feed the inputs of the same names.

    Args:
        model: What `put` returned, or a model that every node can read.
        options: As for `Engine.session`, with other keywords as overrides.
        outputs: The outputs to add as columns. By default, all.
        keep: The columns to pass on. By default, those that are not inputs.
    """

    def __init__(
        self,
        model: StoredModel | ModelLike,
        options: Options | None = None,
        *,
        outputs: Iterable[str] | None = None,
        keep: Iterable[str] | None = None,
        **overrides: Any,
    ) -> None:
        options = _within_reservation(resolve(options, overrides))
        verify = options.batching is None or options.batching.verify
        is_in_ray_data = _actor_context() is not None and "ray.data" in sys.modules
        with _on_this_node(model) as source:
            self.session: Session = Engine().session(source, options)
            """The loaded model, for a subclass that feeds it another way."""
            self._outputs = model_of(self.session).signature.select(outputs)
            self._free_outputs = {
                name for name in self._outputs if _is_free(self.session.outputs[name])
            }
            self._varying = self._vary_for_one_input_shape(source) if is_in_ray_data else set()
            leading = [spec.shape[0] for spec in self.session.inputs.values() if spec.shape]
            self._fixed_rows = next((dim for dim in leading if isinstance(dim, int)), None)
            needs_proof = verify and self._fixed_rows != 1
            self._conditions = self._prove_rows(source) if needs_proof else Conditions()
        self._keep = None if keep is None else [keep] if isinstance(keep, str) else list(keep)
        if is_in_ray_data:
            ray_batches.wrap_conversions()

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """The columns of one batch in, and those of its results out: dicts, or Arrow tables."""
        if isinstance(batch, Mapping):
            return self._add_outputs(batch, self._varying)
        if (arrow := sys.modules.get("pyarrow")) and isinstance(batch, arrow.Table):
            _ray()  # its conversions are used
            results = self._add_outputs(ray_batches.to_arrays(batch), self._free_outputs)
            return cast("dict[str, Array]", ray_batches.to_table(results))
        raise InputError(
            f"A batch is a dict of arrays or an Arrow table, not {type(batch).__name__}. "
            'Pass batch_format="numpy" or "pyarrow" to map_batches.'
        )

    def _prove_rows(self, source: ModelSource) -> Conditions | None:
        """Ray chooses which rows share a batch. They share a run if they meet these conditions."""
        proved = prove_rows(self.session, self.session.inputs, self._outputs)
        if not isinstance(proved, str):
            return proved
        warn_caller(
            f"The rows of {printable(source.label)} will run one at a time, since they are not "
            f"proved to be independent: {proved}. If you know that they are, pass "
            "batching=ortkit.Batching(verify=False)."
        )
        return None

    def _vary_for_one_input_shape(self, source: ModelSource) -> set[str]:
        """The outputs in which a row's shape depends on values, or on the number of rows."""
        names = set()
        for name in self._free_outputs:
            rows, *dims = self.session.outputs[name].shape or [None]
            if isinstance(rows, str) and rows in dims:
                names.add(name)
        with suppress(OrtkitError):  # an .ort file, or a graph that inference cannot follow
            if self._free_outputs:
                names |= self._free_outputs & Engine().infer_shapes(source).value_dependent
        return names

    def _add_outputs(self, batch: Mapping[str, Array], varying: set[str]) -> dict[str, Array]:
        """`varying` names the outputs that are stored with a free shape even for dense inputs."""
        kept = self._kept(batch)
        columns = {
            name: _column(batch, name, f"the input {name!r}")
            for name, spec in self.session.inputs.items()
            if name in batch or not spec.optional
        }
        rows = max(map(len, batch.values()), default=0)
        nested = [name for name, column in columns.items() if _holds_arrays(column)]
        if nested:
            results, varying = self._run_by_shape(columns, nested, rows), self._free_outputs
        else:
            results = self._run(columns, rows)
        return kept | results | {n: ray_batches.with_free_shape(results[n]) for n in varying}

    def _kept(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        names = self._keep
        if names is None:
            names = [name for name in batch if name not in self.session.inputs]
        for name in names:
            if name in self._outputs:
                raise InputError(
                    f"The output {name!r} would replace the column of that name. "
                    "Rename the column, or list the others in keep."
                )
        return {name: _column(batch, name, f"{name!r} in keep") for name in names}

    def _run(self, feeds: Mapping[str, Array], rows: int) -> dict[str, Array]:
        fixed = self._fixed_rows
        most = 1 if self._conditions is None or self._conditions.unmet(feeds) else fixed or rows
        if not rows or (rows <= most and fixed in (None, rows)):
            return self._run_once(feeds, rows)
        parts = []
        for start in range(0, rows, most):
            own = np.arange(start, min(start + most, rows))
            taken = np.resize(own, fixed or len(own))  # repeated rows fill a fixed batch
            results = self._run_once(
                {name: each[taken] for name, each in feeds.items()}, len(taken)
            )
            parts.append({name: column[: len(own)] for name, column in results.items()})
        return {name: _joined([part[name] for part in parts]) for name in self._outputs}

    def _run_once(self, feeds: Mapping[str, Array], rows: int) -> dict[str, Array]:
        results = self.session.run(feeds, self._outputs)
        return {name: _as_column(name, value, rows) for name, value in results.items()}

    def _run_by_shape(
        self, columns: Mapping[str, Array], nested: Sequence[str], rows: int
    ) -> dict[str, Array]:
        """Rows of one shape run together. Padding them all to one could change their answers."""
        cells = {name: [_dense(name, cell) for cell in columns[name]] for name in nested}
        groups = defaultdict(list)
        for row in range(rows):
            groups[tuple(cells[name][row].shape for name in nested)].append(row)
        answers = {name: np.empty(rows, object) for name in self._outputs}
        for group in groups.values():
            feeds = {name: column[group] for name, column in columns.items()}
            feeds |= {name: np.stack([cells[name][row] for row in group]) for name in nested}
            for name, column in self._run(feeds, len(group)).items():
                for row, answer in zip(group, column, strict=True):
                    answers[name][row] = answer
        return {name: self._typed(name, column) for name, column in answers.items()}

    def _typed(self, name: str, cells: Array) -> Array:
        """Dense if the model fixes a row's shape, so that every batch has one type of column."""
        spec = self.session.outputs[name]
        is_dense = not _is_free(spec) and len({np.shape(cell) for cell in cells}) == 1
        return np.array(list(cells), spec.dtype) if is_dense else cells


def _joined(parts: Sequence[Array]) -> Array:
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return np.fromiter((row for part in parts for row in part), object)


def _is_free(spec: TensorSpec) -> bool:
    """Whether the model leaves the shape of an output's rows open."""
    if spec.kind != "tensor" or spec.shape is None:
        return True
    return not all(isinstance(dim, int) for dim in spec.shape[1:])


def _ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise OrtkitError(
            'Ray is not installed. Run: pip install "ray[data]" '
            '(it is what the extra "ortkit[ray]" installs)'
        ) from None


def _actor_context() -> Any:
    """Ray's context inside an actor, and otherwise None. Asking outside one could start Ray."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context if context.get_actor_id() else None


def _within_reservation(options: Options) -> Options:
    """Ray does not confine an actor to its CPUs, so by default each would use the whole node."""
    context = _actor_context()
    if context is None or options.intra_threads is not None:
        return options
    cores = min(int(context.get_assigned_resources().get("CPU", 0)), usable_cores())
    return options.replace(intra_threads=max(1, cores - (options.inter_threads or 1) + 1))


def _weight_files(source: ModelSource, folder: Path) -> list[str]:
    names = external_names(source)
    for name in names:
        where = f"{printable(source.label)} keeps weights in {name!r}"
        if Path(name).anchor or os.pardir in Path(name).parts:
            raise ModelError(f"{where}, outside its own folder. Save them beside the model.")
        if not (folder / name).is_file():
            raise ModelError(f"{where}, which is missing. Put it in {printable(str(folder))}.")
    return names


def _put_parts(source: ModelSource) -> list[Any]:
    """In parts, so that no process holds a whole file. Actors read arrays without a copy."""
    ray = _ray()
    with source.open() as file:
        parts = iter(lambda: file.read(_PART_BYTES), b"")
        return [ray.put(np.frombuffer(part, np.uint8)) for part in parts]


@contextmanager
def _on_this_node(model: StoredModel | ModelLike) -> Iterator[ModelSource]:
    """The model, while it loads. Files go at once after that: a killed actor cannot clean up."""
    if not isinstance(model, StoredModel):
        yield _located(model)
        return
    with working_folder() as folder:
        for name, parts in model._files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(map(_ray().get, parts))
        yield ModelSource(model._label, folder / model._file_name)


def _located(model: ModelLike) -> ModelSource:
    try:
        return locate(model)
    except ModelError as error:
        if _actor_context() is None:
            raise
        raise ModelError(
            f"{error} If only the driver can reach the model, pass ortkit.ray.put(model) instead."
        ) from None


def _column(batch: Mapping[str, Array], name: str, what: str) -> Array:
    if name not in batch:
        raise InputError(f"The batch has no column for {what}. {suggest(name, batch)}")
    return np.asarray(batch[name])


def _holds_arrays(column: Array) -> bool:
    """Whether each cell is an object of its own, which is how Ray hands over a column of lists."""
    is_flat = column.dtype == object and column.ndim == 1
    return is_flat and not all(isinstance(cell, str | bytes) for cell in column)


def _dense(name: str, cell: Any) -> Array:
    """A cell as one array, even if it is a list of lists."""
    if cell is None:
        raise InputError(f"The column {name!r} has a null. Fill it, or filter out its row.")
    array = np.asarray(cell, object if isinstance(cell, str | bytes) else None)
    if not _holds_arrays(array):
        return array
    items = [_dense(name, item) for item in array]
    if len({item.shape for item in items}) > 1:
        raise InputError(f"A cell of {name!r} has lists of several lengths. Give them one length.")
    return np.stack(items)


def _as_column(name: str, value: Any, rows: int) -> Array:
    column = np.fromiter(value, object) if isinstance(value, list) else np.asarray(value)
    if column.shape[:1] != (rows,):
        raise RunError(
            f"The output {name!r} has shape {format_shape(column.shape)}, so it has no row for "
            f"each of the {rows} that were run. List the others in outputs."
        )
    return column
