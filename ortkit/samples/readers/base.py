"""What a reader is given and what it returns, and the file handling that readers share."""

import importlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from ortkit._util.text import format_shape, printable
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.ports import Port, mentions
from ortkit.analysis.roles import PAYLOADS, Role
from ortkit.analysis.signature import Input
from ortkit.errors import InputError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.model.source import ModelSource
from ortkit.samples.companions import TOKENIZER, read_companion
from ortkit.samples.flags import InputFlags

Values: TypeAlias = dict[str, Any]
"""What one sample gives, by input name. It need not give every input."""


FORMS = (
    "Give arrays (.npz, .npy or .pb), JSON, JSON Lines, CSV, .xlsx, Parquet, text, an image or "
    "sound, or a folder of arrays, images or sound"
)


@dataclass(frozen=True)
class Reading:
    """Readers and loaders raise ValueError, with the cause and the fix."""

    items: Callable[[], Iterable[tuple[str, Any]]]
    """Each sample's label, such as "line 12", with what `load` needs to decode it."""
    load: Callable[[Any], Values]
    how: str
    """How the samples are prepared, to follow "Read 3 samples from FILE:"."""
    whole: Values | None = None
    """If the file is itself one request, whose rows are the samples: that request."""

    @classmethod
    def of_files(
        cls, paths: Sequence[Path], folder: Path, load: Callable[[Path], Values], how: str
    ) -> Self:
        labels = [printable(path.relative_to(folder).as_posix()) for path in paths]
        return cls(lambda: zip(labels, paths, strict=True), load, how)


@dataclass(frozen=True)
class SampleConsumer:
    """The model that the samples are for."""

    model: ModelSource
    analysis: ModelAnalysis
    tokenizer: Path | None
    defaults: Mapping[str, TensorSpec]
    """The inputs that have a default, which are not among the ports."""
    flags: InputFlags = field(default_factory=InputFlags)

    @cached_property
    def ports(self) -> dict[str, Port]:
        return {port.name: port for port in self.analysis.ports}

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """The tensor inputs of known rank."""
        inputs = self.analysis.signature.inputs
        return {each.name: each for each in inputs if each.port.kind == "tensor"}

    @cached_property
    def payloads(self) -> list[Input]:
        """The inputs that hold the data itself, and not a mask or a setting."""
        inputs = list(self.inputs.values())
        return [each for each in inputs if each.role in PAYLOADS] or inputs

    @cached_property
    def text_input(self) -> Input | None:
        """The input that takes strings, if it is the only one that takes data."""
        takes_text = [each.port.category == "text" for each in self.payloads]
        return self.payloads[0] if takes_text == [True] else None

    @cached_property
    def ids_input(self) -> Input | None:
        ids = [e for e in self.with_role(Role.IDS) if len(e.axes) in (1, 2)]
        return min(ids, key=lambda each: mentions(each.name, "decoder|tgt|target"), default=None)

    @cached_property
    def tokens_input(self) -> Input | None:
        """`ids_input`, unless its numbers may as well be features, such as a count of rooms."""
        if (ids := self.ids_input) is None:
            return None
        is_free = len(ids.axes) == 2 and not isinstance(ids.axes[-1], int)
        if is_free or self.tokenizer or mentions(ids.name, "input ids|tokens?|^ids$"):
            return ids
        return ids if ids.axes[-1] != 1 and self.settings(TOKENIZER) else None

    @property
    def takes_text(self) -> bool:
        return bool(self.text_input or self.tokens_input)

    @cached_property
    def image_input(self) -> Input | None:
        fits = (e for e in self.with_role(Role.PIXELS, Role.NUMBERS) if len(e.axes) in (3, 4))
        return max(fits, key=lambda each: each.role is Role.PIXELS, default=None)

    def refuse_columns(self) -> None:
        if self.flags.columns:
            raise ValueError("it is not a table, so --columns has nothing to choose. Leave it out")

    def with_role(self, *roles: Role) -> list[Input]:
        return [each for each in self.inputs.values() if each.role in roles]

    def describe_inputs(self) -> str:
        ports = self.ports.values()
        shown = [f"{each.name!r} ({each.dtype_name} {format_shape(each.shape)})" for each in ports]
        return ", ".join(shown if len(shown) <= 4 else [*shown[:4], "..."])

    def settings(self, name: str) -> dict[str, Any]:
        """The JSON object in a file that goes with the model, or {} if there is no such file."""
        return read_companion(self.model, name) or {}


def as_request(item: Array, each: Input) -> Array:
    """One item with the input's batch axis added, and repeated if that is fixed."""
    if item.ndim >= len(each.axes):
        return item
    axis = min(each.batch_axis or 0, item.ndim)
    rows = each.axes[axis]
    item = np.repeat(np.expand_dims(item, axis), rows if isinstance(rows, int) else 1, axis)
    return item.reshape(item.shape[:1] + (1,) * (len(each.axes) - item.ndim) + item.shape[1:])


def library(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f'Reading {purpose} needs {package}. Run: pip install "ortkit[data]"'
        ) from None


def in_order(paths: Iterable[Path], folder: Path) -> list[Path]:
    """Those that are not hidden, sorted so that 2 comes before 10."""

    def key(path: Path) -> list[Any]:
        parts = re.split(r"([0-9]+)", path.as_posix())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    shown = (p for p in paths if not any(n.startswith(".") for n in p.relative_to(folder).parts))
    return sorted(shown, key=key)
