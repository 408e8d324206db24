"""Whether a new model can answer the callers of the one that a pool serves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ortkit._util.text import format_names, format_shape
from ortkit.errors import InputError, ModelError, ProviderError, RunError
from ortkit.memory.spec import Shape, TensorSpec, shapes_conflict
from ortkit.model.names import meaningful_name
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import once_runner
from ortkit.session import model_of
from ortkit.session.feeds import Feeds, ShapesKey
from ortkit.session.signature import Signature

_PROBE_STEP = 96  # free dims are tried at multiples of this, which suit most strides


def check_declared(old: PoolModel, new: PoolModel) -> None:
    _refuse(_declared_change(old.signature, new.signature), new.label)
    # A device with no room for both models must not move the service to the CPU unnoticed.
    for before, after in zip(old.sessions, new.sessions, strict=True):
        if after.device.name != before.device.name:
            reasons = " ".join(after.fallbacks.values())
            raise ProviderError(
                f"{new.label} would run on {after.device.name}, and this Pool runs on "
                f"{before.device.name}. Make a new Pool for it. {reasons}".rstrip()
            )


def check_outputs(old: PoolModel, new: PoolModel, sample: Feeds, outputs: Sequence[str]) -> None:
    _refuse(_shape_change(old, new, sample, outputs), new.label)


def _refuse(change: str | None, label: str) -> None:
    if change:
        raise ModelError(
            f"{label} cannot replace the model that this Pool serves: {change}. "
            "Make a new Pool for it."
        )


def _declared_change(old: Signature, new: Signature) -> str | None:
    """A clause that names the first difference which would break a caller."""
    if added := new.required - old.required:
        return f"it also needs {format_names(sorted(added))}"
    for name, spec in old.inputs.items():
        if name not in new.feedable:
            return f"it has no input {name!r}"
        if not _accepts_all(new.feedable[name], spec):
            return f"its input {name!r} is {new.feedable[name]}, not {spec}"
    if lost := old.outputs.keys() - new.outputs.keys():
        return f"it does not give {format_names(sorted(lost))}"
    for name, spec in old.outputs.items():
        other = new.outputs[name]
        is_new_optional = other.optional and not spec.optional
        is_reshaped = shapes_conflict(spec.shape, other.shape)
        if _type(other) != _type(spec) or is_new_optional or is_reshaped:
            return f"its output {name!r} is {other}, not {spec}"
    return None


def _shape_change(
    old: PoolModel, new: PoolModel, sample: Feeds, outputs: Sequence[str]
) -> str | None:
    """The same for the shapes that outputs really have, which declarations often leave open."""
    before, after = model_of(old.sessions[0]).inferred, model_of(new.sessions[0]).inferred
    probe = _probe_shapes(old.signature)
    given = after.predict(probe)
    for name, shape in before.predict(probe).items():
        if given.get(name, shape) != shape:
            return _differs(name, given[name], shape, probe)
    # Inference cannot follow every graph, so both models also run.
    feeds = {name: value for name, value in sample.items() if name in old.signature.feedable}
    names = [name for name in outputs if name in old.signature.outputs]
    try:
        old_answer = once_runner(old.sessions[0])(feeds, names)
    except (InputError, RunError):
        return None  # the new model may be the cure for that
    new_answer = once_runner(new.sessions[0])(sample, names)
    for name, value in new_answer.items():
        if changed := _classes(value) ^ _classes(old_answer.get(name, value)):
            return f"its output {name!r} differs in the classes {format_names(sorted(changed))}"
    expected, fed = _shapes(old_answer), tuple(_shapes(feeds).items())
    for name, shape in _shapes(new_answer).items():
        if (was := expected.get(name, shape)) == shape:
            continue
        # A size that depends on values, such as a count of boxes, may change with the weights.
        spec = old.signature.outputs[name]
        is_fixed = name in before.predict(fed) or (spec.admits(was) and not spec.admits(shape))
        if is_fixed or len(was) != len(shape):
            return _differs(name, shape, was, fed)
    return None


def _type(spec: TensorSpec) -> tuple[object, ...]:
    return spec.kind, spec.dtype, spec.key_dtype


def _accepts_all(new: TensorSpec, old: TensorSpec) -> bool:
    if _type(new) != _type(old):
        return False
    if new.shape is None or old.shape is None:
        return True
    return len(new.shape) == len(old.shape) and all(
        not isinstance(dim, int) or dim == before
        for dim, before in zip(new.shape, old.shape, strict=True)
    )


def _probe_shapes(signature: Signature) -> ShapesKey:
    """Input shapes in which each free dim has a size of its own."""
    sizes: dict[object, int] = {}

    def size(axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        return sizes.setdefault(meaningful_name(dim) or axis, _PROBE_STEP * (len(sizes) + 1))

    return tuple(
        (name, tuple(size(axis, dim) for axis, dim in enumerate(spec.shape)))
        for name, spec in signature.inputs.items()
        if spec.kind == "tensor" and spec.shape is not None
    )


def _shapes(values: Mapping[str, object]) -> dict[str, Shape]:
    return {name: each.shape for name, each in values.items() if isinstance(each, np.ndarray)}


def _classes(value: object) -> set[str]:
    """Those of a classifier that gives a map of probabilities for each row."""
    row = value[0] if isinstance(value, list) and value else None
    return set(map(str, row)) if isinstance(row, dict) else set()


def _differs(name: str, shape: Shape, was: Shape, inputs: ShapesKey) -> str:
    fed = " and ".join(f"{each!r} is {format_shape(dims)}" for each, dims in inputs)
    return (
        f"its output {name!r} has shape {format_shape(shape)}, not {format_shape(was)}"
        f"{f', when {fed}' if fed else ''}"
    )
