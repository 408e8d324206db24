"""The user's samples as a model would really get them, with its state carried from step to step.

A text for a decoder becomes a prompt and then single tokens. The samples of a recurrent model are
the chunks of a stream, in their order. Each version carries its own state, so its errors add up
as they would in use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ortkit._util.text import fold_names, format_names
from ortkit.analysis.roles import PAYLOADS, Role
from ortkit.analysis.state import Link
from ortkit.samples.padding import Padding, find_padding
from ortkit.samples.plan import Plan
from ortkit.samples.steps import StepFeeds
from ortkit.session import Session, states_of

Values: TypeAlias = Mapping[str, Any]

_SINGLE_TOKENS = 4  # at the end of each text
_LONGEST_STREAM = 256  # chunks
# These follow from the shapes of the data, so they are right even when they are generated.
_DERIVED = {Role.MASK, Role.PADDING, Role.LENGTH, Role.POSITIONS, Role.SEGMENTS, Role.FLAG}
_DERIVED |= {Role.SAMPLE_RATE, Role.IMAGE_SIZE, Role.SHAPE}


@dataclass(frozen=True)
class Sample:
    label: str
    steps: Sequence[Values]
    """The feeds of each run that it takes, less the state."""
    padding: Sequence[Padding] = ()
    empty_state: Values | None = field(default_factory=dict)
    """What its first run starts from. None if it continues the sample before it."""


class Stepping:
    """How a model is stepped through samples like `first`.

    Args:
        links: The model's state, from outputs to inputs. By default, what the graph shows.
    """

    def __init__(
        self, session: Session, first: Plan, links: Mapping[str, str] | None = None
    ) -> None:
        states, given = states_of(session), first.overrides.sources
        if links is None and len(first.signature.inputs) > len(given) and not states.found.doubts:
            # Equal shapes alone do not show state: a latent is as large as the noise that made it.
            found = states.found
            links = {o: name for o, name in found.inputs.items() if found.evidence[o] != "shapes"}
        fed = {each.name for each in first.signature.inputs}
        if links:
            states.layout(links)  # which refuses wrong links
        links = {o: name for o, name in (links or {}).items() if name in fed and name not in given}
        self._layout = layout = states.layout(links) if links else None
        # Without a flag, no step computes a constant cache, so it has to come from the user.
        self.links = [k for k in layout.links if layout.flag or not k.is_constant] if layout else []
        self._flag = {}
        if layout and (flag := layout.flag):
            spec = session.inputs[flag.name]
            shape, when = [1] * len(spec.shape or ()), flag.with_state
            self._flag = {
                on: {flag.name: np.full(shape, on == when, spec.dtype)} for on in (False, True)
            }
        feeds = layout and StepFeeds(first, layout)
        has_ids = any(each.role is Role.IDS for each in first.signature.inputs)
        self.decodes = bool(feeds and feeds.takes_prompts and has_ids)
        """Whether each sample is a text, and not a chunk of a stream."""

    @property
    def has_streams(self) -> bool:
        """Whether a sample continues the one before it, so that their order matters."""
        return bool(self.links) and not self.decodes

    def describe(self) -> list[str]:
        """A sentence for the report, if there is state."""
        if self.decodes:
            return [
                f"Each runs as a prompt, and then its last {_SINGLE_TOKENS} tokens one at a time."
            ]
        names = format_names(name for name, _ in fold_names({k.input: 0 for k in self.links}))
        return [f"They run in order, with the state {names} carried along."] * bool(names)

    def generated(self, plan: Plan) -> list[str]:
        """The inputs that would get made-up data: it says nothing of what the model will see."""
        known = {*plan.overrides.sources, *(link.input for link in self.links)}
        return [
            each.name
            for each in plan.signature.inputs
            if each.name not in known
            and (each.role in PAYLOADS or each.port.category == "float")
            and each.role not in _DERIVED
            and (all(plan.shape(each)) or each.role is Role.CACHE)
        ]

    def samples(
        self, plans: Iterable[tuple[str, Plan]], longest: int = _LONGEST_STREAM
    ) -> Iterator[Sample]:
        """A stream starts again after `longest` chunks, or where its state changes shape."""
        count, past, shapes = 0, 0, None
        for label, plan in plans:
            if not self._layout or not self.links:
                yield Sample(label, [plan.feeds()], list(find_padding(plan)))
                continue
            feeds = StepFeeds(plan, self._layout)
            whole, tokens = feeds.part(0, feeds.tokens), feeds.tokens
            state, padding = self._empty_state(whole), list(find_padding(whole))
            if self.decodes:
                ends = range(max(1, tokens - _SINGLE_TOKENS), tokens + 1)
                parts = map(feeds.part, [0, *ends], ends)
                yield Sample(
                    label, [self._feeds(e, n) for n, e in enumerate(parts)], padding, state
                )
                continue
            before, shapes = shapes, [each.shape for each in state.values()]
            is_full = feeds.has_cache and past + tokens > (feeds.most_tokens or past + tokens)
            if shapes != before or is_full or count >= min(longest, _LONGEST_STREAM):
                count = past = 0
            step = self._feeds(feeds.part(0, tokens, past), count)
            yield Sample(label, [step], padding, None if count else state)
            count, past = count + 1, past + tokens

    def _feeds(self, plan: Plan, number: int) -> dict[str, Any]:
        state = {link.input for link in self.links}
        inputs = (each for each in plan.signature.inputs if each.name not in state)
        return {each.name: plan.feed(each) for each in inputs} | self._flag.get(number > 0, {})

    def _empty_state(self, plan: Plan) -> dict[str, Any]:
        inputs = {each.name: each for each in plan.signature.inputs}
        state = (inputs[link.input] for link in self.links)
        return {each.name: np.zeros(plan.shape(each), each.port.dtype) for each in state}


class Player:
    """Runs samples in their order on one version of a model, which feeds its own state back."""

    def __init__(self, run: Callable[[Values], Values], links: Sequence[Link] = ()) -> None:
        self.run, self._links = run, links
        self._state: dict[str, Any] = {}

    def steps(self, sample: Sample) -> Iterator[tuple[Values, Values]]:
        """The whole feeds of each run, with its outputs."""
        if sample.empty_state is not None:
            self._state = dict(sample.empty_state)
        for number, step in enumerate(sample.steps):
            outputs = self.run(feeds := {**step, **self._state})
            is_first = number == 0 and sample.empty_state is not None
            for link in self._links:
                if is_first or not link.is_constant:
                    self._state[link.input] = outputs[link.output]
            yield feeds, outputs

    def last_feeds(self, sample: Sample) -> Values:
        return list(self.steps(sample))[-1][0]

    def answer(self, sample: Sample) -> dict[str, Any]:
        """The outputs that one run on the whole sample would give."""
        steps = [outputs for _, outputs in self.steps(sample)]
        state = {link.output: self._state[link.input] for link in self._links}
        joined = {
            name: _join([each[name] for each in steps]) for name in steps[0] if name not in state
        }
        return joined | state


def _join(parts: Sequence[Any]) -> Any:
    """Along the tokens. An output that relates pairs of tokens is left as the last step's."""
    if len(parts) == 1 or not all(isinstance(each, np.ndarray) for each in parts):
        return parts[-1]
    if len({(each.shape[:1], each.shape[2:]) for each in parts}) > 1 or not parts[0].ndim:
        return parts[-1]
    has_tokens = parts[0].ndim > 2 or len({each.shape for each in parts}) > 1
    return np.concatenate(parts, axis=int(has_tokens))
