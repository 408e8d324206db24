"""The JSON files that go with a model, such as its tokenizer.json.

They lie in its folder or the one above. A model that `optimize` wrote to some other place holds
copies in its metadata, so that it can be moved, and so that another model's are not taken for them.
"""

import base64
import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ortkit._util.text import printable
from ortkit.errors import InputError
from ortkit.model import wire
from ortkit.model.source import HUB_SCHEME, ModelSource
from ortkit.samples.refusals import file_errors

TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
MODEL_SETTINGS = ("config.json", "generation_config.json")

_KEY, _METADATA_FIELD, _MOST_BYTES = "ortkit.companions", 14, 256 << 20
_PROCESSORS = ("processor_config.json", "preprocessor_config.json")
_KEYS_USED = {"id2label", "vocab_size", "problem_type"}


def companion_files(model: ModelSource) -> list[Path]:
    """Every place where ortkit looks for one."""
    names = (TOKENIZER, TOKENIZER_SETTINGS, *_PROCESSORS, *MODEL_SETTINGS)
    return [folder / name for folder in _folders(model) for name in names]


def read_companion(model: ModelSource, name: str) -> dict[str, Any] | None:
    """The JSON object of this name, or None if the model has none. It is fetched for hf://."""
    if name in (held := _held_by(model)):
        return dict(held[name])
    for folder in _folders(model):
        if (folder / name).is_file() or _fetch(model, folder / name):
            return read_settings(folder / name)
    return None


def read_tokenizer(model: ModelSource, given: Path | None) -> dict[str, dict[str, Any]]:
    """The tokenizer and its settings, by file name. Empty if the model has no tokenizer."""
    if given is None:
        tokenizer, settings = read_companion(model, TOKENIZER), None
    else:
        path = given.expanduser()
        path = path / TOKENIZER if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"--tokenizer: {printable(str(path))} does not exist. Check the path.")
        tokenizer, beside = read_settings(path), path.with_name(TOKENIZER_SETTINGS)
        settings = read_settings(beside) if beside.is_file() else None
    if tokenizer is None:
        return {}
    settings = settings or read_companion(model, TOKENIZER_SETTINGS) or {}
    limit = {"model_max_length": settings.get("model_max_length")}
    return {TOKENIZER: tokenizer, TOKENIZER_SETTINGS: limit}


def as_metadata(model: ModelSource, tokenizer: Path | None, *, takes_ids: bool) -> dict[str, str]:
    """What ortkit reads of a model's companions, and no more: the rest may be private."""
    files: dict[str, Any] = {}
    with suppress(InputError):  # a faulty one is reported when samples need it
        files |= read_tokenizer(model, tokenizer) if takes_ids else {}
    for name in (*_PROCESSORS, "config.json"):
        with suppress(InputError):
            settings = read_companion(model, name) or {}
            if name in _PROCESSORS:
                files[name] = _without_paths(settings)
            else:
                files[name] = {key: settings[key] for key in _KEYS_USED & settings.keys()}
    data = json.dumps({name: each for name, each in files.items() if each}, separators=(",", ":"))
    return {_KEY: base64.b64encode(zlib.compress(data.encode())).decode()} if data != "{}" else {}


def read_settings(path: Path) -> dict[str, Any]:
    with file_errors(printable(str(path))):
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is not a JSON object")
        return settings


def _folders(model: ModelSource) -> Sequence[Path]:
    return model.path.parents[:2] if model.path else ()


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.startswith("_") or (isinstance(value, str) and PureWindowsPath(value).root))
    }


def _held_by(model: ModelSource) -> dict[str, Any]:
    """Nothing for an .ort file, or if what it holds is damaged."""
    with suppress(ValueError, zlib.error, RecursionError):
        for entry in wire.Message(model.skimmed()).messages(_METADATA_FIELD):
            if entry.text(1) == _KEY:
                packed = base64.b64decode(entry.text(2))
                found = json.loads(zlib.decompressobj().decompress(packed, _MOST_BYTES))
                if isinstance(found, dict):
                    return {name: each for name, each in found.items() if isinstance(each, dict)}
    return {}


def _fetch(model: ModelSource, path: Path) -> bool:
    """The Hub's cache is laid out as TYPEs--ORG--REPO/snapshots/COMMIT/PATH."""
    found = re.search(r"/(\w+)s--([^/]+)/snapshots/([^/]+)/(.+)", path.as_posix())
    if not (found and model.label.startswith(HUB_SCHEME)):
        return False
    import huggingface_hub

    kind, repository, commit, name = found.groups()
    try:
        huggingface_hub.hf_hub_download(
            repository.replace("--", "/"), name, repo_type=kind, revision=commit
        )
    except (OSError, huggingface_hub.errors.EntryNotFoundError):
        return False
    return path.is_file()
