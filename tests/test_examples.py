"""The scripts in examples/, run as their readers would run them."""

import subprocess
import sys
from pathlib import Path

import pytest

from loopback import require_ray

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, folder):
    command = [sys.executable, EXAMPLES / name]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("four_ways_to_run.py", ["chained: [4. 4. 4. 4.]", "bound: [6. 6. 6. 6.]", "128 bytes"]),
        ("shared_memory.py", ["-1. -2. -3. -4. -5. -6. -7.]"]),
    ],
)
def test_those_that_need_no_download(name, printed, tmp_path):
    ran = run(name, tmp_path)
    assert all(line in ran.stdout for line in printed), ran.stdout
    assert "Traceback" not in ran.stderr


@pytest.fixture
def example(hub_model, tmp_path):
    pytest.importorskip("tokenizers", minversion="1")
    hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    return lambda name: run(name, tmp_path).stdout


@pytest.mark.download
def test_the_cascade_ranks_the_right_sentence_first(example):
    out = example("cascade_ranking.py")
    assert "flat bicycle tyre" in out.splitlines()[1]
    assert "found 3 of the 3" in out


@pytest.mark.download
@pytest.mark.ray
def test_parquet_goes_through_ray(example):
    require_ray()
    out = example("ray_parquet.py")
    assert "Wrote 64 vectors of 384 numbers" in out
    assert "sprained ankle" in out
