"""Options in OpenVINO's terms: a device, and the properties to compile with."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple, TypeAlias

from ortkit.errors import OptionsError
from ortkit.plugin import Options

_Precision: TypeAlias = Literal["float32", "float16", "bfloat16"]

_HINT = "INFERENCE_PRECISION_HINT"
_HINTS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16", "ACCURACY": "f32"}
_HINTS |= {"FLOAT32": "f32", "FLOAT16": "f16", "BFLOAT16": "bf16"}
_PRECISIONS: dict[str, _Precision] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_ON_A_CPU = {
    "ENABLE_CPU_PINNING": "NO",  # or every session's threads would be pinned to the same cores
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # or it would round the inputs of int8 weights too
}


class Settings(NamedTuple):
    device: str
    properties: dict[str, str]

    @classmethod
    def of(cls, options: Options) -> Settings:
        given = options.provider_options
        device = str(given.get("device_type", "CPU")).upper()
        kind = device.partition(".")[0]
        # Left to itself, OpenVINO takes the lowest precision that it has. An NPU has no float32.
        asked = str(given.get("precision", "FP16" if kind == "NPU" else "FP32"))
        if asked.upper() not in _HINTS:
            raise OptionsError(f"precision must be FP32, BF16 or FP16, not {asked!r}.")
        properties = {_HINT: _HINTS[asked.upper()]}
        if kind == "CPU":
            properties |= {**_ON_A_CPU, "INFERENCE_NUM_THREADS": str(options.intra_threads)}
        properties |= {k.upper(): str(given[k]) for k in ("num_streams", "cache_dir") if k in given}
        return cls(device, properties | _own_properties(given.get("load_config", "{}"), kind))

    @property
    def precision(self) -> _Precision:
        return _PRECISIONS.get(self.properties[_HINT], "bfloat16")


def _own_properties(text: object, device: str) -> dict[str, str]:
    try:
        by_device = json.loads(str(text))
        return {key: _as_text(value) for key, value in by_device.get(device, {}).items()}
    except (ValueError, AttributeError) as error:
        raise OptionsError(
            'load_config must be JSON such as {"CPU": {"PERFORMANCE_HINT": "LATENCY"}}, '
            f"not {text!r}."
        ) from error


def _as_text(value: object) -> str:
    return ("YES" if value else "NO") if isinstance(value, bool) else str(value)
