"""Models on the Hugging Face Hub: hf://[type/]org/repo[@revision][/path]."""

import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ortkit._util.text import format_names, printable, suggest, warn_caller
from ortkit.errors import ModelError
from ortkit.model.hub_cache import weights_named_by
from ortkit.model.names import SUFFIXES, USUAL_PLACES

_SETTINGS = (".json", ".txt", ".model", ".spm", ".jinja")
# The grammar of the Hub's client, whose older versions have no function that parses it.
_ADDRESS = re.compile(
    r"hf://(?:(?P<type>model|dataset|space|kernel|bucket)s/)?+(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?"
)


class Address(NamedTuple):
    type: str
    id: str
    revision: str | None
    path: str


def download(address: str) -> Path:
    """Fetch a model and its external weights into the Hub's cache, or find them there."""
    parsed = parse(address)
    if parsed.type == "bucket":
        raise ModelError(
            f"{address!r} is in a bucket, whose files the Hub's client does not cache. "
            "Copy the model with `hf buckets cp`, and give its path."
        )
    repository, path = _Repository(parsed), parsed.path
    if not path.lower().endswith(SUFFIXES):
        path = repository.model_in(path)
    return repository.fetch_all([path]) / path


def download_folder(address: str, names: Collection[str]) -> Path:
    """Fetch the models with these file names, or else the only one, and the files of settings."""
    parsed = parse(address)
    repository = _Repository(parsed)
    files = repository.files(parsed.path)
    models = [each for each in _inside(files, parsed.path) if posixpath.basename(each) in names]
    settings = [each for each in files if each.endswith(_SETTINGS)]
    models = models or [repository.model_in(parsed.path)]
    return repository.fetch_all([*models, *settings]) / parsed.path


def parse(address: str) -> Address:
    if not (found := _ADDRESS.fullmatch(address.rstrip("/"))):
        raise ModelError(
            f"{address!r} is incomplete or malformed. The form is "
            "hf://org/repo[@revision]/path/model.onnx."
        )
    revision = found["revision"] and unquote(found["revision"])
    return Address(found["type"] or "model", found["id"], revision, found["path"] or "")


class _Repository:
    def __init__(self, address: Address) -> None:
        try:
            import huggingface_hub
            import huggingface_hub.constants
            import huggingface_hub.errors
        except ImportError:
            raise ModelError(
                "hf:// models need the Hub's client. Run: pip install huggingface_hub "
                '(it is what the extra "ortkit[hub]" installs)'
            ) from None
        self._hub: Any = huggingface_hub
        self._name = address.id
        self._revision = address.revision
        self._type = {} if address.type == "model" else {"repo_type": address.type}

    def fetch(self, path: str, revision: str | None) -> Path:
        try:
            file = self._hub.hf_hub_download(self._name, path, revision=revision, **self._type)
        except Exception as error:
            raise ModelError(
                f"Cannot fetch {path!r} from {self._name!r}. {self._advice(error, path)}"
            ) from error
        return Path(file)

    def fetch_all(self, paths: Collection[str]) -> Path:
        """Also fetches each model's weights. Returns the snapshot that holds them."""
        revision = self._revision
        for path in paths:
            file = self.fetch(path, revision)
            # All must be of one commit, even if the branch has moved on since the first.
            snapshot = file.parents[path.count("/")]
            revision = snapshot.name if re.fullmatch("[0-9a-f]{40}", snapshot.name) else revision
            for location in weights_named_by(file) if path.lower().endswith(SUFFIXES) else ():
                beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), location))
                self.fetch(beside, revision)
        return snapshot

    def files(self, folder: str) -> list[str]:
        try:
            return self._files()
        except Exception as error:
            raise ModelError(
                f"Cannot list {self._name!r}. {self._advice(error, folder)}"
            ) from error

    def model_in(self, folder: str) -> str:
        try:
            models = self._models()
        except Exception as error:
            return self._cached_model_in(folder, error)
        return self._choose(models, folder)

    def _cached_model_in(self, folder: str, error: Exception) -> str:
        """As the client does, use the cache when the Hub cannot be reached or refuses access."""
        models = []
        if not isinstance(error, self._hub.errors.RevisionNotFoundError):
            with suppress(OSError, ValueError):  # nothing is cached, or the name is not valid
                models = self._cached_models()
        if not _inside(models, folder):
            raise ModelError(
                f"Cannot list {self._name!r}. {self._advice(error, folder)} "
                "An address that ends in the model's file name needs no listing."
            ) from error
        path = self._choose(models, folder)
        if posixpath.basename(path) not in USUAL_PLACES:  # the Hub may have one that is preferred
            warn_caller(
                f"Cannot list {self._name!r}, so its only cached model is used: {path!r}. "
                "End the address with the file's name to be sure which one is loaded."
            )
        return path

    def _choose(self, models: list[str], folder: str) -> str:
        inside = _inside(models, folder)
        for place in USUAL_PLACES:
            if (path := posixpath.join(folder, place)) in inside:
                return path
        if len(inside) == 1:
            return inside[0]
        if not models:
            raise ModelError(f"{self._name!r} holds no .onnx or .ort file.")
        raise ModelError(f"Name one model of {self._name!r}: {format_names(inside or models)}.")

    def _files(self) -> list[str]:
        return list(self._hub.list_repo_files(self._name, revision=self._revision, **self._type))

    def _models(self) -> list[str]:
        return [path for path in self._files() if path.lower().endswith(SUFFIXES)]

    def _cached_models(self) -> list[str]:
        # With every file ignored, the client accepts a snapshot that has only some of them.
        how = {"local_files_only": True, "ignore_patterns": "*", **self._type}
        snapshot = Path(self._hub.snapshot_download(self._name, revision=self._revision, **how))
        files = (file for file in snapshot.rglob("*") if file.suffix.lower() in SUFFIXES)
        return sorted(file.relative_to(snapshot).as_posix() for file in files if file.is_file())

    def _advice(self, error: Exception, path: str) -> str:
        errors = self._hub.errors
        if any(isinstance(each, errors.OfflineModeIsEnabled) for each in (error, error.__cause__)):
            return "It is not in the cache, and HF_HUB_OFFLINE is set. Fetch it once without that."
        if isinstance(error, errors.GatedRepoError):
            return (
                f"It is gated. Ask for access at {self._page()}, and then run `hf auth login` "
                "or set HF_TOKEN."
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                f"It is not in the cache, and the Hub did not serve it "
                f"({_one_line(error.__cause__ or error)}). Check the name and network."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"It has no revision {self._revision or 'main'!r}. See {self._page()}."
        if isinstance(error, errors.RepositoryNotFoundError):
            return "Check its name. If it is private, run `hf auth login` or set HF_TOKEN."
        if isinstance(error, errors.EntryNotFoundError):
            try:
                return f"It has no such file. {suggest(path, self._models())}"
            except Exception:  # the listing was only for the suggestion
                return "It has no such file."
        return _one_line(error)

    def _page(self) -> str:
        prefix = "".join(f"{name}s/" for name in self._type.values())
        return f"{self._hub.constants.ENDPOINT}/{prefix}{self._name}"


def _inside(paths: list[str], folder: str) -> list[str]:
    return [path for path in paths if not folder or path.startswith(f"{folder}/")]


def _one_line(error: BaseException) -> str:
    return printable(" ".join(str(error).split()))
