"""Models on the Hugging Face Hub: hf://org/repo[@revision][/path]."""

import posixpath
from pathlib import Path
from typing import Any

from ortkit._util.text import format_names, printable, suggest
from ortkit.errors import ModelError
from ortkit.model.outline import external_files
from ortkit.model.source import HUB_SCHEME, SUFFIXES, USUAL_PLACES, ModelSource
from ortkit.model.wire import MalformedError


def download(address: str) -> Path:
    """Fetch a model and its external weights into the Hub's cache, or find them there."""
    owner, name, path, *_ = *address.removeprefix(HUB_SCHEME).split("/", 2), "", ""
    name, _, revision = name.partition("@")
    if not (owner and name):
        raise ModelError(f"{address!r} is incomplete. The form is hf://org/repo/path/model.onnx.")
    repository = _Repository(f"{owner}/{name}", revision or None)
    if not path.lower().endswith(SUFFIXES):
        path = repository.model_in(path.strip("/"))
    file = repository.fetch(path)
    try:
        weights = external_files(ModelSource(address, file))
    except MalformedError:
        return file  # an .ort file has none, and loading explains any other
    for location in weights:
        repository.fetch(posixpath.normpath(posixpath.join(posixpath.dirname(path), location)))
    return file


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub
            import huggingface_hub.errors
        except ImportError:
            raise ModelError(
                "hf:// models need the Hub's client. Run: pip install huggingface_hub "
                '(it is what the extra "ortkit[hub]" installs)'
            ) from None
        self._hub: Any = huggingface_hub
        self._name = name
        self._revision = revision

    def fetch(self, path: str) -> Path:
        try:
            return Path(self._hub.hf_hub_download(self._name, path, revision=self._revision))
        except Exception as error:
            raise ModelError(
                f"Cannot fetch {path!r} from {self._name!r}. {self._advice(error, path)}"
            ) from error

    def model_in(self, folder: str) -> str:
        try:
            models = self._models()
        except Exception as error:
            raise ModelError(
                f"Cannot list {self._name!r}. {self._advice(error, folder)} "
                "An address that ends in the model's file name needs no listing."
            ) from error
        inside = [path for path in models if not folder or path.startswith(f"{folder}/")]
        for place in USUAL_PLACES:
            if (path := posixpath.join(folder, place)) in inside:
                return path
        if len(inside) == 1:
            return inside[0]
        if not models:
            raise ModelError(f"{self._name!r} holds no .onnx or .ort file.")
        raise ModelError(f"Name one model of {self._name!r}: {format_names(inside or models)}.")

    def _models(self) -> list[str]:
        files = self._hub.list_repo_files(self._name, revision=self._revision)
        return [path for path in files if path.lower().endswith(SUFFIXES)]

    def _advice(self, error: Exception, path: str) -> str:
        errors = self._hub.errors
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                "It is not in the cache, and the Hub did not serve it. Check the name and network."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return "Check its name and revision; if it is private or gated, run `hf auth login`."
        if isinstance(error, errors.EntryNotFoundError):
            try:
                return f"It has no such file. {suggest(path, self._models())}"
            except Exception:  # the listing was only for the suggestion
                return "It has no such file."
        return printable(" ".join(str(error).split()))
