import mmap

import numpy as np

from ortkit import plugin


@plugin.hookimpl
def ortkit_provider_info() -> plugin.ProviderInfo:
    return plugin.ProviderInfo(
        name="lean",
        runtime_name="CPUExecutionProvider",  # yours, such as "XnnpackExecutionProvider"
        api_version=1,
        option_keys=("prepack",),  # any other key in provider_options is now refused
    )


@plugin.hookimpl
def ortkit_probe() -> list[plugin.DeviceInfo] | plugin.Unavailable:
    try:
        mmap.mmap(-1, mmap.PAGESIZE).close()
    except OSError as error:
        return plugin.Unavailable(f"Memory cannot be mapped: {error}", "Use provider='cpu'.")
    return [plugin.DeviceInfo(name="CPU, using little memory")]


@plugin.hookimpl
def ortkit_session_config(options: plugin.Options) -> plugin.SessionConfig:
    prepack = options.provider_options.get("prepack", False)
    return plugin.SessionConfig.from_options(
        options,
        mem_pattern=False,
        entries={"session.disable_prepacking": "0" if prepack else "1"},
        provider_options={},  # "prepack" is ours, and means nothing to the runtime
    )


@plugin.hookimpl
def ortkit_allocate(spec: plugin.TensorSpec) -> plugin.Buffer | None:
    if spec.nbytes < mmap.PAGESIZE or spec.dtype.kind == "O":
        return None
    pages = np.frombuffer(mmap.mmap(-1, spec.nbytes), np.uint8)
    return plugin.Buffer.from_address(pages.ctypes.data, spec, owner=pages)
