"""Running a decoder after its encoder, and choosing tokens as transformers' greedy search does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ortkit._util.text import format_names
from ortkit.analysis.state import StateLayout
from ortkit.errors import InputError, ModelError, RunError
from ortkit.measure.samples import Values
from ortkit.session import Session, states_of

LOGITS, MOST_TOKENS = "logits", 128

_Texts: TypeAlias = Sequence[Sequence[int]]

_MASK = "encoder_attention_mask"
_IDS = ("input_ids", "decoder_input_ids")
_FROM_ENCODER = {
    "encoder_hidden_states": "last_hidden_state",
    _MASK: "attention_mask",
}
_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings")


class Generation:
    """The rules for choosing tokens, from config.json and generation_config.json."""

    def __init__(self, config: Values, generation: Values) -> None:
        layers = (config.get("decoder") or {}, config, generation)
        given = {key: value for each in layers for key, value in each.items() if value is not None}
        start = given.get("decoder_start_token_id", given.get("bos_token_id"))
        if start is None:
            raise InputError(
                "The decoder's first token is not known. Put the model's config.json or "
                "generation_config.json, with its decoder_start_token_id, in the folder."
            )
        try:
            self.start, self.forced = int(start), _forced(given)
            self._ends = _numbers(given.get("eos_token_id", []))
            alone = [words[0] for words in given.get("bad_words_ids", ()) if len(words) == 1]
            self._never = _numbers([*given.get("suppress_tokens", ()), *alone])
            self._not_first = _numbers(given.get("begin_suppress_tokens", []))
            self._longest = min(int(given.get(key, MOST_TOKENS)) for key in _POSITION_LIMITS)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"The model's settings for generation are not valid ({error!r}). "
                "Check its config.json and generation_config.json."
            ) from error
        self.prompt_length = 1 + max(self.forced, default=0)

    def choose(self, scores: Any, position: int) -> int:
        if allowed := self.forced.get(position):
            return allowed[0] if len(allowed) == 1 else allowed[scores[allowed].argmax()]
        banned = [*self._never, *self._not_first * (position == self.prompt_length)]
        scores = scores.astype(np.float32)
        scores[[each for each in banned if each < len(scores)]] = -np.inf
        return int(scores.argmax())

    def is_finished(self, tokens: Sequence[int]) -> bool:
        is_ended = len(tokens) > self.prompt_length and tokens[-1] in self._ends
        return is_ended or len(tokens) >= min(self._longest, MOST_TOKENS)


def _numbers(value: Any) -> list[int]:
    return [int(each) for each in (value if isinstance(value, list) else [value])]


def _forced(given: Values) -> dict[int, list[int]]:
    """The tokens that are allowed at each position of the prompt."""
    pairs = given.get("forced_decoder_ids", ())
    forced = {int(place): _numbers(token) for place, token in pairs if token is not None}
    if "forced_bos_token_id" in given:
        forced[1] = _numbers(given["forced_bos_token_id"])
    if languages := given.get("lang_to_id"):  # the model picks one, unless the settings do
        name = given.get("language")
        named = languages.get(name, languages.get(f"<|{name}|>"))
        forced[1] = _numbers(named or forced.get(1) or list(languages.values()))
    if (tasks := given.get("task_to_id")) and ("task" in given or 2 not in forced):
        forced[2] = _numbers(tasks[given.get("task", "transcribe")])
    untimed = given.get("no_timestamps_token_id")
    if untimed and not given.get("return_timestamps") and [untimed] not in forced.values():
        forced[1 + max(forced, default=0)] = _numbers(untimed)
    return forced


class Decoder:
    """How to feed any version of a decoder. Its `context` is what it takes from the encoder."""

    def __init__(self, original: Session, links: Mapping[str, str] | None) -> None:
        states, self._inputs = states_of(original), original.inputs
        has_cache = bool(links or states.found.inputs)
        self._layout = states.layout(links) if has_cache else StateLayout((), None, {})
        self._ids = next((name for name in _IDS if name in original.inputs), "")
        if not self._ids or LOGITS not in original.outputs:
            raise ModelError(
                f"The decoder has to take {_IDS[0]!r} and give {LOGITS!r}. "
                "Optimize each file by itself, on feeds that you have recorded."
            )
        made = {*self._step([[0]], 0, 1), *(link.input for link in self._layout.links)}
        self._from_encoder = [name for name in original.inputs if name not in made]

    def context(self, feeds: Values, outputs: Values) -> Values:
        """From the encoder's feeds and outputs."""
        known = {**feeds, "last_hidden_state": next(iter(outputs.values())), **outputs}
        found = {n: known.get(n, known.get(_FROM_ENCODER.get(n, n))) for n in self._from_encoder}
        if lacking := [name for name, value in found.items() if value is None]:
            raise ModelError(
                f"The decoder takes {format_names(lacking)}, which its encoder does not give. "
                "Optimize each file by itself, on feeds that you have recorded."
            )
        return found

    def generate(
        self, session: Session, contexts: Sequence[Values], rules: Generation
    ) -> list[list[int]]:
        """The tokens for each context, from the start token to the end token.

        Reading the weights takes most of a step, so a batch costs little more than one text.
        """
        if len(contexts) > 1:
            with suppress(InputError, RunError, ValueError, IndexError):  # it may take no batch
                return self._generate(session, _stacked(contexts), len(contexts), rules)
        return [self._generate(session, dict(each), 1, rules)[0] for each in contexts]

    def steps(
        self, session: Session, context: Values, tokens: Sequence[int], ends: Iterable[int]
    ) -> Iterator[tuple[Values, Values]]:
        """The feeds and outputs of a run up to each of `ends`, after the cache if there is one."""
        held = dict(context)
        return (self._run(session, held, [tokens], *span) for span in pairwise([0, *ends]))

    @property
    def has_cache(self) -> bool:
        return bool(self._layout.links)

    def _generate(
        self, session: Session, held: dict[str, Any], count: int, rules: Generation
    ) -> list[list[int]]:
        texts = unfinished = [[rules.start] for _ in range(count)]
        while unfinished:
            end = len(unfinished[0])
            _, outputs = self._run(session, held, unfinished, end - 1, end)
            for tokens, scores in zip(unfinished, outputs[LOGITS], strict=True):
                tokens.append(rules.choose(scores[-1], end))
            rows = [row for row, tokens in enumerate(unfinished) if not rules.is_finished(tokens)]
            if 0 < len(rows) < len(unfinished):
                held = {name: value[rows] for name, value in held.items()}
            unfinished = [unfinished[row] for row in rows]
        return texts

    def _run(
        self, session: Session, held: dict[str, Any], texts: _Texts, start: int, end: int
    ) -> tuple[Values, Values]:
        """`held` has the context, and takes in the new cache."""
        feeds = {**held, **self._step(texts, start if self.has_cache else 0, end)}
        feeds |= {} if start else self._empty_state(feeds)
        outputs, links = session.run(feeds), self._layout.links
        held |= {k.input: outputs[k.output] for k in links if not (start and k.is_constant)}
        return feeds, outputs

    def _step(self, texts: _Texts, start: int, end: int) -> Values:
        flag, names = self._layout.flag, self._layout.tokens
        values: dict[str | None, Any] = {
            self._ids: [tokens[start:end] for tokens in texts],
            names.mask or "decoder_attention_mask": np.ones((len(texts), end)),
            names.positions or "position_ids": [range(start, end)] * len(texts),
            names.places or "cache_position": range(start, end),
        }
        if flag:
            rank = len(self._inputs[flag.name].shape or ())
            values[flag.name] = np.full([1] * rank, (start > 0) == flag.with_state)
        return {
            n: np.array(values[n], spec.dtype) for n, spec in self._inputs.items() if n in values
        }

    def _empty_state(self, feeds: Values) -> Values:
        layout, shapes = self._layout, {name: value.shape for name, value in feeds.items()}
        return {
            link.input: np.zeros(
                [layout.evaluate(dim or 0, shapes) for dim in link.empty_shape or ()],
                self._inputs[link.input].dtype,
            )
            for link in layout.links
        }


def _stacked(contexts: Sequence[Values]) -> dict[str, Any]:
    """As one batch. Where a mask hides them, zeros make up the shorter ones' positions."""

    def padded(array: Any, length: int) -> Any:
        widths = [(0, (length - size) * (axis == 1)) for axis, size in enumerate(array.shape)]
        return np.pad(array, widths) if _MASK in contexts[0] else array

    by_name = {name: [each[name] for each in contexts] for name in contexts[0]}
    return {
        name: np.concatenate([padded(each, max(a.shape[1] for a in arrays)) for each in arrays])
        for name, arrays in by_name.items()
    }
