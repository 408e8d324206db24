"""A drop-in for onnxruntime.InferenceSession: change the import, or call `install`."""

from __future__ import annotations

import os
import sys
from types import ModuleType

from ortkit import runtime
from ortkit._util.text import warn_caller
from ortkit.compat.session import InferenceSession, set_default_options
from ortkit.options import Options

__all__ = ["InferenceSession", "install"]


def install(options: Options | str | os.PathLike[str] | None = None) -> None:
    """Make `onnxruntime.InferenceSession` the drop-in class, for code that you do not own.

    Call it before importing such code. It warns of each package that already holds the runtime's
    class, as that package's sessions stay as they were.

    Args:
        options: An Options or the path of its file, for every drop-in session that is given none.
            By default, $ORTKIT_OPTIONS.

    Raises:
        OptionsError: The file cannot be read, or it sets `capture_graph`.
    """
    set_default_options(options)
    runtime.load().InferenceSession = InferenceSession
    if packages := _packages_that_hold(runtime.session_class()):
        warn_caller(
            f"{', '.join(packages)} took onnxruntime.InferenceSession by name before "
            "ortkit.compat.install() ran, and may still use it. Call install() before that import."
        )


def _packages_that_hold(bare: type[object]) -> list[str]:
    holders = {subclass.__module__ for subclass in bare.__subclasses__()}
    for name, module in list(sys.modules.items()):
        # Unlike `vars`, this does not make a lazily imported module load.
        if issubclass(type(module), ModuleType):
            members = list(object.__getattribute__(module, "__dict__").values())
            holders.update(name for member in members if member is bare)
    return sorted({name.partition(".")[0] for name in holders} - {"onnxruntime", "ortkit"})
