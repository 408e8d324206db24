"""What the benchmarks share: timing sides in turn, and a table of targets."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its model builders

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def in_turn(
    sides: Mapping[str, Callable[[], object]],
    *,
    rounds: int,
    calls: int = 1,
    pause: float = 0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Seconds per call for each side in each round, after one round of warm-up.

    The order reverses every round, so drift hits all sides alike. `pause` lets the last side's
    threads stop spinning.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    order = list(sides.items())
    for _ in range(rounds + 1):
        for name, call in order:
            time.sleep(pause)
            started = clock()
            for _ in range(calls):
                call()
            seconds[name].append((clock() - started) / calls)
        order.reverse()
    return {name: values[1:] for name, values in seconds.items()}


class Median(float):
    """A median that remembers the range of the middle four fifths of its values."""

    def __new__(cls, values: list[float]) -> "Median":
        median = super().__new__(cls, statistics.median(values))
        ordered, tenth = sorted(values), len(values) // 10
        median.range = f"({ordered[tenth]:.2f} to {ordered[-1 - tenth]:.2f})"
        return median


def median_ratio(numerators: list[float], denominators: list[float]) -> Median:
    return Median([a / b for a, b in zip(numerators, denominators, strict=True)])


class Targets:
    """Prints each figure beside its target, and remembers whether any was missed."""

    def __init__(self) -> None:
        self.missed = False

    def at_most(self, work: str, figure: float, target: float, note: str = "") -> None:
        self._report(work, figure, f"<= {target:g}", figure <= target, note)

    def at_least(self, work: str, figure: float, target: float, note: str = "") -> None:
        self._report(work, figure, f">= {target:g}", figure >= target, note)

    def exit(self) -> None:
        sys.exit(int(self.missed))

    def _report(self, work: str, figure: float, target: str, met: bool, note: str) -> None:
        self.missed |= not met
        shown = f"{figure:.2f}" if isinstance(figure, float) else figure
        if isinstance(figure, Median):
            note = f"{figure.range} {note}"
        print(f"{work:<46}{shown:>8}  {target:<8}{'ok' if met else 'MISSED':<7}{note}", flush=True)
