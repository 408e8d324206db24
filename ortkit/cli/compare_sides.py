"""What A and B are, from the arguments of `ortkit compare`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortkit.errors import OptionsError

_FORMS = """Give one of these:
ortkit compare a.onnx b.onnx
ortkit compare model.onnx --provider-a cpu --provider-b cuda
ortkit compare model.onnx --options-a a.toml --options-b b.toml
ortkit compare old.json new.json"""
_HEAD_BYTES = 64
_BEFORE_JSON = b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n"  # byte order marks, UTF-16's zeros and space


@dataclass(frozen=True)
class Choice:
    """The arguments for one live side. `model` is None for the demo."""

    model: str | None
    provider: str | None
    options_file: Path | None

    def or_else(self, provider: str | None, options_file: Path | None) -> "Choice":
        """Fills in what this side lacks from the flags that apply to both sides."""
        own_provider = provider if self.provider is None else self.provider
        return Choice(self.model, own_provider, self.options_file or options_file)

    def label(self, other: "Choice") -> str:
        model = self.model or "<demo>"
        parts = [model] if self.model != other.model else []
        if self.options_file != other.options_file:
            parts.append(str(self.options_file or "default options"))
        if self.provider != other.provider and (self.provider or not parts):
            parts.append(self.provider or "default provider")
        return ", ".join(parts) or model


def saved_reports(arguments: Sequence[str]) -> tuple[str, str] | None:
    """The two reports, or None if the arguments name none."""
    reports = [each for each in arguments if _is_report(each)]
    if not reports:
        return None
    if len(reports) != 2 or len(arguments) != 2:
        raise _misuse(f"A saved report, as {reports[0]!r} is, is compared with one other report.")
    return reports[0], reports[1]


def live_sides(
    arguments: Sequence[str],
    named: Sequence[str | None],
    providers: tuple[str | None, str | None],
    options_files: tuple[Path | None, Path | None],
) -> tuple[Choice, Choice]:
    """`named` has the models that flags gave, with None for the demo."""
    files = [Path(each) for each in arguments if each.lower().endswith(".toml")]
    models = [*named, *(each for each in arguments if not each.lower().endswith(".toml"))]
    if len(files) > 2 or (files and any(options_files)):
        raise _misuse("Give at most two Options files, as arguments or with flags but not both.")
    if files:
        options_files = (None, files[0]) if len(files) == 1 else (files[0], files[1])
    for model in models:
        if model and model.replace(":", "").isalnum() and not os.path.lexists(model):
            raise _misuse(f"There is no file or folder {model!r}.")
    if not 1 <= len(models) <= 2:
        raise _misuse(f"There are {len(models) or 'no'} models to compare.")
    if len(models) == 1 and not any([*providers, *options_files]):
        raise _misuse("There is one model, and nothing to compare it with.")
    a, b = map(Choice, (models[0], models[-1]), providers, options_files)
    return a, b


def _is_report(argument: str) -> bool:
    path = Path(argument)
    if path.suffix.lower() in (".json", ".toml", ".onnx", ".ort"):
        return path.suffix.lower() == ".json"
    try:
        if path.is_fifo():  # as from <(git show main:report.json)
            return True
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES).lstrip(_BEFORE_JSON).startswith(b"{")
    except (OSError, ValueError):
        return False


def _misuse(problem: str) -> OptionsError:
    return OptionsError(f"{problem} {_FORMS}")
