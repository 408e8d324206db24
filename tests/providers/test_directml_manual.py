"""The manual's samples that need DirectML."""

import pytest

import manual
import reader

follow = reader.follow


@pytest.mark.parametrize("samples", list(manual.walks("directml")))
def test_a_reader_can_follow(samples, follow):
    follow(samples)
