"""Which columns of a table, or keys of a record, feed which inputs."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ortkit._util.text import format_names, suggest
from ortkit.analysis.roles import COMPANIONS
from ortkit.analysis.signature import Input
from ortkit.samples.readers import names as usual
from ortkit.samples.readers.base import SampleConsumer, Values, as_request
from ortkit.samples.readers.numbers import is_amount
from ortkit.samples.readers.text import TextEncoder

_MOST_LISTED = 12

Row = Sequence[Any]


class Columns:
    """Matches by name, or else finds the text, or else takes the columns in order.

    Only the columns that --columns lists are looked at, if it is given. Otherwise a column is left
    out only where there is no doubt, and any other table is refused.

    Args:
        names: Empty strings, if the table has no header.
        head: The first rows, with numbers and lists parsed, and None for a missing value.
        noun: "column" or "key".
    """

    def __init__(
        self, target: SampleConsumer, names: Sequence[str], head: Sequence[Row], noun: str
    ) -> None:
        self._target, self._names, self._head, self._noun = target, names, head, noun
        self._is_chosen = bool(target.flags.columns)
        chosen = [each for text in target.flags.columns for each in self._choose(text)]
        self._named = self._match_names(chosen or [(i, None) for i in range(len(names))])
        offered = [index for index, _ in chosen] or range(len(names))
        taken = set(self._named.values())
        rest = [index for index in offered if index not in taken]
        self._texts = self._find_texts(rest)
        self._encoder = TextEncoder(target) if self._texts else None
        self._spans = [] if self._texts else self._share_out(rest)
        spanned = (index for _, span in self._spans for index in span)
        self.used = [*self._named.values(), *self._texts, *spanned]
        self._check_none_is_misnamed(sorted(set(offered) - set(self.used)))

    @property
    def how(self) -> str:
        parts = [f"{self._noun}s matched to inputs by name"] * bool(self._named)
        if self._encoder:
            parts.append(f"the text in {self._list(self._texts)}, {self._encoder.how}")
        parts += (f"{self._list(span)} as {each.name!r}" for each, span in self._spans)
        unused = sorted(set(range(len(self._names))) - set(self.used))
        return ", and ".join(parts) + (f"; {self._list(unused)} left out" if unused else "")

    def values(
        self,
        row: Row,
        number: Callable[[Any], Any] = lambda cell: cell,
        text: Callable[[Any], Any] = lambda cell: cell,
    ) -> Values:
        """`text` converts a cell for an input that takes strings, and `number` for any other."""

        def cell(index: int, name: str) -> Any:
            if self._target.ports[name].category == "text":
                return text(row[index])
            try:
                if isinstance(value := number(row[index]), str):
                    raise ValueError(f"{value!r:.40} is text, and {name!r} takes numbers")
                return math.nan if value is None else value
            except ValueError as error:
                raise ValueError(f"{self._list([index])}: {error}") from error

        values = self._encoder.encode(*(text(row[i]) for i in self._texts)) if self._encoder else {}
        for name, index in self._named.items():
            values[name] = value = cell(index, name)
            if not isinstance(value, list | dict) and name in self._target.inputs:
                values[name] = as_request(np.array(value, object), self._target.inputs[name])
        for each, span in self._spans:
            item = np.array([cell(index, each.name) for index in span], object)
            values[each.name] = as_request(item.reshape(_item_shape(each)), each)
        return values

    def _choose(self, text: str) -> list[tuple[int, str | None]]:
        """The columns that one item of --columns stands for, with the input if it names one."""
        if (index := self._find(text)) is not None:
            return [(index, None)]
        name, _, column = (part.strip() for part in text.partition("="))
        if name in self._target.ports and (index := self._find(column)) is not None:
            return [(index, name)]
        first, last = (self._find(part.strip()) for part in text.partition(":")[::2])
        if first is not None and last is not None and first <= last:
            return [(index, None) for index in range(first, last + 1)]
        numbers = f"Give numbers from 1 to {len(self._names)}, as it has no header"
        fix = suggest(column or text, filter(None, self._names)) if any(self._names) else numbers
        raise ValueError(f"--columns has {text!r}, and the file has no such {self._noun}. {fix}")

    def _find(self, text: str) -> int | None:
        found = [i for i, name in enumerate(self._names) if name == text] or [
            i for i, name in enumerate(self._names) if name.casefold() == text.casefold()
        ]
        if text and len(found) > 1:
            raise ValueError(f"{len(found)} {self._noun}s are named {text!r}. Give their numbers")
        if text and found:
            return found[0]
        return int(text) - 1 if text.isdecimal() and 0 < int(text) <= len(self._names) else None

    def _match_names(self, offered: Iterable[tuple[int, str | None]]) -> dict[str, int]:
        ports = self._target.ports
        folded = {name.casefold(): name for name in ports}
        named: dict[str, int] = {}
        for index, told in offered:
            given = self._names[index]
            name = told or (given if given in ports else folded.get(given.casefold()))
            if name and (told or self._can_fill(index, name)):
                if name in named:
                    raise ValueError(f"{name!r} is given twice. Choose one with --columns")
                named[name] = index
        return named

    def _can_fill(self, index: int, name: str) -> bool:
        """The x of x, y, z is not the whole input x, and a sentence is not token ids."""
        each = self._target.inputs.get(name)
        if each is None or self._holds(index, list | dict):
            return True
        if each is self._target.tokens_input and self._holds(index, str):
            return False
        return _width(each) == 1 or (_width(each) is None and len(self._target.payloads) > 1)

    def _find_texts(self, rest: list[int]) -> list[int]:
        """The one column that holds the text, or the two that hold a pair, or none."""
        strings = self._target.text_input
        taker = strings or self._target.tokens_input
        if taker is None or taker.name in self._named:
            return []
        if strings and (_width(taker) not in (1, None) or len(self._tabular_inputs()) > 1):
            return []
        if not (strings or any(self._holds(i, str) or self._is_text_named(i) for i in rest)):
            return []
        flat = [index for index in rest if not self._holds(index, list | dict)]
        found = flat if self._is_chosen else self._likely_texts(flat, taker)
        if len(found) == 1 and not (strings or self._is_chosen):
            self._refuse_nested_text(found[0], [index for index in rest if index not in flat])
        is_pair = not strings and (self._is_chosen or self._pairs(found))
        if len(found) > (2 if is_pair else 1):
            shown = [self._typed(index) for index in found]
            pair = f", or a pair with --columns {_quoted(shown[:2])}" * (not strings)
            starts = (str(self._head[0][index])[:40] for index in found)
            seen = "" if any(self._names) else f", which start with {format_names(starts)},"
            raise ValueError(
                f"{self._list(found)}{seen} could each be the text. Choose one with "
                f"--columns {_quoted(shown[:1])}{pair}"
            )
        return found

    def _refuse_nested_text(self, text: int, nested: list[int]) -> None:
        """A query's list of passages is the other half of its pairs."""
        for index in nested:
            if _has_text(self._cells(index)) and not usual.is_about_text(self._names[index]):
                raise ValueError(
                    f"{self._list([index])} holds more text. Give each pair a record of its own, "
                    f"or use only one text with --columns {_quoted([self._typed(text)])}"
                )

    def _likely_texts(self, rest: list[int], taker: Input) -> list[int]:
        texts = [i for i in rest if self._holds(i, str) or self._is_text_named(i)]
        names = self._names
        main = [i for i in texts if usual.is_main_text(names[i]) or names[i] == taker.name]
        if taker is self._target.text_input:
            if len(main) == 1 and not self._pairs(texts):
                return main
        elif len(pairs := self._pairs(texts)) == 1:
            return pairs[0]
        if found := [i for i in texts if i in main or not self._is_annotation(i)]:
            return found
        # With nothing better, single words are the text, but labels and ids never are.
        return [i for i in texts or rest if not usual.is_id_or_label(names[i])]

    def _pairs(self, indices: list[int]) -> list[list[int]]:
        found = usual.find_pairs([self._names[index] for index in indices])
        return [[indices[first], indices[second]] for first, second in found]

    def _is_text_named(self, index: int) -> bool:
        name = self._names[index]
        return usual.is_usual(name) and usual.mentions_text(name) and not usual.is_about_text(name)

    def _is_annotation(self, index: int) -> bool:
        """Whether it holds categories, dates or the like, and so cannot be half of a pair."""
        name, cells = self._names[index], [str(cell) for cell in self._cells(index)]
        if usual.mentions_text(name) and not usual.is_about_text(name):
            return False
        if usual.is_about_text(name):  # but `source` and `target` may be a text and its translation
            return all(len(cell.split(maxsplit=3)) <= 3 for cell in cells)
        has_words = any(char.isalpha() for cell in cells for char in cell)
        is_one_word = all(cell.isascii() and " " not in cell for cell in cells)
        return not has_words or (is_one_word and 2 * len(set(cells)) <= len(cells))

    def _share_out(self, rest: list[int]) -> list[tuple[Input, list[int]]]:
        """The columns that no name matched, in order, for the inputs that no name matched."""
        inputs = [each for each in self._tabular_inputs() if each.name not in self._named]
        if self._named and not (self._is_chosen and rest):
            return []
        if len(inputs) == len(rest) == 1 and self._is_chosen and self._holds(rest[0], list | dict):
            self._named[inputs[0].name] = rest[0]
            return []
        widths = [_width(each) for each in inputs]
        is_unsure = not self._is_chosen and (len(inputs) > 1 and any(self._names))
        has_lists = any(self._holds(index, list | dict) for index in rest)
        if not inputs or has_lists or is_unsure or (len(inputs) > 1 and None in widths):
            raise ValueError(self._no_match(rest))
        features = rest if self._is_chosen else self._features(rest, inputs)
        if widths == [None] and features:
            return [(inputs[0], features)]
        ends = list(itertools.accumulate(width or 0 for width in widths))
        if not features or len(features) != ends[-1]:
            has = f"{len(features)} values for it, in {self._list(features)}"
            left = sorted(set(rest) - set(features))
            besides = f", besides {self._list(left)}" if left else ""
            raise self._ambiguous(f"a row has {has if features else 'no values for it'}{besides}")
        return [(e, features[a:b]) for e, a, b in zip(inputs, [0, *ends], ends, strict=False)]

    def _features(self, rest: list[int], inputs: Sequence[Input]) -> list[int]:
        """Without ids, labels and, for a model of numbers, the text on either side of those."""
        names = self._names
        has_axes = not {"x", "z"}.isdisjoint(map(str.lower, names))
        has_header = any(names)

        def is_never_one(index: int) -> bool:
            if names[index]:
                return usual.is_id_or_label(names[index]) or (
                    names[index].lower() == "y" and not has_axes
                )
            return has_header and (index == 0 or not self._cells(index))  # pandas's index, a gap

        def is_doubtful(index: int) -> bool:
            cells = self._cells(index)
            is_text = bool(cells) and all(isinstance(c, str) and not is_amount(c) for c in cells)
            return (is_text and is_numeric) or (
                has_header and usual.may_be_id_or_label(names[index])
            )

        is_numeric = all(each.port.category != "text" for each in inputs)
        kept = [index for index in rest if not is_never_one(index)]
        doubtful = set(filter(is_doubtful, kept))
        features = [index for index in kept if index not in doubtful]
        if not features:
            return []
        # If a feature is left out, a label in the last column takes its place, and the count fits.
        if among := sorted(index for index in doubtful if features[0] < index < features[-1]):
            raise self._ambiguous(f"{self._list(among)} may or may not be among its values")
        if doubtful and features[-1] == rest[-1] and set(self._cells(rest[-1])) == {0, 1}:
            left, last = self._list(sorted(doubtful)), self._list(rest[-1:])
            raise self._ambiguous(f"{left} may be among its values, and {last} may be the label")
        return features

    def _tabular_inputs(self) -> list[Input]:
        """Where each input takes one value, a `speed` or a `length` is data, and not a setting."""
        inputs = list(self._target.inputs.values())
        is_tabular = all(
            _width(each) == 1 and each.axes and each.role not in COMPANIONS for each in inputs
        )
        return inputs if is_tabular else self._target.payloads

    def _check_none_is_misnamed(self, unused: list[int]) -> None:
        """An input must not get generated values while its own lie unused under another name."""
        if self._is_chosen and unused:
            raise ValueError(f"the model has no input for {self._list(unused)}. Change --columns")
        fed = {*self._named, *(each.name for each, _ in self._spans)}
        fed |= {text.partition("=")[0].strip() for text in self._target.flags.values}
        fed |= {self._encoder.input.name} if self._encoder else set()
        unused = [index for index in unused if not usual.is_id_or_label(self._names[index])]
        for each in self._tabular_inputs() if unused else ():
            fitting = [i for i in unused if _width(each) == 1 or self._holds(i, list)]
            if each.name not in fed and fitting:
                example = [f"{each.name}={self._typed(fitting[0])}", *map(self._typed, self.used)]
                raise ValueError(
                    f"no {self._noun} is named for the input {each.name!r}, and no input for "
                    f"{self._list(fitting)}. List the ones to use, as in --columns "
                    f"{_quoted(example)}"
                )

    def _ambiguous(self, cause: str) -> ValueError:
        return ValueError(
            f"the model takes {self._target.describe_inputs()}, and {cause}. List the "
            f"{self._noun}s that it takes, in its order, with --columns A,B,C or FIRST:LAST"
        )

    def _no_match(self, rest: list[int]) -> str:
        fix = f"Say which {self._noun} gives which input with --columns INPUT={self._noun.upper()}"
        if name := next((self._names[index] for index in rest if self._names[index]), None):
            return f"the model has no input {name!r}. {suggest(name, self._target.ports)} {fix}"
        return f"no header names the inputs, {format_names(self._target.ports)}. {fix}"

    def _cells(self, index: int) -> list[Any]:
        return [row[index] for row in self._head if row[index] is not None]

    def _holds(self, index: int, kind: Any) -> bool:
        return any(isinstance(row[index], kind) for row in self._head)

    def _typed(self, index: int) -> str:
        """A column as --columns takes it."""
        name = self._names[index]
        return name if name and "," not in name else str(index + 1)

    def _list(self, indices: Sequence[int]) -> str:
        shown = [repr(self._names[i]) if self._names[i] else str(i + 1) for i in indices]
        if len(shown) > _MOST_LISTED:
            return f"the {len(shown):,} {self._noun}s from {shown[0]} to {shown[-1]}"
        return f"{self._noun}{'s' * (len(shown) > 1)} {', '.join(shown)}"


def _has_text(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _quoted(columns: Sequence[str]) -> str:
    text = ",".join(columns if len(columns) <= _MOST_LISTED else [*columns[:3], "..."])
    return text if text.replace(",", "").isidentifier() else f'"{text}"'


def _item_shape(each: Input) -> list[int]:
    """The input's shape without its batch axis. The last free dim is -1, and any other is 1."""
    axes = list(each.axes)
    if each.batch_axis is not None or (len(axes) > 1 and axes[0] == 1):
        del axes[each.batch_axis or 0]
    free = [index for index, axis in enumerate(axes) if not isinstance(axis, int)]
    return [a if isinstance(a, int) else -1 if i == free[-1] else 1 for i, a in enumerate(axes)]


def _width(each: Input) -> int | None:
    """How many values one item holds, or None if that is free."""
    width = math.prod(_item_shape(each))
    return None if width < 0 else width
