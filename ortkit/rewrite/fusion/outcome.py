"""The ways in which fusing can come to nothing."""


class NotFusedError(Exception):
    """The original model is to be used. The message is the reason, as `unapplied` gives it."""


class NothingToFuseError(NotFusedError):
    """As above, and trying again would give the same answer."""
