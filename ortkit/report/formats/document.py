"""What the reports of all commands share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ortkit._util.json_values import plain

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Document:
    """The keys that every stored report has."""

    schema: int = SCHEMA
    """The version of the format."""
    kind: str
    """The command that made it."""
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    """When it ran, as ISO 8601 in UTC."""
    command: str | None = None
    """The command line that made it."""
    complete: bool = False
    """False if the run stopped early."""
    stop_reason: str | None = None
    """Why it stopped early, if it did."""
    environment: Mapping[str, object]
    """The versions of `ortkit`, `onnxruntime`, `numpy` and `python`; `platform`, `cpu`,
    `usable_cores` and `memory_bytes`."""
    warnings: tuple[str, ...] = ()
    """Sentences for people."""

    def to_json(self) -> str:
        """The report as `--json` prints it."""
        return json.dumps(plain(self), indent=2, allow_nan=False) + "\n"
