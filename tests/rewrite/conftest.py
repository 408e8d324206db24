import functools

import pytest

from ortkit.rewrite.fusion import rewriting
from ortkit.runtime import optimiser

remembering_optimiser = functools.cache(optimiser.optimise)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of entries, which starts empty in each test."""
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fused"


@pytest.fixture(autouse=True)
def optimised(monkeypatch):
    """Each graph that the real optimiser was asked about. Its process starts once for each."""
    asked = []

    def optimise(model):
        asked.append(model)
        return remembering_optimiser(model)

    monkeypatch.setattr(rewriting, "optimise", optimise)
    return asked
