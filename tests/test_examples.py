"""The scripts in examples/, run as their readers would run them."""

import subprocess
import sys
from pathlib import Path

import pytest

from loopback import require_ray

pytestmark = pytest.mark.download

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(hub_model, tmp_path):
    pytest.importorskip("tokenizers", minversion="1")
    hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")

    def run(name):
        command = [sys.executable, EXAMPLES / name]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    return run


def test_the_service_answers_every_client(example):
    out = example("embedding_service.py")
    assert "keep you awake" in out or "fall asleep" in out
    assert "Answered 65 requests" in out


def test_the_cascade_ranks_the_right_sentence_first(example):
    out = example("cascade_ranking.py")
    assert "flat bicycle tyre" in out.splitlines()[1]
    assert "found 3 of the 3" in out


@pytest.mark.ray
def test_parquet_goes_through_ray(example):
    require_ray()
    out = example("ray_parquet.py")
    assert "Wrote 64 vectors of 384 numbers" in out
    assert "sprained ankle" in out
