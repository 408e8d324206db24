"""The timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ortkit._util.text import format_shape
from ortkit.tools.profile.timeline import Run, TimedCall

_PROCESS, _RUNS_TRACK = 1, 1


def trace_json(runs: Sequence[Run], title: str) -> str:
    events = ",\n".join(json.dumps({"pid": _PROCESS, **each}) for each in _events(runs, title))
    return f'{{"displayTimeUnit": "ms", "traceEvents": [\n{events}\n]}}\n'


def _events(runs: Sequence[Run], title: str) -> Iterator[dict[str, Any]]:
    threads = dict.fromkeys(call.thread for run in runs for call in run.calls)
    tracks = {thread: _RUNS_TRACK + number for number, thread in enumerate(threads, 1)}
    yield _naming("process_name", _RUNS_TRACK, title)
    yield _naming("thread_name", _RUNS_TRACK, "runs")
    for track in tracks.values():
        yield _naming("thread_name", track, "nodes")
    elapsed_ns = 0
    for number, ((start, end), calls) in enumerate(runs, 1):
        shift = elapsed_ns - start  # end to end, without the pauses for the unprofiled runs
        yield _slice(f"run {number}", "run", _RUNS_TRACK, start + shift, end + shift)
        for call in calls:
            yield _node_slice(call, tracks[call.thread], shift)
        elapsed_ns += end - start


def _naming(what: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "tid": track, "args": {"name": name}}


def _node_slice(call: TimedCall, track: int, shift_ns: int) -> dict[str, Any]:
    site, start, end = call.site, call.start_ns + shift_ns, call.end_ns + shift_ns
    details = {
        "node": site.name,
        "provider": site.provider,
        "input_shapes": " ".join(map(format_shape, call.node.input_shapes)),
        "output_bytes": call.node.output_bytes,
    }
    return _slice(site.op_type, site.provider, track, start, end) | {"args": details}


def _slice(name: str, category: str, track: int, start_ns: int, end_ns: int) -> dict[str, Any]:
    # Whole microseconds, as viewers drop a slice that a rounding error makes overlap the next.
    start, end = start_ns // 1000, end_ns // 1000
    return {"ph": "X", "name": name, "cat": category, "tid": track, "ts": start, "dur": end - start}
