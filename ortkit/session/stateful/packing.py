"""Steps of several tokens for GroupQueryAttention, which reads each row from its cache's front.

A step's padding is moved behind its real tokens and is run as if it were text. No real token
attends to it there, and the next step writes over it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ortkit.errors import InputError, RunError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.session.stateful.running import Step, StepRunner
from ortkit.session.stateful.storage import on_device, to_host
from ortkit.session.stateful.store import Contents, Store

Outcome: TypeAlias = tuple[dict[str, Any], Contents]
"""A step's results, and the state after it."""
_Run: TypeAlias = Callable[[Contents, Step], Outcome]


def run_packed(
    run: _Run, before: Contents, step: Step, store: Store, runner: StepRunner
) -> Outcome:
    """Take the step in one run if the model allows, and otherwise in a run for each token."""
    model, specs, real = store.model, store.model.signature.outputs, step.real
    per_token = {
        name: to_host(model, buffer)
        for name, buffer in step.feeds.items()
        if name not in before.kept and getattr(buffer, "shape", ())[:2] == (step.rows, step.tokens)
    }
    if real is None or all(_has_tokens(specs[name]) for name in step.results):
        try:
            return _at_once(run, before, step, per_token)
        except (RunError, InputError):
            # The runtime may refuse several tokens for each of several rows after a past.
            if step.rows == 1 or not (before.history.length or runner.overwritten):
                raise
    if not runner.cache and not runner.overwritten:
        # The second of these runs would write over the state that a failure must go back to.
        saved = {name: on_device(model, buffer) for name, buffer in store.contents.buffers.items()}
        store.contents = replace(store.contents, buffers=saved)
    columns = []
    for index in range(step.tokens):
        one = step.with_arrays({name: array[:, [index]] for name, array in per_token.items()})
        is_real = None if real is None or real[:, index].all() else real[:, [index]]
        results, before = run(before, one._replace(tokens=1, real=is_real))
        columns.append(results)
    for name, last in results.items():
        if _has_tokens(specs[name]) and np.shape(last)[1:2] == (1,):
            results[name] = np.concatenate([column[name] for column in columns], axis=1)
    return results, before


def _at_once(run: _Run, before: Contents, step: Step, per_token: Mapping[str, Array]) -> Outcome:
    if step.real is None:
        return run(before, step)
    rows, order = np.arange(step.rows)[:, None], np.argsort(~step.real, axis=1, kind="stable")
    packed = step.with_arrays({name: array[rows, order] for name, array in per_token.items()})
    results, after = run(before, packed)
    for name, result in results.items():
        if np.shape(result)[:2] == order.shape:
            results[name] = result[rows, order.argsort(axis=1)]
    return results, after


def _has_tokens(spec: TensorSpec) -> bool:
    """Whether an output is likely [batch, tokens, ...], and not a result of the last token."""
    return spec.shape is None or (len(spec.shape) > 1 and not isinstance(spec.shape[1], int))
