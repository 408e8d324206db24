"""The runtime's transformer optimiser, run in a process of its own.

Importing it extends sys.path and claims top-level names such as `optimizer` and `float16`, and
running it prints and logs. None of that may reach the host.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ortkit._util.processes import python_command
from ortkit._util.text import printable
from ortkit.runtime.loader import load

_TIME_LIMIT_S = 600
_LAST_WORDS = 300
_UNKNOWN_FORM_STATUS = 65  # EX_DATAERR


class OptimiserError(Exception):
    """The optimiser gave no graph. The message is a clause that says why."""


class UnknownFormError(OptimiserError):
    """It raised an exception over this graph, as it would every time."""


def optimise(model: bytes) -> bytes:
    """The model with its attention fused, rightly or not."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise OptimiserError("this program has no Python interpreter to run it in")
    try:
        child = subprocess.run(
            python_command(__name__),
            input=model,
            capture_output=True,
            timeout=_TIME_LIMIT_S,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        )
    except OSError as error:
        raise OptimiserError(f"its process did not start ({error.strerror})") from error
    except subprocess.TimeoutExpired:
        raise OptimiserError(f"it took over {_TIME_LIMIT_S} s") from None
    if child.returncode == _UNKNOWN_FORM_STATUS:
        raise UnknownFormError(
            "the runtime's transformer optimiser does not know this form of graph"
        )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        last = lines[-1] if lines and child.returncode == 1 else f"exit status {child.returncode}"
        raise OptimiserError(printable(last[:_LAST_WORDS]))
    return child.stdout


def main() -> None:
    """The child: a model on standard input, and the fused one on standard output."""
    answer, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        fuse = _import_optimiser()
    except ModuleNotFoundError as error:
        package = (error.name or "onnxruntime").partition(".")[0]
        sys.exit(f"it needs {package}. Run: pip install {package}")
    try:
        fused = fuse(sys.stdin.buffer.read())
    except (ImportError, MemoryError, OSError):
        raise  # the machine's fault, and not the graph's
    except Exception:
        sys.exit(_UNKNOWN_FORM_STATUS)
    answer.write(fused)


def _import_optimiser() -> Callable[[bytes], bytes]:
    # First on the path, or a module of the user's could stand in for one of the optimiser's.
    sys.path.insert(0, str(Path(load().__file__).parent / "transformers"))
    # Its shape inference stays off, and importing that, with sympy, takes longer than fusing.
    unused = sys.modules["shape_infer_helper"] = ModuleType("shape_infer_helper")
    vars(unused)["SymbolicShapeInferenceHelper"] = object  # annotations need a class
    import onnx
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_by_fusion

    # The other model types each match one exporter's graphs of one architecture.
    options = FusionOptions("bert")
    options.enable_shape_inference = False
    options.enable_embed_layer_norm = False  # it makes up position ids, and narrows ids to int32
    options.enable_gelu = options.enable_bias_gelu = False  # every session does these itself
    options.enable_rotary_embeddings = options.enable_qordered_matmul = False

    def fuse(data: bytes) -> bytes:
        fused = optimize_by_fusion(onnx.load_model_from_string(data), "bert", 0, 0, options)
        return bytes(fused.model.SerializeToString())

    return fuse
