"""The errors that mean a model is not fused."""


class NotFusedError(Exception):
    """The original model is to be used. The message is the reason, as `unapplied` gives it."""


class NothingToFuseError(NotFusedError):
    """Fusing failed for a reason that will not change, so the result can be cached."""
