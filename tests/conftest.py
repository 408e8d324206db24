import os

import pytest

import ortkit

# ortkit loads the runtime on first use, so this comes before it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def engine():
    with ortkit.Engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def hub_model():
    """Fetches an hf:// model and gives its path. Offline it skips, but in CI it fails."""
    pytest.importorskip("huggingface_hub")
    from ortkit.model.source import locate

    def fetch(address):
        try:
            return locate(address).path
        except ortkit.ModelError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return fetch
