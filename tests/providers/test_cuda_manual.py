"""The manual's samples that need CUDA: on a GPU, and over a fake driver where they can be."""

import pytest

import fake_cuda
import manual
import ortkit.plugin
import reader

follow = reader.follow
fake = fake_cuda.driver
WALKS = list(manual.walks("cuda"))
NEED_ONLY_CUDA = [
    pytest.param(*walk.values, id=walk.id) for walk in WALKS if walk.values[0][-1].needs == {"cuda"}
]


@pytest.mark.parametrize("samples", WALKS)
def test_on_a_gpu(samples, follow):
    if "torch" in samples[-1].needs:
        pytest.importorskip("torch")
    follow(samples)


@pytest.mark.filterwarnings("ignore:.*on the CPU")
@pytest.mark.parametrize("samples", NEED_ONLY_CUDA)
def test_over_a_fake_driver(samples, follow, fake, monkeypatch):
    """The CPU computes, as the fake's memory is the host's."""
    monkeypatch.setattr("ortkit_cuda._RUNTIME_NAME", "CPUExecutionProvider")
    monkeypatch.setattr(ortkit.plugin.MemoryInfo, "place", ortkit.plugin.HOST_MEMORY.place)
    fake.checks_copies = False  # the runtime's own outputs are unknown to it
    follow(samples)
