"""What the reports of all commands share. They are stored formats: keys are only ever added."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, datetime
from typing import Any

SCHEMA = 1


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Document:
    schema: int = SCHEMA
    kind: str
    """The command that made it."""
    created: str = field(default_factory=_now)
    command: str | None = None
    complete: bool = False
    stop_reason: str | None = None
    environment: Mapping[str, object]
    warnings: tuple[str, ...] = ()

    def to_json(self) -> str:
        return json.dumps(plain(self), indent=2, allow_nan=False) + "\n"


def plain(value: Any) -> Any:
    """`value` in the types that strict JSON has. A number that is not finite becomes null."""
    if is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
