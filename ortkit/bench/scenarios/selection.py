"""From the names in --scenario to scenarios, built in or from plugins."""

from collections.abc import Sequence

from ortkit._util.text import suggest
from ortkit.bench.scenarios.base import Scenario
from ortkit.bench.scenarios.coarse import run_coarse
from ortkit.bench.scenarios.generate import run_generate
from ortkit.bench.scenarios.latency import run_batch, run_single
from ortkit.bench.scenarios.scratchpad import run_scratchpad
from ortkit.bench.settings import ALL_SCENARIOS
from ortkit.errors import OptionsError
from ortkit.plugin.extensions import Extensions

DEFAULTS = (
    Scenario("single", run_single),
    Scenario("batch", run_batch),
    Scenario("coarse", run_coarse),
    Scenario("scratchpad", run_scratchpad),
)
GENERATE = Scenario("generate", run_generate)
BUILT_IN = (*DEFAULTS, GENERATE)
_RESERVED = {ALL_SCENARIOS: DEFAULTS} | {scenario.name: (scenario,) for scenario in BUILT_IN}


def select(names: Sequence[str], extensions: Extensions) -> list[Scenario]:
    """The scenarios with these names. "all" means the default ones, and loads no plugin."""
    chosen = (_RESERVED.get(name) or [_from_plugins(name, extensions)] for name in names)
    return list(dict.fromkeys(scenario for scenarios in chosen for scenario in scenarios))


def _from_plugins(name: str, extensions: Extensions) -> Scenario:
    offered = extensions.collect("ortkit_scenarios", Scenario)
    found = [(origin, scenario) for origin, scenario in offered.items if scenario.name == name]
    if len(found) > 1:
        origins = " and ".join(origin for origin, _ in found)
        raise OptionsError(f"Two scenarios are named {name!r}: from {origins}. Remove one.")
    if not found:
        advice = suggest(name, [*_RESERVED, *(scenario.name for _, scenario in offered.items)])
        lines = [f"Unknown scenario {name!r}. {advice}", *offered.set_aside.values()]
        raise OptionsError("\n".join(lines))
    return found[0][1]
