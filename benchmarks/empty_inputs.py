"""Empty inputs and bad integers into every operator, through the bare runtime and through ortkit.

    python benchmarks/empty_inputs.py [both|bare|ortkit] [PATTERN]

It lists the calls that kill or hang their process, of which ortkit must have none. Run it on each
new runtime, and add what it finds to ortkit/runtime/fatal.py. It forks, so it needs POSIX.
"""

import contextlib
import itertools
import mmap
import os
import re
import resource
import signal
import sys
from collections import Counter

from harness import Targets

# isort: split
import numpy as np
import onnxruntime
from empty_cases import all_cases

import ortkit
import ortkit.rewrite.guards.insertion  # here, so that no child spends its time on importing

engine = ortkit.Engine()

MOST_COMBINED = 5
CPU_SECONDS_TO_HANG = 1
MOST_BYTES = 4 << 30
BAD_INTEGERS = (0, -1, -100_000, 1_000_000)


def emptied(feeds):
    """Shapes with 0 for one axis, for several of equal size, for those of two sizes, or for all."""
    by_size = {}
    for name, array in feeds.items():
        for axis, size in enumerate(array.shape):
            by_size.setdefault(size, []).append((name, axis))
    choices = [[each for group in by_size.values() for each in group]]
    for group in by_size.values():
        counts = range(1, len(group) + 1) if len(group) <= MOST_COMBINED else (1, len(group))
        choices += [some for count in counts for some in itertools.combinations(group, count)]
        choices += [[each for each in group if each[1] == axis] for _, axis in group]
    choices += [a + b for a, b in itertools.combinations(by_size.values(), 2)]
    return [
        {
            name: tuple(0 if (name, axis) in zeros else n for axis, n in enumerate(array.shape))
            for name, array in feeds.items()
        }
        for zeros in sorted({frozenset(each) for each in choices if each}, key=sorted)
    ]


def spoiled(case):
    """Values to fill one integer input with, or two with the pair that overflows a division."""
    ranges = {n: np.iinfo(a.dtype) for n, a in case.feeds.items() if a.dtype.kind in "iu"}
    if case.operator == "Loop":  # which rightly takes long over a large count
        return []
    if case.operator not in ("Div", "Mod"):  # elsewhere the short types are data, not sizes
        ranges = {name: each for name, each in ranges.items() if each.bits >= 32}
    fills = [
        {name: value}
        for name, each in ranges.items()
        for value in dict.fromkeys((*BAD_INTEGERS, each.min, each.max))
        if each.min <= value <= each.max
    ]
    pairs = itertools.pairwise(name for name, each in ranges.items() if each.min)
    return fills + [{first: ranges[first].min, second: -1} for first, second in pairs]


def changed(array, change):
    """An array cut to a shape, or filled with a number."""
    if isinstance(change, tuple):
        return array[(*map(slice, change), ...)]
    return array if change is None else np.full_like(array, change)


def open_bare(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 2, 4
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def open_ortkit(model):
    return engine.session(model, provider="cpu", intra_threads=2, spin=False).run


def kind_of(case, changes):
    listed = map(changes.get, case.feeds)
    return case.operator, *(tuple(map(bool, c)) if isinstance(c, tuple) else c for c in listed)


def attempt(open_session, calls, start, progress, answered, fatal):
    """In a child: make the calls from `start` on. `progress` says which is under way."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    opened = run = None
    for index in range(start, len(calls)):
        case, changes = calls[index]
        if kind_of(case, changes) in fatal:
            continue
        progress[0] = index
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_TO_HANG)
        if case is not opened:
            opened, run = case, None
            with contextlib.suppress(Exception):  # this runtime lacks the operator or its opset
                run = open_session(case.model)
        if run:
            progress[1] += 1
            with contextlib.suppress(Exception):
                run({name: changed(a, changes.get(name)) for name, a in case.feeds.items()})
                answered[index] = True


def sweep(open_session, calls):
    """How many kinds of call died, and which calls gave an answer.

    One child makes them all, and is replaced when it dies.
    """
    answered = np.frombuffer(mmap.mmap(-1, len(calls)), bool)
    progress, start, fatal = np.frombuffer(mmap.mmap(-1, 16), np.int64), 0, set()
    while start < len(calls):
        if not (child := os.fork()):
            attempt(open_session, calls, start, progress, answered, fatal)
            os._exit(0)
        if not (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            break
        case, changes = calls[progress[0]]
        print(case.operator, signal.Signals(-code).name, case.name, changes, sep=" | ")
        fatal.add(kind_of(case, changes))
        start = progress[0] + 1
    print(f"{progress[1]} calls were made", flush=True)
    return len(fatal), answered


if __name__ == "__main__":
    sides = {"bare": open_bare, "ortkit": open_ortkit}
    chosen = [side for side in sides if sys.argv[1:2] in ([], ["both"], [side])]
    pattern = "".join(sys.argv[2:3])
    cases = [case for case in all_cases() if re.search(pattern, case.name)]
    calls = [
        (case, changes) for case in cases for changes in (*emptied(case.feeds), *spoiled(case))
    ]
    print(f"onnxruntime {onnxruntime.__version__}, {len(cases)} models", flush=True)
    deaths, answered = {}, {}
    for side in chosen:
        deaths[side], answered[side] = sweep(sides[side], calls)
    if len(chosen) == 2:
        lost = itertools.compress(calls, answered["bare"] & ~answered["ortkit"])
        print("answered only by the bare runtime:", dict(Counter(c.operator for c, _ in lost)))
    targets = Targets()
    if "bare" in deaths:
        print(f"{deaths['bare']} kinds of call killed the bare runtime")
    if "ortkit" in deaths:
        targets.at_most("kinds of call that killed ortkit", deaths["ortkit"], 0)
    targets.exit()
