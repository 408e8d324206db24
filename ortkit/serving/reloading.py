"""Replacing a pool's model, once the new one is known to be able to answer its callers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import TYPE_CHECKING

from ortkit._util.text import printable
from ortkit.errors import ModelError, ProviderError
from ortkit.model.source import ModelLike, locate, unchanged
from ortkit.serving.compatibility import declared_change, shape_change
from ortkit.serving.meter import Meter
from ortkit.serving.served import ServedModel
from ortkit.serving.warmup import warm_up
from ortkit.serving.workers import Workers
from ortkit.session import Session, model_of
from ortkit.session.feeds import Feeds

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
        with unchanged(source.label, [source.path]):
            sessions = open_sessions(source, undo)
            _check_can_replace(old, sessions, printable(source.label))
            new = ServedModel(sessions, source, meter)
        names = new.signature.select(outputs)
        sample = warm_up(new, samples, names, lambda: workers.stopping)
        _refuse(shape_change(old, new, sample, names), new.label)
        workers.replace_model(new)
    except BaseException as error:
        if workers.model is old:  # Ctrl-C may come just after the swap
            undo.close()
            # The message is left to the caller, as it may quote a sample's values.
            _log.warning("%s goes on serving: a reload raised %s", old.label, type(error).__name__)
        raise
    _log.info("Reloaded: %s replaced %s in %.2f s", new.label, old.label, perf_counter() - started)


def _check_can_replace(old: ServedModel, sessions: Sequence[Session], label: str) -> None:
    _refuse(declared_change(old.signature, model_of(sessions[0]).signature), label)
    # A device with no room for both models must not move the service to the CPU unnoticed.
    for before, after in zip(old.sessions, sessions, strict=True):
        if after.device.name != before.device.name:
            reasons = " ".join(after.fallbacks.values())
            raise ProviderError(
                f"{label} would run on {after.device.name}, and this Pool runs on "
                f"{before.device.name}. Make a new Pool for it. {reasons}".rstrip()
            )


def _refuse(change: str | None, label: str) -> None:
    if change:
        raise ModelError(
            f"{label} cannot replace the model that this Pool serves: {change}. "
            "Make a new Pool for it."
        )
