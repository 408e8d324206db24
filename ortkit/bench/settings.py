"""What to measure and how often, checked before any model is opened."""

from collections.abc import Mapping
from dataclasses import dataclass

from ortkit.errors import OptionsError

ALL_SCENARIOS = "all"
DEFAULT_BATCH_SIZES = (4, 8, 16)
DEFAULT_CANDIDATES = 77
DEFAULT_KEEP = 16
DEFAULT_PROMPT_LENGTH = 128
DEFAULT_STEPS = 64

MOST_ITERATIONS = 1_000_000
MOST_CALLERS = 1024
MOST_ITEMS = 1_000_000
MOST_STEPS = 16_384  # all their masks are made beforehand
MOST_BATCH_SIZES = 64
MOST_RATES = 64
SLOWEST_RATE, FASTEST_RATE = 0.001, 1_000_000
LARGEST_SEED = 2**32 - 1


@dataclass(frozen=True)
class Settings:
    """The benchmark's own flags. None leaves the choice to the runner, which may scale it down."""

    scenarios: tuple[str, ...] = (ALL_SCENARIOS,)
    iterations: int | None = None
    warmup: int | None = None
    callers: int | None = None
    batch_sizes: tuple[int, ...] | None = None
    candidates: int | None = None
    keep: int = DEFAULT_KEEP
    coarse_model: str | None = None
    rates: tuple[float, ...] | None = None
    prompt_length: int | None = None
    steps: int | None = None
    links: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        check_count("--iterations", self.iterations, 1, MOST_ITERATIONS)
        check_count("--warmup", self.warmup, 0, MOST_ITERATIONS)
        check_count("--callers", self.callers, 1, MOST_CALLERS)
        check_count("--candidates", self.candidates, 2, MOST_ITEMS)
        check_count("--keep", self.keep, 1, MOST_ITEMS)
        check_count("--prompt-length", self.prompt_length, 1, MOST_ITEMS)
        check_count("--steps", self.steps, 1, MOST_STEPS)
        if self.batch_sizes is not None:
            check_count("The number of --batch-sizes", len(self.batch_sizes), 1, MOST_BATCH_SIZES)
            for size in self.batch_sizes:
                check_count("Each of --batch-sizes", size, 1, MOST_ITEMS)
        if self.rates is not None:
            _check_rates(self.rates)
        candidates = self.candidates or DEFAULT_CANDIDATES
        if self.keep >= candidates:
            raise OptionsError(
                f"--keep ({self.keep}) must be less than --candidates ({candidates}), or the "
                "cascade has nothing to drop. Lower --keep or raise --candidates."
            )

    def for_report(self, callers: int, seed: int) -> dict[str, object]:
        """The settings that compare and profile record."""
        return {
            "iterations": self.iterations,
            "warmup": self.warmup,
            "callers": callers,
            "seed": seed,
        }


def _check_rates(rates: tuple[float, ...]) -> None:
    check_count("The number of rates in --rate", len(rates), 1, MOST_RATES)
    for rate in rates:
        if not SLOWEST_RATE <= rate <= FASTEST_RATE:
            raise OptionsError(
                f"--rate must be from {SLOWEST_RATE} to {FASTEST_RATE:,} requests a second, "
                f"not {rate:g}."
            )


def check_count(flag: str, count: int | None, least: int, most: int) -> None:
    if count is not None and not least <= count <= most:
        raise OptionsError(f"{flag} must be from {least} to {most:,}, not {count:,}.")
