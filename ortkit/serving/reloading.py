"""Replacing a pool's model, once the new one is known to be able to answer its callers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import TYPE_CHECKING

from ortkit._util.text import format_names, printable
from ortkit.errors import ModelError, ProviderError
from ortkit.memory.spec import TensorSpec
from ortkit.model.source import ModelLike, locate
from ortkit.serving.meter import Meter
from ortkit.serving.served import ServedModel
from ortkit.serving.warmup import warm_up
from ortkit.serving.workers import Workers
from ortkit.session import Session, model_of
from ortkit.session.feeds import Feeds
from ortkit.session.signature import Signature

if TYPE_CHECKING:
    from ortkit.serving.pool import SessionOpener

_log = logging.getLogger(__name__)


def reload(
    workers: Workers,
    meter: Meter,
    open_sessions: SessionOpener,
    model: ModelLike,
    samples: Iterable[Feeds] | None,
    outputs: Iterable[str] | None,
) -> None:
    old, started, undo = workers.model, perf_counter(), ExitStack()
    try:
        source = locate(model)
        sessions = open_sessions(source, undo)
        _check_can_replace(old, sessions, printable(source.label))
        new = ServedModel(sessions, source, meter)
        warm_up(new, samples, outputs, lambda: workers.stopping)
        workers.replace_model(new)
    except BaseException as error:
        if workers.model is old:  # Ctrl-C may come just after the swap
            undo.close()
            # The message is left to the caller, as it may quote a sample's values.
            _log.warning("%s goes on serving: a reload raised %s", old.label, type(error).__name__)
        raise
    _log.info("Reloaded: %s replaced %s in %.2f s", new.label, old.label, perf_counter() - started)


def _check_can_replace(old: ServedModel, sessions: Sequence[Session], label: str) -> None:
    if change := _breaking_change(old.signature, model_of(sessions[0]).signature):
        raise ModelError(
            f"{label} cannot replace the model that this Pool serves: {change}. "
            "Make a new Pool for it."
        )
    # A device with no room for both models must not move the service to the CPU unnoticed.
    for before, after in zip(old.sessions, sessions, strict=True):
        if after.device.name != before.device.name:
            reasons = " ".join(after.fallbacks.values())
            raise ProviderError(
                f"{label} would run on {after.device.name}, and this Pool runs on "
                f"{before.device.name}. Make a new Pool for it. {reasons}".rstrip()
            )


def _breaking_change(old: Signature, new: Signature) -> str | None:
    if added := new.required - old.required:
        return f"it also needs {format_names(sorted(added))}"
    for name, spec in old.inputs.items():
        if name not in new.feedable:
            return f"it has no input {name!r}"
        if not _accepts_all(new.feedable[name], spec):
            return f"its input {name!r} is {new.feedable[name]}, not {spec}"
    if lost := old.outputs.keys() - new.outputs.keys():
        return f"it does not give {format_names(sorted(lost))}"
    return None


def _accepts_all(new: TensorSpec, old: TensorSpec) -> bool:
    if (new.kind, new.dtype, new.key_dtype) != (old.kind, old.dtype, old.key_dtype):
        return False
    if new.shape is None or old.shape is None:
        return True
    return len(new.shape) == len(old.shape) and all(
        not isinstance(dim, int) or dim == before
        for dim, before in zip(new.shape, old.shape, strict=True)
    )
