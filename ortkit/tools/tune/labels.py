"""Short names for candidates, in the words of an Options file."""

from collections.abc import Mapping
from typing import Any

from ortkit._util.json_values import plain
from ortkit.options import Batching, Options
from ortkit.report.wording.common import format_options


def describe_difference(options: Options, base: Options) -> str:
    changed = {name: value for name, value in vars(options).items() if value != vars(base)[name]}
    if changed.get("batching") and base.batching:
        before, after = vars(base.batching), vars(changed.pop("batching"))
        changed |= {name: value for name, value in after.items() if value != before[name]}
    return describe_change(changed)


def describe_change(change: Mapping[str, Any]) -> str:
    words: dict[str, object] = {}
    for name, value in change.items():
        if name == "batching":
            words |= _batching_words(value)
        elif name == "provider_options":
            words |= value
        elif name == "devices" and value:
            words[name] = ",".join(value)
        elif value is not None:
            words[name] = value
    return format_options(words)


def _batching_words(batching: Batching | None) -> dict[str, object]:
    if batching is None:
        return {"batching": False}
    usual = plain(Batching())
    unusual = {name: value for name, value in plain(batching).items() if value != usual[name]}
    return {"max_batch": batching.max_batch, **unusual}
