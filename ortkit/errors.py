"""The errors that ortkit raises. Each message names the cause and, where there is one, the fix."""

__all__ = [
    "ClosedError",
    "DeadlineError",
    "InputError",
    "LimitError",
    "ModelError",
    "OptionsError",
    "OrtkitError",
    "OverloadedError",
    "ProviderError",
    "RunError",
    "ShapeError",
    "TensorError",
]


class OrtkitError(Exception):
    """The base of every error that ortkit raises."""


class ModelError(OrtkitError):
    """A model cannot be found, read or loaded."""


class OptionsError(OrtkitError, ValueError):
    """An option, or a file of options, is not valid."""


class ProviderError(OrtkitError):
    """A provider is unknown, broken, cannot run here or cannot honour an option."""


class InputError(OrtkitError, ValueError):
    """What was passed in has the wrong name, type, dtype or shape."""


class TensorError(InputError, BufferError):
    """Memory cannot be imported, allocated or exported as asked.

    It is a BufferError because that is how DLPack consumers recognise a refusal.
    """


class ShapeError(OrtkitError):
    """Shapes cannot be inferred: a shape function failed, or contradicts the model."""


class RunError(OrtkitError):
    """The model failed while it ran. The session stays usable."""


class LimitError(InputError, RunError):
    """An input is beyond a limit of the model, such as its tables, or would crash the runtime.

    The fault is the caller's, so it is an InputError. It stopped a run, so it is a RunError too.
    """


class OverloadedError(OrtkitError):
    """A pool's queue is full, and its options say to refuse requests rather than wait."""


class DeadlineError(OrtkitError, TimeoutError):
    """A request was not answered within its timeout."""


class ClosedError(OrtkitError):
    """An object was used after it was closed, or did not survive a fork."""
