"""Importing the runtime on first use, and reading its errors."""

import functools
import os
import re
from typing import Any

from ortkit._util import telemetry
from ortkit._util.text import printable
from ortkit.errors import ProviderError

CPU_RUNTIME_NAME = "CPUExecutionProvider"

_OLDEST = (1, 24)
_LONGEST_MESSAGE = 600
_NOISE = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    # Where in the C++ source it failed
    r"\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?:::<lambda\(.*?\)>)*"
    r"(?: \[with .*?\])? (?=[A-Za-z\[(!])",
    r"\S+\(\d+\)\\\S+ \(caller: \w+\) \w+\(\d+\) tid\(\w+\) ",  # the same on Windows
    r"Error in execution: |Non-zero status code returned ",
)


@functools.cache
def load() -> Any:
    """The onnxruntime module, or a ProviderError that says how to get a working one."""
    telemetry.turn_off_by_default()
    try:
        import onnxruntime
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
            raise ProviderError(
                "ONNX Runtime is not installed. Run: pip install onnxruntime "
                '(it is what the extra "ortkit[cpu]" installs)'
            ) from None
        raise _damaged(f"cannot be imported ({error})") from error
    if not hasattr(onnxruntime, "InferenceSession"):
        raise _damaged("is half removed, as happens when two of its wheels were installed")
    if _release(onnxruntime) < _OLDEST:
        raise ProviderError(
            f"ONNX Runtime {onnxruntime.__version__} is too old: ortkit needs 1.24 or later. "
            "Run: pip install --upgrade onnxruntime"
        )
    if telemetry.should_be_off():
        onnxruntime.disable_telemetry_events()  # most builds for Windows ignore the variable
    return onnxruntime


def session_class() -> Any:
    """The runtime's own InferenceSession, also once `compat.install` has replaced that name."""
    return load().capi.onnxruntime_inference_collection.InferenceSession


def one_thread_settings() -> Any:
    """An onnxruntime.SessionOptions for a helper session, which should start no thread."""
    settings = load().SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    return settings


def version() -> tuple[int, ...]:
    """The runtime's major and minor version."""
    return _release(load())


def short_name(runtime_name: str) -> str:
    """What users call a provider of the runtime: "coreml" for CoreMLExecutionProvider."""
    return runtime_name.lower().removesuffix("executionprovider")


def native_text(text: str) -> str | bytes:
    """`text` as the runtime takes it: a file's name that is not UTF-8 goes as its own bytes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return os.fsencode(text)
    return text


def config_entry(settings: Any, key: str) -> str | None:
    """An entry of an onnxruntime.SessionOptions, or None if it has no such key."""
    try:
        return str(settings.get_session_config_entry(key))
    except RuntimeError:
        return None


def model_argument(model: Any) -> Any:
    """A path or a model's bytes, for InferenceSession, which would take bytes for a model."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    return _RawPath(name) if isinstance(name, str) and native_text(name) != name else model


class _RawPath(os.PathLike[bytes]):
    def __init__(self, name: str) -> None:
        self._name = name

    def __fspath__(self) -> bytes:
        return os.fsencode(self._name)


def message_of(error: BaseException) -> str:
    """What the runtime said, on one line. A message that is not UTF-8 arrives inside an error."""
    if isinstance(error, UnicodeDecodeError):
        return " ".join(error.object.decode(errors="backslashreplace").split())
    return " ".join(str(error).split())


def explain(error: BaseException) -> str:
    """The runtime's message on one line, without its status codes and C++ signatures."""
    message = message_of(error)
    message = message.rpartition(" was false. ")[2] or message  # after a failed C++ check
    for noise in _NOISE:
        message = re.sub(noise, "", message)
    if len(message) > _LONGEST_MESSAGE:
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half]} ... {message[-half:]}"
    return printable(message.rstrip(".")) or type(error).__name__


def _release(onnxruntime: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])


def _damaged(how: str) -> ProviderError:
    return ProviderError(
        f"ONNX Runtime {how}. Uninstall every onnxruntime wheel, then install one, such as: "
        "pip install --force-reinstall onnxruntime"
    )
