"""What the reports of all commands share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ortkit._util.json_values import plain

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Document:
    schema: int = SCHEMA
    kind: str
    """The command that made it."""
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    command: str | None = None
    complete: bool = False
    stop_reason: str | None = None
    environment: Mapping[str, object]
    warnings: tuple[str, ...] = ()

    def to_json(self) -> str:
        return json.dumps(plain(self), indent=2, allow_nan=False) + "\n"
