"""The time that each layer takes in a version of a model, from the runtime's profiler.

A layer's time includes the nodes that follow it, up to the next layer. Those that a pass leaves
alone take as long in every version, so the difference between two versions is what the pass saves.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, cast

from ortkit.engine import Engine, open_session
from ortkit.model import flow
from ortkit.options import Options
from ortkit.rewrite.editing import named_after
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel
from ortkit.runtime.profiler import Event, ProfiledSession
from ortkit.session import model_of
from ortkit.session.plan import Instruments

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 20, 0.5
_TAG = re.compile(r"<layer (\d+)>")
_HOLDS_OTHERS = "<body>"
_WIDENED = "InsertedPrecisionFreeCast_"  # before a float16 value that the CPU holds in float32
_CLEARLY = 1.1  # the least ratio of two profiled times that is not chance
_NOTICEABLE = 0.03  # of a whole run
_WEIGHT_OF_WORK = 0.2  # beside the time saved: a layer is worth rewriting for its size too


class Times(NamedTuple):
    """Seconds for one layer, before a pass and after it."""

    before: float
    after: float


def slower(blocks: Sequence[Sequence[str]], times: Mapping[str, Times]) -> list[str]:
    """The layers that a pass slows down, if leaving them may be worth a race."""
    if not (times and blocks):
        return []
    found = {tuple(block): _total(times[name] for name in block) for block in blocks}
    whole = _total(found.values())
    least = whole.after * _NOTICEABLE / len(found)
    losers = {
        b: t for b, t in found.items() if t.after > max(t.before * _CLEARLY, t.before + least)
    }
    lost = sum(each.after - each.before for each in losers.values())
    is_gain = (whole.after - lost) * _CLEARLY < whole.before
    is_worth_it = is_gain and lost > whole.after * _NOTICEABLE
    return [name for block in losers for name in block] if is_worth_it else []


def savings(work: Mapping[str, float], times: Mapping[str, Times]) -> dict[str, float]:
    """Each layer's share of what a pass saves. Without `times`, it goes by the estimated work."""
    saved = {name: max(times[name].before - times[name].after, 0) for name in work if times}
    all_work, all_saved = sum(work.values()), sum(saved.values())
    if not all_saved:
        return {name: each / all_work for name, each in work.items()}
    return {
        name: _WEIGHT_OF_WORK * each / all_work + (1 - _WEIGHT_OF_WORK) * saved[name] / all_saved
        for name, each in work.items()
    }


def explain(name: str, times: Mapping[str, Times]) -> str:
    """Why the pass `name` gained nothing."""
    if not (whole := _total(times.values()).before):
        return ""
    gains = [t.before - t.after for t in times.values() if t.before > t.after * _CLEARLY]
    if sum(gains) < whole * _NOTICEABLE:
        return f"Here the layers gain next to nothing from {name}, once their values are converted."
    return (
        f"Here {name} speeds up {len(gains):,} of the {len(times):,} layers, which saves "
        f"{sum(gains) / whole:.0%} of a run, and converting values takes that back."
    )


def _total(times: Iterable[Times]) -> Times:
    listed = list(times)
    return Times(sum(each.before for each in listed), sum(each.after for each in listed))


def measure(
    engine: Engine,
    options: Options,
    feeds: Mapping[str, Any],
    layers: Sequence[str],
    base: WorkingModel,
    version: WorkingModel,
) -> dict[str, float]:
    """Seconds for each layer of `base`, in a version of it, at its quickest in a few runs."""
    owners, instruments = _owners(base, layers), Instruments()
    instruments.open_native = partial(ProfiledSession, base.folder)
    tagged = _tagged(base, version, owners, layers)
    with open_session(engine, tagged.source, options, instruments) as session:
        until = monotonic() + _SECONDS
        for done in range(1, _MOST_RUNS + 1):
            session.run(feeds)
            if done >= _FEWEST_RUNS and monotonic() > until:
                break
        pieces = cast("list[ProfiledSession]", model_of(session).pieces)
        by_piece = [list(_runs(piece.end_profiling(), owners)) for piece in pieces]
    return {
        name: sum(min((run[number] for run in runs), default=0) for runs in by_piece) / 1e9
        for number, name in enumerate(layers)
    }


def _owners(model: WorkingModel, layers: Sequence[str]) -> dict[str, int]:
    """For each value, the number of the last layer that it follows."""
    numbers, owners = {name: number for number, name in enumerate(layers)}, dict[str, int]()
    for node in model.nodes:
        latest = max((owners.get(name, 0) for name in node.input), default=0)
        owners |= dict.fromkeys(filter(None, node.output), numbers.get(layer_name(node), latest))
    return owners


def _tagged(
    base: WorkingModel, version: WorkingModel, owners: Mapping[str, int], layers: Sequence[str]
) -> WorkingModel:
    """The version, with its layer's number in each node's name, which fused nodes mostly keep."""
    readers = {base.graph.made_by[name].input[0]: number for number, name in enumerate(layers)}
    proto, known = version.draft(), {*owners, *readers}
    for index, node in enumerate(flow.all_nodes(proto.graph.node)):
        value = named_after(layer_name(node), known)
        # A new node on a value that is unchanged prepares it for the layer that reads it.
        is_input = value != layer_name(node) and value in readers
        is_input = is_input and version.graph.producer(value) == base.graph.producer(value)
        number = readers[value] if is_input else owners.get(value, 0)
        node.name = f"{index}{_HOLDS_OTHERS if any(flow.bodies(node)) else f'<layer {number}>'}"
    return version.with_proto(proto)


def _runs(events: Iterable[Event], owners: Mapping[str, int]) -> Iterator[Counter[int]]:
    """Nanoseconds for each layer, in each run. A node of the runtime's own joins the one before."""
    times, number = Counter[int](), 0
    for event in sorted(events, key=lambda each: (each.end_ns, each.node is None)):
        if event.node is None:
            yield times
            times, number = Counter[int](), 0
        elif _HOLDS_OTHERS not in event.node.name:
            # The nodes that the runtime lays out afresh are named after their output.
            value = event.node.name.removeprefix(_WIDENED).partition("_nchwc")[0]
            tag = _TAG.search(event.node.name)
            number = int(tag[1]) if tag else owners.get(named_after(value, owners), number)
            times[number] += event.end_ns - event.start_ns
