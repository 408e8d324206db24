"""How long the runtime's idle threads wait for work before they sleep."""

from typing import Any

from ortkit.runtime.loader import config_entry

# Long enough to span the gap between calls made back to back. Runtimes before 1.32 ignore it.
_SPIN_MICROSECONDS = 1000


def bound_spinning(settings: Any) -> None:
    """Limit the spin on an onnxruntime.SessionOptions that has no limit of its own."""
    for threads in ("intra_op", "inter_op"):
        key = f"session.{threads}.spin_duration_us"
        if config_entry(settings, key) is None:
            settings.add_session_config_entry(key, str(_SPIN_MICROSECONDS))
