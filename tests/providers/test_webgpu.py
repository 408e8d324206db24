import pytest

from ortkit.testing import ProviderConformance

pytestmark = pytest.mark.webgpu


class TestWebGpu(ProviderConformance):
    provider = "webgpu"
