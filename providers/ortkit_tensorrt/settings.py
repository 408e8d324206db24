"""Options in TensorRT's terms: its switches, caches and shape profile."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from ortkit.errors import OptionsError, ProviderError
from ortkit.plugin import ModelInfo, Options, SessionConfig, TensorSpec

_PROFILE = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")
_TABLE = "trt_int8_calibration_table_name"
_SWITCHES = (
    "trt_bf16_enable",
    "trt_build_heuristics_enable",
    "trt_context_memory_sharing_enable",
    "trt_detailed_build_log",
    "trt_dla_enable",
    "trt_dump_subgraphs",
    "trt_engine_cache_enable",
    "trt_engine_hw_compatible",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_fp16_enable",
    "trt_int8_enable",
    "trt_int8_use_native_calibration_table",
    "trt_layer_norm_fp32_fallback",
    "trt_sparsity_enable",
    "trt_timing_cache_enable",
)
# Left out: the device and the stream, which must agree with CUDA's, keys that take a raw pointer,
# and CUDA graphs, which would replay stale inputs.
OPTION_KEYS = (
    *_SWITCHES,
    *_PROFILE,
    _TABLE,
    "trt_auxiliary_streams",
    "trt_builder_optimization_level",
    "trt_dla_core",
    "trt_engine_cache_path",
    "trt_engine_cache_prefix",
    "trt_extra_plugin_lib_paths",
    "trt_max_partition_iterations",
    "trt_max_workspace_size",
    "trt_min_subgraph_size",
    "trt_op_types_to_exclude",
    "trt_preview_features",
    "trt_tactic_sources",
    "trt_timing_cache_path",
)
_SWITCH_VALUES = {"true": "True", "1": "True", "false": "False", "0": "False"}  # it refuses "1"


def session_config(
    device_id: int, options: Options, model: ModelInfo, cache_dir: Path
) -> SessionConfig:
    given = {key: _as_text(key, value) for key, value in options.provider_options.items()}
    free = {name: spec.shape for name, spec in model.inputs.items() if not _is_fixed(spec)}
    values, unapplied = {"device_id": str(device_id)} if device_id else {}, {}
    if not given.keys().isdisjoint(_PROFILE):
        if options.dim_ranges:
            raise OptionsError("dim_ranges and trt_profile_*_shapes say the same. Leave one out.")
    elif options.dim_ranges and free:
        if unnamed := [name for name, shape in free.items() if shape is None or None in shape]:
            unapplied["dim_ranges"] = f"input {unnamed[0]!r} has a free dim with no name"
        else:
            values |= _profile(free, options.dim_ranges)
    structure = model.structure
    if structure and any(node.op_type == "QuantizeLinear" for node in structure.graph.node):
        values["trt_int8_enable"] = "True"  # without which it refuses the pairs
    if _TABLE in given and "trt_engine_cache_path" not in given:
        # The runtime would look for it in the cache's folder.
        given[_TABLE] = str(Path(given[_TABLE]).absolute())
    # Otherwise runs build the engine, and what they write is not kept.
    if not free or _PROFILE[0] in values | given:
        for cache in ("engine", "timing"):
            values |= {
                f"trt_{cache}_cache_enable": "True",
                f"trt_{cache}_cache_path": str(cache_dir),
            }
    return SessionConfig.from_options(
        options,
        honours=("pinned", "dim_ranges"),
        provider_options=values | given,
        then=[f"cuda:{device_id}"],
        precision=_precision(given),
        int8="qdq",
        symmetric_int8=True,
        unapplied=unapplied,
    )


def _is_fixed(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape)


def _profile(
    shapes: Mapping[str, tuple[int | str | None, ...] | None],
    ranges: Mapping[str, tuple[int, int, int]],
) -> dict[str, str]:
    """The least, usual and most shapes, each as "ids:1x128,mask:1x128"."""

    def size(name: str, dim: int | str | None, which: int) -> str:
        if not isinstance(dim, str):
            return str(dim)
        if dim not in ranges:
            raise ProviderError(
                f"TensorRT needs a range for every free dim, and {dim!r} of input {name!r} has "
                "none. Add it to dim_ranges, or fix it in dims."
            )
        return str(ranges[dim][which])

    return {
        key: ",".join(
            f"{name}:{'x'.join(size(name, dim, which) for dim in shape or ())}"
            for name, shape in shapes.items()
        )
        for which, key in enumerate(_PROFILE)
    }


def _as_text(key: str, value: object) -> str:
    if key not in _SWITCHES:
        return str(value)
    if (text := _SWITCH_VALUES.get(str(value).lower())) is None:
        raise OptionsError(f"provider_options[{key!r}] must be true or false, not {value!r}.")
    return text


def _precision(given: Mapping[str, str]) -> Literal["tf32", "float16", "bfloat16"]:
    if "True" in (given.get("trt_bf16_enable"), given.get("trt_int8_enable")):
        return "bfloat16"  # the coarsest that there is a name for
    return "float16" if given.get("trt_fp16_enable") == "True" else "tf32"
