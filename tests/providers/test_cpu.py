from ortkit.testing import ProviderConformance


class TestCpu(ProviderConformance):
    provider = "cpu"
