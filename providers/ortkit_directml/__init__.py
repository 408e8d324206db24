"""The DirectML provider, on onnxruntime-directml.

Its memory is Direct3D 12 buffers, which the runtime knows by allocation handles. The host cannot
read them and DLPack cannot describe them. Hooks import their modules on first use, because
`provider="auto"` imports this one on every machine.
"""

import sys

from ortkit.errors import OptionsError
from ortkit.plugin import (
    Buffer,
    DeviceInfo,
    MemoryInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    TensorSpec,
    TuningChoice,
    Unavailable,
    hookimpl,
)
from ortkit_directml._identity import RUNTIME_NAME, memory_of

_INSTALL = (
    "Run: pip uninstall -y onnxruntime onnxruntime-gpu, "
    "then: pip install --force-reinstall onnxruntime-directml"
)
# Left out: the runtime's keys that choose an adapter, which is the job of "directml:N".
_SWITCHES = ("disable_graph_fusion", "disable_metacommands")


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="directml",
        runtime_name=RUNTIME_NAME,
        api_version=1,
        priority=30,
        concurrency="process",
        install_hint=_INSTALL,
        option_keys=_SWITCHES,
    )


@hookimpl
def ortkit_probe() -> list[DeviceInfo] | Unavailable:
    import onnxruntime

    if RUNTIME_NAME in onnxruntime.get_available_providers():
        from ortkit_directml import _adapters

        return _adapters.probe()
    if sys.platform == "win32":
        from importlib.metadata import distributions

        is_overwritten = any(distributions(name="onnxruntime-directml"))
        reason = "The installed ONNX Runtime has no DirectML"
        return Unavailable(reason, _INSTALL, broken=is_overwritten)
    return Unavailable("DirectML exists only on Windows", "Choose another provider.")


@hookimpl
def ortkit_memory_info(device_id: int, pinned: bool) -> MemoryInfo | None:
    return None if pinned else memory_of(device_id)


@hookimpl
def ortkit_session_config(device_id: int, options: Options) -> SessionConfig:
    switches = {key: _switch(key, options.provider_options.get(key, False)) for key in _SWITCHES}
    unapplied = {}
    if (options.inter_threads or 1) > 1:
        unapplied["inter_threads"] = "DirectML runs a graph's nodes one after another"
    return SessionConfig.from_options(
        options,
        honours=["arena_extend"],
        unapplied=unapplied,
        int8="qdq",
        inter_threads=1,
        mem_arena=False,  # DirectML puts a plain host allocator in the place of the arena
        mem_pattern=False,  # a pattern adds offsets to pointers, and these are handles
        provider_options={
            "device_id": device_id,
            "disable_metacommands": switches["disable_metacommands"],
        },
        entries={
            "ep.dml.disable_graph_fusion": str(int(switches["disable_graph_fusion"])),
            # The arena only ever rounds up to powers of two, so exact sizes mean no arena.
            "ep.dml.disable_memory_arena": str(int(options.arena_extend == "exact")),
        },
    )


@hookimpl
def ortkit_tuning_choices() -> list[TuningChoice]:
    switches = [TuningChoice({"provider_options": {key: True}}) for key in _SWITCHES]
    return [*switches, TuningChoice({"arena_extend": "exact"})]


@hookimpl
def ortkit_after_load(device_id: int) -> None:
    from ortkit_directml import _queue

    _queue.renew(device_id)


@hookimpl
def ortkit_allocate(device_id: int, spec: TensorSpec) -> Buffer:
    from ortkit_directml import _memory

    return _memory.allocate(device_id, spec)


@hookimpl
def ortkit_import_pointer(
    device_id: int, address: int, spec: TensorSpec, owner: object, kind: str | None
) -> Buffer:
    from ortkit_directml import _memory

    return _memory.borrow(device_id, address, spec, owner, kind)


@hookimpl
def ortkit_adopt_output(device_id: int, buffer: Buffer) -> Buffer:
    # A fused graph rebinds an input only when the buffer's number in its arena changes, and every
    # session numbers from 1. Fed outputs of two sessions in turn, it would read the first twice.
    # A buffer from outside the arenas has no number, and is always rebound.
    adopted: Buffer = ortkit_allocate(device_id, buffer.spec)
    if buffer.nbytes:
        ortkit_copy(buffer, adopted)
    return adopted


@hookimpl
def ortkit_copy(source: Buffer, target: Buffer) -> None:
    from ortkit_directml import _queue

    on_device = target if source.memory.host_readable else source
    _queue.of(on_device.memory.device_id).copy(source, target)


@hookimpl
def ortkit_synchronize(device_id: int) -> None:
    from ortkit_directml import _queue

    _queue.of(device_id).wait()


def _switch(key: str, value: object) -> bool:
    meanings = {"true": True, "1": True, "false": False, "0": False}
    try:
        return meanings[str(value).lower()]
    except KeyError:
        raise OptionsError(f"provider_options[{key!r}] is True or False, not {value!r}.") from None
