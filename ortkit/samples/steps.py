"""Feeds for the steps of a model that keeps state: a prompt, and then one token at a time."""

from dataclasses import replace
from typing import Any

from ortkit.analysis.dims import Dim, Kind
from ortkit.analysis.roles import Role
from ortkit.analysis.state import StateLayout
from ortkit.samples.overrides import Overrides
from ortkit.samples.plan import Plan


class StepFeeds:
    """`plan` is one that the model accepts. Its sizes hold, apart from the numbers of tokens."""

    def __init__(self, plan: Plan, layout: StateLayout) -> None:
        self._plan, inputs = plan, {each.name: each for each in plan.signature.inputs}
        unfed = {link.input for link in layout.links} | {layout.flag and layout.flag.name}
        fed = [each for each in inputs.values() if each.name not in unfed]

        def dims_at(name: str, axis: int) -> set[str]:
            dim = inputs[name].axes[axis] if name in inputs else None
            return {dim.name} if isinstance(dim, Dim) else set()

        self._past: set[str] = set()
        self._new: set[str] = set()
        for link in layout.links:
            if link.growing_axis is not None:
                self._past |= dims_at(link.input, link.growing_axis)
                for name, axis in layout.sources_of(link.next_length):
                    self._new |= set() if name in unfed else dims_at(name, axis)
        self.has_cache = bool(self._past)
        """Whether the state grows. If not, every step is fed the same."""
        if self.has_cache and not self._new:
            ids = (dim for each in fed if each.role is Role.IDS for dim in each.dims)
            self._new = {dim.name for dim in ids if dim.kind is Kind.TOKENS}
        self.takes_prompts = bool(self._new)
        """Whether a step's number of tokens is a free dim."""

        self._totals = {dim.name for dim in plan.signature.of_kind(Kind.TOTAL)}
        changing = self._new | self._past | self._totals
        self._kept = [
            each
            for each in fed
            if self.has_cache
            and each.role in (Role.CACHE, Role.EMBEDDING)
            and each.extents
            and any(dim.kind is not Kind.BATCH for dim in each.dims)
            and changing.isdisjoint(dim.name for dim in each.dims)
        ]
        self._fed = [each for each in fed if each not in self._kept]
        self.replaced = [
            each.name
            for each in self._fed
            if each.name in plan.overrides.given
            and not changing.isdisjoint(dim.name for dim in each.dims)
        ]
        """The inputs whose given values are not used, as their lengths change with each step."""
        limits = (n for name, n in plan.signature.limits.items() if name in self._new)
        self.most_tokens = min(limits, default=plan.signature.max_length)

    def kept(self) -> dict[str, Any]:
        """What stays on the device for all steps, such as an encoder's output."""
        return {each.name: self._plan.feed(each) for each in self._kept}

    @property
    def tokens(self) -> int:
        """How many tokens the plan itself has."""
        return max((self._plan.sizes.get(name, 1) for name in self._new), default=1)

    def part(self, start: int, end: int, past: int = 0) -> Plan:
        """The plan for its own tokens from `start` to `end`, if `past` others came before them."""
        plan, given = self._plan, dict(self._plan.overrides.given)
        for each in (each for each in self._fed if each.name in self.replaced):
            names = [axis.name if isinstance(axis, Dim) else "" for axis in each.axes]
            if past and not self._totals.isdisjoint(names):  # it has to cover the past too
                del given[each.name]
                continue
            cuts = dict.fromkeys(self._new, slice(start, end))
            cuts |= dict.fromkeys(self._totals, slice(end))
            given[each.name] = given[each.name][tuple(cuts.get(n, slice(None)) for n in names)]
        return self._resized(end - start, past + start, replace(plan.overrides, given=given))

    def step(self, tokens: int, past: int) -> dict[str, Any]:
        """The feeds of a step of so many tokens, after `past` others."""
        plan = self._plan
        if self.has_cache:
            given = {n: v for n, v in plan.overrides.given.items() if n not in self.replaced}
            overrides = replace(plan.overrides, given=given, seed=plan.overrides.seed + past)
            plan = self._resized(tokens, past, overrides)
        return {each.name: plan.feed(each) for each in self._fed}

    def _resized(self, tokens: int, past: int, overrides: Overrides) -> Plan:
        plan = self._plan
        sizes = {name: n for name, n in plan.sizes.items() if name not in self._totals}
        sizes |= dict.fromkeys(self._new, tokens) | dict.fromkeys(self._past, past)
        derived = {n: f for n, f in plan.derived.items() if n not in self._new | self._past}
        return replace(plan, sizes=sizes, overrides=overrides, derived=derived)
