"""Which columns of a table, or keys of a record, feed which inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortkit._util.text import format_names, suggest
from ortkit.analysis.ports import words
from ortkit.analysis.signature import Input
from ortkit.samples.readers.base import SampleConsumer, Values, as_request
from ortkit.samples.readers.text import TextEncoder

_TEXT_NAMES = ("text", "sentence", "prompt", "review", "content", "input", "query", "question")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    ("text", "text_pair"),
)
_NOT_FEATURES = (["id"], ["idx"], ["index"], ["label"], ["target"], ["class"], ["unnamed"])

Row = Sequence[Any]


class Columns:
    """Matches by name, or else finds the text, or else takes the columns in order.

    Args:
        names: Empty strings, if the table has no header.
        head: The first rows, with numbers and lists parsed.
        noun: "column" or "key".
    """

    def __init__(
        self, target: SampleConsumer, names: Sequence[str], head: Sequence[Row], noun: str
    ) -> None:
        if unknown := [name for name in target.columns if name not in names]:
            raise ValueError(f"it has no {noun} {unknown[0]!r}. {suggest(unknown[0], names)}")
        self._target, self._names, self._head, self._noun = target, names, head, noun
        self._named = self._match_names()
        self._spans: list[tuple[Input, list[int]]] = []
        self.texts = self._find_texts()
        self._encoder = TextEncoder(target) if self.texts else None
        if self._encoder:
            self.how = f"the text in {self._list(self.texts)}, {self._encoder.how}"
        elif self._named:
            self.how = f"{noun}s matched to inputs by name"
        else:
            self._spans = self._share_out()
            parts = (f"{self._list(span)} as {each.name!r}" for each, span in self._spans)
            self.how = ", and ".join(parts)
        self.used = [*self._named.values(), *self.texts, *(i for _, s in self._spans for i in s)]
        if unused := sorted(set(range(len(names))) - set(self.used)):
            self.how += f"; {self._list(unused)} left out"

    def values(self, row: Row, number: Callable[[Any], Any] = lambda cell: cell) -> Values:
        """`number` parses a cell for an input that does not take strings."""

        def cell(index: int, name: str) -> Any:
            if self._target.ports[name].category == "text":
                return row[index]
            try:
                return math.nan if (value := number(row[index])) is None else value
            except ValueError as error:
                raise ValueError(f"{self._list([index])}: {error}") from error

        values = self._encoder.encode(*(row[i] for i in self.texts)) if self._encoder else {}
        for name, index in self._named.items():
            values[name] = value = cell(index, name)
            if not isinstance(value, list | dict) and name in self._target.inputs:
                values[name] = as_request(np.array(value, object), self._target.inputs[name])
        for each, span in self._spans:
            item = np.array([cell(index, each.name) for index in span], object)
            values[each.name] = as_request(item.reshape(_item_shape(each)), each)
        return values

    def _match_names(self) -> dict[str, int]:
        folded = {name.casefold(): name for name in self._target.ports}
        named: dict[str, int] = {}
        for index, given in enumerate(self._names):
            name = given if given in self._target.ports else folded.get(given.casefold())
            if name in named:
                raise ValueError(f"{given!r} is given twice. Keep one")
            if name and self._can_fill(index, name):
                named[name] = index
        return named

    def _can_fill(self, index: int, name: str) -> bool:
        """The x of x, y, z is not the whole input x, and a sentence is not token ids."""
        each = self._target.inputs.get(name)
        if each is None or isinstance(self._head[0][index], list | dict):
            return True
        if each is self._target.ids_input and self._has_text(index):
            return False
        return _width(each) == 1 or (_width(each) is None and len(self._target.payloads) > 1)

    def _find_texts(self) -> list[int]:
        taker = self._target.text_input or self._target.ids_input
        if taker is None or taker.name in self._named:
            return []
        if self._target.text_input and _width(taker) not in (1, None):
            return []
        texts = {i for i in range(len(self._names)) if self._has_text(i)} - {*self._named.values()}
        by_name = {self._names[index].casefold(): index for index in texts}
        pairs = () if self._target.text_input else _PAIRS
        for names in (*pairs, *((name,) for name in (taker.name.casefold(), *_TEXT_NAMES))):
            if all(name in by_name for name in names):
                return [by_name[name] for name in names]
        prose = [i for i in texts if any(" " in str(row[i]).strip() for row in self._head)]
        if len(found := sorted(prose or texts)) > 1:
            raise ValueError(f"{self._list(found)} all hold text. Name the one to use 'text'")
        return found or ([0] if self._target.text_input and len(self._names) == 1 else [])

    def _share_out(self) -> list[tuple[Input, list[int]]]:
        inputs, names = self._target.payloads, self._names
        widths = [_width(each) for each in inputs]
        has_lists = any(isinstance(cell, list | dict) for cell in self._head[0])
        if not inputs or has_lists or (len(inputs) > 1 and (any(names) or None in widths)):
            raise ValueError(self._no_match())
        # pandas writes its index first, under no name.
        every = [i for i, name in enumerate(names) if i or name or not any(names)]
        is_numeric = all(each.port.category != "text" for each in inputs)
        numbers = [i for i in every if not (is_numeric and self._is_all_text(i))]
        numbers = [names.index(name) for name in self._target.columns] or numbers
        features = [i for i in numbers if words(names[i]) not in _NOT_FEATURES]
        without_y = [i for i in features if names[i].lower() != "y"]
        if widths == [None] and features:
            return [(inputs[0], features)]
        ends = np.cumsum([width or 0 for width in widths]).tolist()
        for chosen in (numbers, features, without_y):
            if chosen and len(chosen) == ends[-1]:
                return [(e, chosen[a:b]) for e, a, b in zip(inputs, [0, *ends], ends, strict=False)]
        has = f"{len(numbers)} values for it, in {self._list(numbers)}" if numbers else "only text"
        raise ValueError(
            f"the model takes {self._target.describe_inputs()}, and a row has {has}. "
            f"Keep just the {self._noun}s that the model takes, in its order"
        )

    def _no_match(self) -> str:
        if not any(self._names):
            return f"add a header that names the inputs: {format_names(self._target.ports)}"
        name = next(name for name in self._names if name)
        return f"the model has no input {name!r}. {suggest(name, self._target.ports)}"

    def _has_text(self, index: int) -> bool:
        return any(isinstance(row[index], str) for row in self._head)

    def _is_all_text(self, index: int) -> bool:
        """A typing error in a column of numbers is reported, and does not drop the column."""
        cells = [row[index] for row in self._head if row[index] is not None]
        return bool(cells) and all(isinstance(cell, str) for cell in cells)

    def _list(self, indices: Sequence[int]) -> str:
        shown = [repr(self._names[i]) if self._names[i] else str(i + 1) for i in indices]
        if len(shown) > 6:
            return f"the {len(shown):,} {self._noun}s from {shown[0]} to {shown[-1]}"
        return f"{self._noun}{'s' * (len(shown) > 1)} {', '.join(shown)}"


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
