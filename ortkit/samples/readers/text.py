"""Text: a sample for each line, as a string or as the token ids of the model's tokenizer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortkit._util.text import printable
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input
from ortkit.errors import InputError
from ortkit.samples.readers.base import (
    Entry,
    Reading,
    SampleConsumer,
    Values,
    as_request,
    library,
    lines,
    read_settings,
)

_NO_LIMIT = 1_000_000  # transformers writes 1e30 for a model without one


def read_text(path: Path, target: SampleConsumer) -> Reading:
    encoder = TextEncoder(target)
    how = f"one for each line, {encoder.how}"
    if encoder.limit:
        cut = sum(encoder.is_cut(line) for _, line in lines(path))
        how += f", which {cut:,} exceeded" if cut else ", which none exceeded"
    return Reading(
        lambda: (Entry(f"line {n}", partial(encoder.encode, line)) for n, line in lines(path)), how
    )


class TextEncoder:
    """From a text, or a pair of texts, to the values of a model's inputs."""

    def __init__(self, target: SampleConsumer) -> None:
        taker = target.text_input or target.ids_input
        if taker is None:
            raise ValueError(f"it holds text, and the model takes {target.describe_inputs()}")
        self._target, self._input = target, taker
        self.limit: int | None = None
        self.how = "as strings"
        if taker is target.text_input:
            return
        path = _find_tokenizer(target)
        self._tokenizer = _Tokenizer(path)
        self._length = _fixed_length(taker)
        self.limit = self._length or _limit(target, path) or self._tokenizer.limit
        self.how = f"tokenised by {printable(str(target.tokenizer or path.name))}"
        if self._length:
            self.how += f", and padded or cut to the model's {self.limit:,} tokens"
        elif self.limit:
            self.how += f", unpadded, and cut at the model's limit of {self.limit:,} tokens"

    def is_cut(self, text: str) -> bool:
        # No tokenizer makes much more than a token of a byte, so short lines need no encoding.
        limit = self.limit or _NO_LIMIT
        return 2 * len(text.encode()) > limit and len(self._tokenizer.encode([text]).ids) > limit

    def encode(self, *texts: Any) -> Values:
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"{wrong[0]!r:.40} is not text")
        if self._input is self._target.text_input:
            shape = (1,) * (len(self._input.axes) == 1 and self._input.batch_axis is None)
            return {self._input.name: as_request(np.full(shape, texts[0], object), self._input)}
        encoding = self._tokenizer.encode(texts, self.limit)
        ids, table = encoding.ids, self._input.port.demands.contents.indices
        if not ids:
            raise ValueError("the tokenizer makes no tokens of it. Remove it")
        if table and max(ids) >= table.stop:
            raise ValueError(
                f"the tokenizer gives the id {max(ids):,}, and the model has {table.stop:,} "
                "tokens. Give the model's own tokenizer.json with --tokenizer"
            )
        padding = (self._length or len(ids)) - len(ids)
        rows = {self._input.name: ids + [self._tokenizer.pad_id] * padding}
        # Left out, a mask is made of ones and the segments of zeros.
        for role, row, fill, is_needed in (
            (Role.SEGMENTS, encoding.type_ids, 0, any(encoding.type_ids)),
            (Role.MASK, [1] * len(ids), 0, padding),
            (Role.PADDING, [0] * len(ids), 1, padding),
        ):
            if is_needed:
                rows |= dict.fromkeys(self._companions(role), row + [fill] * padding)
        inputs = self._target.inputs
        return {name: as_request(np.array(row), inputs[name]) for name, row in rows.items()}

    def _companions(self, role: Role) -> list[str]:
        subject = self._target.analysis.signature.subject
        return [
            each.name
            for each in self._target.with_role(role)
            if len(each.axes) == len(self._input.axes) and subject(each) == self._input
        ]


class _Tokenizer:
    """tokenizers 0.x and 1.x alike, without the padding and truncation that the file asks for."""

    def __init__(self, path: Path) -> None:
        self._library = library("tokenizers", "tokenizers", "text")
        saved = read_settings(path)
        try:
            loaded = self._library.Tokenizer.from_file(str(path))
            self._is_compiled = hasattr(loaded, "compile")
            self._loaded = loaded.compile() if self._is_compiled else loaded
        except Exception as error:  # 0.x raises a bare Exception
            raise InputError(
                f"{printable(str(path))} is not a tokenizer.json ({printable(str(error))}). "
                "Give the file that the tokenizers library saves."
            ) from error
        self.limit: int | None = (saved.get("truncation") or {}).get("max_length")
        find: Callable[[str], int | None] = self._loaded.token_to_id
        usual = find("[PAD]") or find("<pad>") or 0
        self.pad_id: int = (saved.get("padding") or {}).get("pad_id", usual)

    def encode(self, texts: Any, limit: int | None = None) -> Any:
        if self._is_compiled:
            truncation = self._library.Truncation(max_length=limit) if limit else None
            text = texts[0] if len(texts) == 1 else tuple(texts)
            return self._loaded.encode(text, padding=None, truncation=truncation)
        self._loaded.no_padding()
        if limit:
            self._loaded.enable_truncation(limit)
        else:
            self._loaded.no_truncation()
        return self._loaded.encode(*texts)


def _find_tokenizer(target: SampleConsumer) -> Path:
    if target.tokenizer:
        path = target.tokenizer.expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"--tokenizer: {printable(str(path))} does not exist. Check the path.")
        return path
    if found := target.find_beside("tokenizer.json"):
        return found
    raise ValueError(
        "text needs the model's tokenizer, and no tokenizer.json was found in the model's folder "
        "or its parent. Give one with --tokenizer"
    )


def _fixed_length(ids: Input) -> int | None:
    length = ids.axes[0 if ids.batch_axis == 1 else -1]
    return length if isinstance(length, int) else None


def _limit(target: SampleConsumer, tokenizer: Path) -> int | None:
    """The positions that the graph has, or else the limit in the tokenizer's settings."""
    if target.analysis.max_length:
        return target.analysis.max_length
    beside = tokenizer.with_name("tokenizer_config.json")
    settings = read_settings(beside) if beside.is_file() else target.settings(beside.name)
    limit = settings.get("model_max_length")
    return limit if isinstance(limit, int) and 0 < limit < _NO_LIMIT else None
