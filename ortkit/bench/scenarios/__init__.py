"""The scenarios: each one picks its cases, has the Context time them, and says what it found."""

from collections.abc import Sequence

from ortkit._text import suggest
from ortkit.bench.scenarios.base import Case, Context, Outcome, Scenario
from ortkit.bench.scenarios.coarse import run_coarse
from ortkit.bench.scenarios.latency import run_batch, run_single
from ortkit.bench.scenarios.scratchpad import run_scratchpad
from ortkit.bench.settings import ALL_SCENARIOS
from ortkit.errors import OptionsError

__all__ = ["BUILT_IN", "Case", "Context", "Outcome", "Scenario", "select"]

BUILT_IN = (
    Scenario("single", run_single),
    Scenario("batch", run_batch),
    Scenario("coarse", run_coarse),
    Scenario("scratchpad", run_scratchpad),
)


def select(names: Sequence[str], extra: Sequence[Scenario] = ()) -> list[Scenario]:
    """The scenarios with these names. "all" means the built-in ones, never the `extra` ones."""
    choices: dict[str, Sequence[Scenario]] = {ALL_SCENARIOS: BUILT_IN}
    choices |= {scenario.name: [scenario] for scenario in (*BUILT_IN, *extra)}
    for name in names:
        if name not in choices:
            raise OptionsError(f"Unknown scenario {name!r}. {suggest(name, choices)}")
    return list(dict.fromkeys(scenario for name in names for scenario in choices[name]))
