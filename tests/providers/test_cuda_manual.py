"""The manual's samples that need CUDA."""

import pytest

import manual
import reader
from ortkit_cuda import settings

follow = reader.follow
WALKS = list(manual.walks("cuda"))


@pytest.mark.parametrize("samples", WALKS)
def test_on_a_gpu(samples, follow):
    if "torch" in samples[-1].needs:
        pytest.importorskip("torch")
    if any("capture_graph" in each.text for each in samples) and not settings.captures_safely():
        pytest.skip("needs a runtime from 1.30 on")
    follow(samples)
