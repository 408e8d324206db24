"""The conformance suite for provider plugins. It needs pytest."""

from ortkit.testing._exchange import ExportTests, ImportTests, OwnershipTests, StorageTests
from ortkit.testing._loading import LoadTests, OptionTests
from ortkit.testing._running import RunTests

__all__ = ["ProviderConformance"]


class ProviderConformance(
    LoadTests, OptionTests, RunTests, OwnershipTests, ExportTests, ImportTests, StorageTests
):
    """What every provider must do. Subclass it in a file that pytest collects, and set `provider`.

    A subclass may also set `plugin`, `options` and `pointer_kind`.

    The device's memory info decides what is expected of it. Rare dtypes and device pointers may
    be refused with a TensorError, which skips their tests; a refusal of anything else fails.
    """
