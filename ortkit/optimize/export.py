"""An export on disk: which of its files are the models to optimize, and writing its new copy."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ortkit._util.files import is_same_file, why_unwritable
from ortkit._util.scratch import scratch_path
from ortkit._util.text import printable
from ortkit.errors import OptionsError
from ortkit.model.external import external_names
from ortkit.model.hub import download_folder
from ortkit.model.names import SUFFIXES, USUAL_PLACES
from ortkit.model.source import HUB_SCHEME, ModelLike, ModelSource, locate
from ortkit.rewrite.saving import save
from ortkit.rewrite.working import WorkingModel
from ortkit.samples.companions import read_companion

# As optimum names them. Other files, such as decoder_model_fp16.onnx, are only copied.
_FILES = ["encoder_model.onnx", "decoder_model_merged.onnx"]
_FILES += ["decoder_model.onnx", "decoder_with_past_model.onnx"]
_SUBFOLDER = "onnx"
# What transformers saves, which the Hub keeps above that subfolder.
_OF_THE_PARENT = ["config.json", "generation_config.json", "*processor_config.json", "tokenizer*"]
_OF_THE_PARENT += ["*_tokens*.json", "normalizer.json", "vocab.*", "merges.txt", "*piece*.model"]
_OF_THE_PARENT += ["*.spm", "chat_template.*"]


@dataclass(frozen=True)
class Export:
    """One model, or an encoder with the files of its decoder."""

    main: ModelSource
    """The only model, the merged decoder, or else the decoder for the first step."""
    folder: Path | None = None
    """The folder to copy. None if the result is one file."""
    encoder: ModelSource | None = None
    first: ModelSource | None = None
    later: ModelSource | None = None
    """The decoders for the first step and for the later ones, where they are files of their own."""

    @property
    def models(self) -> dict[str, ModelSource]:
        """By file stem, with the encoder first."""
        sources = filter(None, (self.encoder, self.main, self.first, self.later))
        return {stem_of(each): each for each in sources}

    @property
    def other_models(self) -> list[Path]:
        """Those in the folder that are not optimized."""
        own = set(map(_place, self.models.values()))
        return [e for e in self._files().values() if e.suffix.lower() in SUFFIXES and e not in own]

    def why_unwritable(self, output: Path) -> str | None:
        """A folder is never replaced, since it may hold anything of the user's.

        Raises OSError, or OptionsError if the fault is in the model's own folder.
        """
        assert self.folder is not None
        if Path(os.path.realpath(output)).is_relative_to(self.folder.resolve()):
            return "it is the model's own folder, or lies within it"
        for name, file in self._files().items():
            if not (file.is_file() and os.access(file, os.R_OK)):
                raise OptionsError(
                    f"The model's folder holds {printable(str(name))}, which cannot be copied. "
                    "Make it a readable file, or move it out of the folder."
                )
        if not os.path.lexists(output):
            return why_unwritable(output)
        if not output.is_dir() or any(output.iterdir()):
            return "it exists, and is not an empty folder"
        if os.path.ismount(output) or is_same_file(output, Path()):
            return "it is a mount point or the current folder, which cannot be replaced in one step"
        return why_unwritable(output.resolve().with_name(os.urandom(8).hex()))

    def write(self, new: Mapping[str, WorkingModel], output: Path) -> int:
        """Copies the folder in one step, with the `new` models by stem. Raises OSError.

        Returns the bytes that `models` take in the copy.
        """
        assert self.folder is not None
        replaced = {_place(self.models[stem]): model for stem, model in new.items()}
        weights = {
            path: {path.parent / name for name in external_names(ModelSource(str(path), path))}
            for path in (*map(_place, self.models.values()), *self.other_models)
        }
        needed = {file for path, files in weights.items() if path not in replaced for file in files}
        outdated = {file for path in replaced for file in weights[path]} - needed
        same = set(map(_place, self.models.values())) - replaced.keys()
        size = sum(file.stat().st_size for file in same.union(*map(weights.__getitem__, same)))
        output = output.resolve()
        with scratch_path(output.parent) as draft:
            draft.mkdir(self.folder.stat().st_mode | stat.S_IRWXU)  # as private as the original
            for name, file in self._files().items():
                (copy := draft / name).parent.mkdir(parents=True, exist_ok=True)
                if file in replaced:
                    # Loaders fetch the weights by a name such as model.onnx_data.
                    own = [e for e in weights[file] & outdated if e.name.startswith(name.name)]
                    place = copy.with_name(own[0].name) if len(own) == 1 else None
                    size += save(replaced[file], copy, external=bool(weights[file]), weights=place)
                elif file not in outdated:
                    shutil.copy(file, copy)
            if output.exists():
                shutil.copymode(output, draft)
                output.rmdir()  # which fails unless it is still empty
            draft.rename(output)
        return size

    def _files(self) -> dict[Path, Path]:
        """Each file to copy, by its place in the new folder."""
        if self.folder is None:
            return {}
        found = [*_files_under(self.folder), _place(self.main)]
        files = {file.relative_to(self.folder): file for file in found}
        if self.folder.name != _SUBFOLDER or Path("config.json") in files:
            return files
        if "model_type" not in (read_companion(self.main, "config.json") or {}):
            return files
        above = (file for name in _OF_THE_PARENT for file in self.folder.parent.glob(name))
        return {Path(file.name): file for file in above if file.is_file()} | files


def stem_of(model: ModelSource) -> str:
    return model.path.stem if model.path else "model"


def find_export(model: ModelLike, output: Path) -> Export:
    """The result is a folder if `model` is one, unless `output` is named as a model is."""
    name = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else ""  # noqa: PTH111
    wants_file = output.suffix.lower() == ".onnx"
    if name.startswith(HUB_SCHEME) and not (wants_file or name.lower().endswith(SUFFIXES)):
        model = name = str(download_folder(name, (*_FILES, USUAL_PLACES[0])))
    if not os.path.isdir(name):  # noqa: PTH112 - Path's can raise
        return Export(locate(model))
    folder = Path(os.path.abspath(name))  # noqa: PTH100 - links must not be followed
    has_usual = any(os.path.lexists(folder / each) for each in USUAL_PLACES)
    for place in (Path(name), Path(name, _SUBFOLDER)):
        encoder, merged, first, later = sources = [_source(place / each) for each in _FILES]
        is_several = sum(map(bool, sources)) > 1 and (encoder or not has_usual)
        if is_several and (main := merged or first):
            if wants_file:
                raise OptionsError(
                    f"{printable(name)} holds several models, so the output has to be a folder. "
                    f"Give one such as {printable(str(output.with_suffix('')))}."
                )
            return Export(main, folder, encoder, first if merged or later else None, later)
    return Export(locate(model), None if wants_file else folder)


def _place(model: ModelSource) -> Path:
    """Its path in the export. For a model in the Hub's cache, `model.path` may be a copy's."""
    return Path(os.path.abspath(model.label))  # noqa: PTH100 - links must not be followed


def _source(path: Path) -> ModelSource | None:
    return locate(path) if os.path.lexists(path) else None


def _files_under(folder: Path, *entered: Path) -> Iterator[Path]:
    """Hidden folders, such as .git, are left out. Links are followed, except those that loop."""
    entered = (*entered, folder.resolve())
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif not (path.name[0] == "." or any(e.is_relative_to(path.resolve()) for e in entered)):
            yield from _files_under(path, *entered)
