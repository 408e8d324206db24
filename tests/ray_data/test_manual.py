"""The manual's samples that start Ray."""

import pytest

import manual
import reader
from loopback import require_ray

follow = reader.follow


@pytest.mark.parametrize("samples", list(manual.walks("ray")))
def test_a_reader_can_follow(samples, follow, monkeypatch):
    ray = require_ray()
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # As small a machine as a reader may have: a sample that asks for more would wait for ever.
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    try:
        follow(samples)
    finally:
        ray.shutdown()
