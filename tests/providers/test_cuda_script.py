"""benchmarks/cuda.sh, with an interpreter that only notes what it is asked to do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

SCRIPT = Path(__file__).parents[2] / "benchmarks/cuda.sh"
INTERPRETER = """#!/bin/sh
case "$*" in
    *--list) echo crashing hanging working ;;
    *"torch>"* | "-m pytest"*) exit 1 ;;
    *crashing) kill -SEGV $$ ;;
    *gpu.py*hanging) exec sleep 600 ;;
    *) echo "$* $MINILM" ;;
esac
"""


def test_it_uses_the_folders_and_goes_on_after_failures(tmp_path):
    (python := tmp_path / "venv/bin/python").parent.mkdir(parents=True)
    python.write_text(INTERPRETER)
    python.chmod(0o755)
    given = {f"CUDA_{name.upper()}": name for name in ("venv", "wheels", "models")}
    environment = os.environ | given | {"CUDA_SECONDS": "2", "CUDA_PYTHON": ""}
    result = subprocess.run(
        ["bash", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    installs = [line for line in result.stdout.splitlines() if "pip install" in line]
    assert installs
    assert all(f"--no-index --find-links {tmp_path}/wheels" in line for line in installs)
    for script in ("cuda_paths.py", "gpu.py"):
        assert f"{script} working {tmp_path}/models/minilm.onnx" in result.stdout
    assert result.returncode == 1
    for failure in ("torch>", "-m pytest", "cuda_paths.py crashing", "gpu.py hanging"):
        assert failure in result.stderr.partition("Failed, or missed")[2]
