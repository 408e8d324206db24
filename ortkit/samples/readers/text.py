"""Text: a sample for each line, as a string or as the token ids of the model's tokenizer."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ortkit._util.text import printable
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input
from ortkit.errors import InputError
from ortkit.samples.companions import TOKENIZER, TOKENIZER_SETTINGS, read_tokenizer
from ortkit.samples.readers.base import Reading, SampleConsumer, Values, as_request, library
from ortkit.samples.readers.textfile import TextFile

_NO_LIMIT = 1_000_000  # transformers writes 1e30 for a model without one
_LINES_COUNTED = 1000
# Words take about 5 characters a token, so these are far more than real text needs.
_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS, _MOST_WITHOUT_LIMIT = 32, 250_000, 1_000_000


def read_text(file: TextFile, target: SampleConsumer) -> Reading:
    encoder = TextEncoder(target)
    how = f"one for each line, {encoder.how}"
    if encoder.limit:
        lines = file.lines()
        cut = sum(encoder.is_cut(line) for _, line in itertools.islice(lines, _LINES_COUNTED))
        among = f" of the first {_LINES_COUNTED:,}" if next(lines, None) else ""
        how += f", which {cut or 'none'}{among} exceeded"
    return Reading(file.lines, encoder.encode, how)


class TextEncoder:
    """From a text, or a pair of texts, to the values of a model's inputs."""

    def __init__(self, target: SampleConsumer) -> None:
        taker = target.text_input or target.ids_input
        if taker is None:
            raise ValueError(f"it holds text, and the model takes {target.describe_inputs()}")
        self._target, self.input = target, taker
        self.limit: int | None = None
        self.how = "as strings"
        if taker is target.text_input:
            return
        if not (files := read_tokenizer(target.model, target.tokenizer)):
            raise ValueError(
                "text needs the model's tokenizer, and no tokenizer.json was found in the model's "
                "folder or its parent. Give one with --tokenizer"
            )
        name = printable(str(target.tokenizer or TOKENIZER))
        self._tokenizer = _Tokenizer(files[TOKENIZER], name)
        self._length = _fixed_length(taker)
        self.limit = (
            self._length or _limit(target, files[TOKENIZER_SETTINGS]) or self._tokenizer.limit
        )
        self.how = f"tokenised by {name}"
        if self._length:
            self.how += f", and padded or cut to the model's {self.limit:,} tokens"
        elif self.limit:
            self.how += f", unpadded, and cut at the model's limit of {self.limit:,} tokens"

    def is_cut(self, text: str) -> bool:
        # No tokenizer makes much more than a token of a byte, so short lines need no encoding.
        limit = self.limit or _NO_LIMIT
        start = self._start(text)
        return 2 * len(start.encode()) > limit and len(self._tokenizer.encode([start]).ids) > limit

    def _start(self, text: str) -> str:
        """As much of a text as the model reads. A tokenizer would work through all of it first."""
        if not self.limit:
            if len(text) > _MOST_WITHOUT_LIMIT:
                raise ValueError(
                    f"a text is over the limit of {_MOST_WITHOUT_LIMIT:,} characters, and the "
                    "model states no length to cut it at. Shorten it"
                )
            return text
        # With tokens to spare, the word that is cut in two is not among those that are kept.
        enough = 2 * self.limit + 64
        most = max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * self.limit)
        length = 8 * enough
        while length < len(text) and len(self._tokenizer.encode([text[:length]]).ids) < enough:
            if length >= most:
                raise ValueError(
                    f"a text has almost no tokens in its first {most:,} characters, which is as "
                    "far as it is read. Remove it, or its runs of spaces or of encoded data"
                )
            length = min(4 * length, most)
        return text[:length]

    def encode(self, *texts: Any) -> Values:
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"{wrong[0]!r:.40} is not text")
        if self.input is self._target.text_input:
            shape = (1,) * (len(self.input.axes) == 1 and self.input.batch_axis is None)
            return {self.input.name: as_request(np.full(shape, texts[0], object), self.input)}
        encoding = self._tokenizer.encode([self._start(text) for text in texts], self.limit)
        ids, table = encoding.ids, self.input.port.usage.contents.indices
        if not ids:
            raise ValueError("the tokenizer makes no tokens of it. Remove it")
        if table and max(ids) >= table.stop:
            raise ValueError(
                f"the tokenizer gives the id {max(ids):,}, and the model has {table.stop:,} "
                "tokens. Give the model's own tokenizer.json with --tokenizer"
            )
        padding = (self._length or len(ids)) - len(ids)
        rows = {self.input.name: ids + [self._tokenizer.pad_id] * padding}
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
            if len(each.axes) == len(self.input.axes) and subject(each) == self.input
        ]


class _Tokenizer:
    """tokenizers 0.x and 1.x alike, without the padding and truncation that the file asks for."""

    def __init__(self, saved: dict[str, Any], name: str) -> None:
        self._library = library("tokenizers", "tokenizers", "text")
        try:
            loaded = self._library.Tokenizer.from_str(json.dumps(saved))
            self._is_compiled = hasattr(loaded, "compile")
            self._loaded = loaded.compile() if self._is_compiled else loaded
        except Exception as error:  # 0.x raises a bare Exception
            raise InputError(
                f"{name} is not a tokenizer.json ({printable(str(error))}). "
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


def _fixed_length(ids: Input) -> int | None:
    length = ids.axes[0 if ids.batch_axis == 1 else -1]
    return length if isinstance(length, int) else None


def _limit(target: SampleConsumer, settings: dict[str, Any]) -> int | None:
    """The positions that the graph has, or else the limit in the tokenizer's settings."""
    if target.analysis.max_length:
        return target.analysis.max_length
    limit = settings.get("model_max_length")
    return limit if isinstance(limit, int) and 0 < limit < _NO_LIMIT else None
