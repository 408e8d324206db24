"""How the runtime names DirectML and its memory."""

from ortkit.plugin import MemoryInfo

RUNTIME_NAME = "DmlExecutionProvider"
MICROSOFT = 0x1414  # as a PCI vendor


def memory_of(device_id: int) -> MemoryInfo:
    # To the runtime, whichever adapter a session uses is Microsoft's device 0.
    return MemoryInfo(
        name="DML",
        device_id=device_id,
        vendor="Microsoft",
        vendor_id=MICROSOFT,
        runtime_device_id=0,
    )
