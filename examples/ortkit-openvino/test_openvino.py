from ortkit.testing import ProviderConformance


class TestOpenVino(ProviderConformance):
    provider = "openvino"
