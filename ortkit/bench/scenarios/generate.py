"""`generate`: a State takes a prompt and then one token at a time, or steps a recurrent model."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, pairwise
from time import perf_counter

from ortkit._util.text import format_names, format_number
from ortkit.bench.scenarios.base import END_TO_END, Context, Outcome, or_not_applicable
from ortkit.bench.settings import DEFAULT_PROMPT_LENGTH, DEFAULT_STEPS
from ortkit.bench.stats import summarize
from ortkit.bench.target import Feeds, on_a_free_worker
from ortkit.errors import InputError, RunError
from ortkit.report.formats.bench import Finding, Result
from ortkit.samples import NotApplicable
from ortkit.samples.steps import StepFeeds
from ortkit.session import Session, states_of
from ortkit.session.stateful import State
from ortkit.timing.rounds import FEWEST_SAMPLES, Round, round_runner

_SECONDS, _MOST_ROUNDS = 10, 100


@dataclass(frozen=True)
class _Sequence:
    """The feeds from an empty state to the last step."""

    kept: Feeds
    prompt: Sequence[Feeds]
    """One step, or one for each token if the model takes no more. Empty without a cache."""
    prompt_length: int
    steps: Sequence[Feeds]

    def time(self, state: State, into: list[list[float]]) -> None:
        """Adds the milliseconds of the prompt and of each step."""
        state.reset(self.kept)
        ticks = [perf_counter()]
        for part in (self.prompt, *([feeds] for feeds in self.steps)):
            for feeds in part:
                state.run(feeds)
            ticks.append(perf_counter())
        into.append([1000 * (end - start) for start, end in pairwise(ticks)])


def run_generate(context: Context) -> Outcome:
    links, callers = _links(context), context.callers
    with or_not_applicable("the links do not fit"):
        feeds = StepFeeds(context.workload.plan, states_of(context.session).layout(links))
    prompt_length, steps = _lengths(context, feeds)
    with ExitStack() as cleanup:
        states = [
            cleanup.enter_context(session.stateful(links, prompt_length + steps))
            for session in islice(cycle(context.target.sessions), callers)
        ]
        with or_not_applicable(f"the model fails within {prompt_length + steps:,} tokens or steps"):
            sequence = _accepted_sequence(feeds, states[0], prompt_length, steps)
        outcome = _measure(context, sequence, states)
    if not feeds.replaced:
        return outcome
    warning = f"generate made its own {format_names(feeds.replaced)}, whose lengths it sets."
    return replace(outcome, warnings=[warning])


def advice(session: Session) -> list[str]:
    """What to tell one who times single runs of a model that keeps state."""
    if len(session.outputs) < 2 or not (count := len(states_of(session).found.inputs)):
        return []
    return [
        f"The model keeps state in {count} of its inputs, which these cases feed afresh on every "
        "call. To time it as it is used, run --scenario generate."
    ]


def _links(context: Context) -> Mapping[str, str]:
    if context.settings.links:
        return context.settings.links
    found = states_of(context.session).found
    if found.doubts or not found.inputs:
        why = "no output of the model seems to be fed back to it."
        why = f"the model's state is in doubt. {found.doubts[0]}" if found.doubts else why
        raise NotApplicable(f"{why} Give each link as --link OUTPUT=INPUT")
    if found.guessed:
        flags = " ".join(f"--link {output}={name}" for output, name in found.inputs.items())
        raise NotApplicable(f"only shapes suggest that the model has state. If so, give {flags}")
    return found.inputs


def _lengths(context: Context, feeds: StepFeeds) -> tuple[int, int]:
    """The defaults share what the flags leave of the model's positions."""
    prompt, steps = context.settings.prompt_length, context.settings.steps
    if not feeds.has_cache:
        if prompt:
            raise NotApplicable("its state does not grow, so leave out --prompt-length")
        return 0, steps or DEFAULT_STEPS
    most = feeds.most_tokens or sys.maxsize
    prompt = prompt or max(1, min(DEFAULT_PROMPT_LENGTH, most - steps if steps else most // 2))
    steps = steps or max(1, min(DEFAULT_STEPS, most - prompt))
    if prompt + steps > most:
        raise NotApplicable(
            f"a prompt of {prompt:,} and {steps:,} more make {prompt + steps:,} tokens, and the "
            f"model has {most:,} positions. Lower --prompt-length or --steps"
        )
    return prompt, steps


def _accepted_sequence(feeds: StepFeeds, state: State, prompt_length: int, steps: int) -> _Sequence:
    """A sequence that has run once."""
    if feeds.has_cache:
        later = [feeds.step(1, prompt_length + number) for number in range(steps)]
    else:
        later = [feeds.step(1, 0)] * steps
    if feeds.takes_prompts:
        # Some exports declare a free number of new tokens, and work only with one.
        with suppress(InputError, RunError):
            whole = _Sequence(feeds.kept(), [feeds.step(prompt_length, 0)], prompt_length, later)
            whole.time(state, [])
            return whole
    prompt = [feeds.step(1, past) for past in range(prompt_length)]
    sequence = _Sequence(feeds.kept(), prompt, prompt_length, later)
    sequence.time(state, [])
    return sequence


def _measure(context: Context, sequence: _Sequence, states: Sequence[State]) -> Outcome:
    """In each round, every caller runs the whole sequence on a state of its own."""
    settings, callers = context.settings, len(states)
    times: list[list[float]] = []
    call = on_a_free_worker([partial(sequence.time, state, times) for state in states], callers)
    rounds: list[list[list[float]]] = []
    with round_runner(callers) as run_round:
        for _ in range(settings.warmup or 0):
            run_round(call, callers)
        started, done = perf_counter(), 0.0
        while done < 1:
            times.clear()
            run_round(call, callers)
            rounds.append(times.copy())
            context.keep_if_stopped(partial(_outcome, context, sequence, rounds.copy()))
            if settings.iterations:
                done = len(rounds) * callers / settings.iterations
            else:
                spent = max((perf_counter() - started) / _SECONDS, len(rounds) / _MOST_ROUNDS)
                done = min(spent, len(rounds) / FEWEST_SAMPLES)
            context.on_progress(min(done, 1))
    return _outcome(context, sequence, rounds)


def _outcome(context: Context, sequence: _Sequence, rounds: list[list[list[float]]]) -> Outcome:
    def result(case: str, items: int, part: slice) -> Result:
        samples = [tuple(ms for times in each for ms in times[part]) for each in rounds]
        timed = [Round(each, sum(each) / context.callers) for each in samples]
        return summarize(context.scenario, case, END_TO_END, items, timed)

    rows, steps, length = context.workload.items, len(sequence.steps), sequence.prompt_length
    decode = result("decode", rows, slice(1, None))
    values: dict[str, object] = {"steps": steps, "steps_per_s": decode.items_per_s / rows}
    if not sequence.prompt:
        summary = f"{format_number(decode.items_per_s / rows)} steps a second."
        return Outcome([decode], [Finding(context.scenario, summary, values)])
    prefill = result("prefill", rows * length, slice(1))
    values |= {
        "prompt_length": length,
        "first_token_ms": prefill.p50_ms,
        "tokens_per_s": decode.items_per_s,
    }
    singly = ", which the model takes one at a time" if len(sequence.prompt) > 1 else ""
    summary = (
        f"{format_number(prefill.p50_ms)} ms to the first token, after a prompt of {length:,}"
        f"{singly}. Then {format_number(decode.items_per_s)} tokens a second, for {steps:,} steps."
    )
    return Outcome([prefill, decode], [Finding(context.scenario, summary, values)])
