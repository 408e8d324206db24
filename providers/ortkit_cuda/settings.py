"""Options and memory, in the runtime's terms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkit.errors import OptionsError
from ortkit.plugin import MemoryInfo, Options, SessionConfig

if TYPE_CHECKING:
    from ortkit_cuda.driver import PrimaryContext
    from ortkit_cuda.gpu import Gpu

DLPACK_CUDA = 2
GRAPH_ID = "gpu_graph_id"
OPTION_KEYS = (
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "device_id",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_cudnn",
    "enable_skip_layer_norm_strict_mode",
    "external_data_loader_chunk_bytes",
    "external_data_loader_pinned_memory_bytes",
    "external_data_loader_reading_threads",
    "fuse_conv_bias",
    "gpu_mem_limit",
    "min_num_runs_before_cuda_graph_capture",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
    "use_tf32",
    "user_compute_stream",
)

_NVIDIA = 0x10DE
_NO_GRAPH = "-1"
_GROWTH = {"power_of_two": "kNextPowerOfTwo", "exact": "kSameAsRequested"}
_DEFAULT_STREAMS = ("0", "1", "2")
_ADDRESSES = range(4096, 2**64)
_SWITCHES = {"true": "1", "false": "0"}
# Earlier runtimes upload the pointers for operators such as Split, Concat and MatMul from pinned
# memory that later runs reuse, so a replay can write into another run's tensors.
_FIRST_SAFE_CAPTURE = (1, 30)
_STALE = (
    "before onnxruntime-gpu 1.30, a replay can write through stale pointers. "
    "Upgrade it, or leave that option out."
)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def captures_safely() -> bool:
    import onnxruntime

    return release(onnxruntime.__version__) >= _FIRST_SAFE_CAPTURE


def memory_info(device_id: int, pinned: bool) -> MemoryInfo:
    return MemoryInfo(
        name="CudaPinned" if pinned else "Cuda",
        device_id=device_id,
        vendor="NVIDIA",
        vendor_id=_NVIDIA,
        host_readable=pinned,
        pinned=pinned,
        device_type="cpu" if pinned else "gpu",
        # Most consumers refuse DLPack's type for pinned memory, and all take the host's.
        dlpack_type=1 if pinned else DLPACK_CUDA,
    )


def session_config(gpu: Gpu, options: Options) -> SessionConfig:
    context, unapplied = gpu.context, {}
    if options.capture_graph and not captures_safely():
        options, unapplied = options.replace(capture_graph=False), {"capture_graph": _STALE}
    values = _provider_options(context.device_id, options)
    stream = _stream(context, values.pop("user_compute_stream", "0"))
    if stream is not None:
        values["user_compute_stream"] = str(stream)
    # Runs that share a stream also share cuDNN's handle, which takes one thread at a time.
    one_stream = stream or options.capture_graph or values.get("use_ep_level_unified_stream") == "1"
    return SessionConfig.from_options(
        options,
        honours=("arena_limit", "arena_extend", "pinned", "capture_graph"),
        provider_options=values,
        stream=stream,
        serial=bool(one_stream),
        guard=gpu,
        capture_guard=gpu.alone,
        free_later=gpu.releases.defer,
        precision="float32" if values.get("use_tf32") == "0" else "tf32",
        int8=None,
        run_entries={GRAPH_ID: _NO_GRAPH} if options.capture_graph else {},
        # A captured graph goes on using memory that the arena believes to be free.
        device_arena=not options.capture_graph,
        unapplied=unapplied,
    )


def _provider_options(device_id: int, options: Options) -> dict[str, str]:
    """The caller's own, and those that follow from other options. The two must agree."""
    values = {
        key: _SWITCHES.get(str(value).lower(), str(value))
        for key, value in options.provider_options.items()
    }
    implied = (
        ("device_id", device_id, "provider='cuda:N'"),
        ("enable_cuda_graph", int(bool(options.capture_graph)), "capture_graph"),
        ("gpu_mem_limit", options.arena_limit, "arena_limit"),
        ("arena_extend_strategy", _GROWTH.get(options.arena_extend or ""), "arena_extend"),
    )
    for key, value, option in implied:
        if value is not None and values.setdefault(key, str(value)) != str(value):
            raise OptionsError(
                f"provider_options has {key}={values[key]}, where the other options give "
                f"{value}. Leave it out, and use {option}."
            )
    if not device_id:
        del values["device_id"]  # it is the default, and 1.32 prints a warning when given one
    return values


def _stream(context: PrimaryContext, text: str) -> int | None:
    # The runtime cannot compute on a default stream, but waiting for the device covers those.
    if text in _DEFAULT_STREAMS:
        return None
    if not (text.isdecimal() and int(text) in _ADDRESSES):
        raise OptionsError(
            f"user_compute_stream must be a stream's address, not {text}. "
            "Pass PyTorch's stream.cuda_stream, or CuPy's stream.ptr."
        )
    if not context.owns(int(text)):
        raise OptionsError(
            f"user_compute_stream is not a stream of cuda:{context.device_id}. "
            "Make it on that device."
        )
    return int(text)
