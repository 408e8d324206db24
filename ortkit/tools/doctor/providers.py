"""Each installed provider, as a worker process finds it.

A task notes what it finds as it goes, in case its process dies.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Literal

import numpy as np

from ortkit import runtime
from ortkit._util.workers import TaskFailed, Worker, WorkerProcesses, note
from ortkit.device import Device, provider_of
from ortkit.engine import Engine, parts_of
from ortkit.errors import ProviderError, TensorError
from ortkit.model.source import ModelSource, locate
from ortkit.options import Options
from ortkit.plugin import runtime_providers
from ortkit.plugin.records import Unavailable
from ortkit.plugin.registry import Registry
from ortkit.runtime import short_name
from ortkit.session.hook_context import HookContext
from ortkit.session.plan import plan_load

_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
check (float[2, 4] x) => (float[2, 4] y) <float two = {2}, float one = {1}> {
    twice = Mul(x, two)
    y = Add(twice, one)
}
"""
_OPTIONS_TO_TRY = {"arena_limit": 2**30, "arena_extend": "exact", "capture_graph": True}


@dataclass(frozen=True, kw_only=True)
class ProviderReport:
    name: str
    distribution: str
    status: Literal["ready", "unavailable", "broken"] = "ready"
    reason: str | None = None
    """Why it is not ready."""
    runtime_name: str | None = None
    devices: list[dict[str, Any]] = field(default_factory=list)
    abilities: dict[str, bool] = field(default_factory=dict)
    has_plugin: bool
    memory_from: str | None = None


def probe_providers(timeout: float, *, run_model: bool = False) -> list[ProviderReport]:
    """A report on each plugin. Under `run_model`, one is ready only if it gets a model right."""
    registry = Registry({})
    origins = {name: registry.origin(name) for name in registry.names()}
    return _probe(origins, timeout, run_model=run_model, has_plugin=True)


def probe_others(
    plugins: Sequence[ProviderReport], timeout: float, *, run_model: bool = False
) -> list[ProviderReport]:
    """The same for each of the runtime's providers that none of `plugins` covers."""
    (listing,) = run_tasks([list_runtime_providers], timeout)
    origins = dict(sorted(listing.get("origins", {}).items()))
    for plugin in plugins:
        origins.pop(plugin.name, None)
        origins.pop(short_name(plugin.runtime_name or ""), None)
    return _probe(origins, timeout, run_model=run_model, has_plugin=False)


def _probe(
    origins: Mapping[str, str], timeout: float, *, run_model: bool, has_plugin: bool
) -> list[ProviderReport]:
    tasks = [partial(probe_provider, name, run_model=run_model) for name in origins]
    return [
        ProviderReport(name=name, distribution=origins[name], has_plugin=has_plugin, **notes)
        for name, notes in zip(origins, run_tasks(tasks, timeout), strict=True)
    ]


def run_tasks(tasks: Sequence[Callable[[], object]], timeout: float) -> list[dict[str, Any]]:
    """Run the tasks side by side. Returns each one's notes, with a "reason" if it failed."""
    with ThreadPoolExecutor(len(tasks) or 1) as threads, closing(WorkerProcesses()) as workers:
        return list(threads.map(lambda task: _run(workers.take(), task, timeout), tasks))


def _run(worker: Worker, task: Callable[[], object], timeout: float) -> dict[str, Any]:
    deadline, failures = monotonic() + timeout, []
    try:
        worker.call(task, "starting", timeout)
    except TaskFailed as failure:
        failures.append(failure)
    try:
        if not failures or failures[0].status == "failed":  # it is still alive
            worker.exit(max(deadline - monotonic(), 0))
    except TaskFailed as failure:
        failures.append(failure)
    notes = {key: value for key, value in worker.notes.items() if key != "stage"}
    return (
        notes | {"status": "broken", "reason": " ".join(map(str, failures))} if failures else notes
    )


def load_runtime() -> None:
    note(stage="being imported")
    onnxruntime = runtime.load()
    note(version=onnxruntime.__version__, built_with=onnxruntime.get_available_providers())


def list_runtime_providers() -> None:
    note(stage="being imported")
    note(origins={name: found.origin() for name, found in runtime_providers.find().items()})


def probe_provider(name: str, *, run_model: bool) -> None:
    engine = Engine()
    note(stage="being imported")
    registry = parts_of(engine).registry
    registry.add_from_runtime(name)  # `resolve` would import every plugin, and one may crash
    provider = registry.get(name)
    note(runtime_name=provider.info.runtime_name or None, memory_from=provider.info.memory_from)
    note(stage="importing ONNX Runtime")
    try:
        runtime.load()
    except ProviderError as error:
        note(status="unavailable", reason=str(error))
        return
    note(stage="looking for devices")
    found = provider.probe()
    if isinstance(found, Unavailable):
        note(status="unavailable", reason=str(found))
        return
    note(stage="describing its devices")
    devices = [engine.device(f"{name}:{info.device_id}") for info in found]
    note(devices=[_device_facts(device) for device in devices], abilities=_abilities(devices[0]))
    for device in devices if run_model else ():
        note(stage=f"running a model on {device.name}")
        _check_answer(engine, device)


def _device_facts(device: Device) -> dict[str, object]:
    return {
        "name": device.name,
        "description": device.info.name,
        "software": device.info.software,
        "memory": device.memory_info.name,
    }


def _abilities(device: Device) -> dict[str, bool]:
    provider, memory = provider_of(device), device.memory_info
    model, plain = _model(), Options(intra_threads=1, inter_threads=1)
    abilities = {
        "host_readable": memory.host_readable,
        "dlpack_export": memory.dlpack_type is not None,
        "pointer_import": memory.host_readable or "ortkit_import_pointer" in provider.hooks,
        "pinned": _has_pinned_memory(device),
        "concurrent_runs": provider.info.concurrency != "process",
    }
    for name, value in _OPTIONS_TO_TRY.items():
        plan = plan_load(model, device, plain.replace(**{name: value}), strict=False)
        with HookContext(model, device, plan.options, plan.entries) as context:
            abilities[name] = name not in plan.for_graph(context).unapplied
    return abilities


def _has_pinned_memory(device: Device) -> bool:
    try:
        return provider_of(device).memory_info(device.info.device_id, pinned=True).pinned
    except TensorError:
        return False


def _model() -> ModelSource:
    from onnx.parser import parse_model

    return locate(parse_model(_MODEL))


def _check_answer(engine: Engine, device: Device) -> None:
    """Run a tiny model on arrays, and then on the device's own memory."""
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    with engine.session(_model(), provider=device.name, intra_threads=1) as session:
        if not session.placement().get(session.provider):
            raise ProviderError(f"{device.name} left the whole test model to the CPU.")
        answers = {
            "host arrays": session.run({"x": x})["y"],
            "its own tensors": session.run_tensors({"x": device.from_host(x)})["y"].to_numpy(),
        }
    for route, y in answers.items():
        if not np.array_equal(y, 2 * x + 1):
            raise ProviderError(
                f"{device.name} gave a wrong answer on {route}: {y.ravel().tolist()}, where "
                f"{(2 * x + 1).ravel().tolist()} is right."
            )
