#!/usr/bin/env bash
# On Linux with an NVIDIA GPU and a driver for CUDA 13: runs the hardware tests, then the benchmarks.
# It installs about 6 GB into $CUDA_VENV, which a later run reuses. To install nothing, set
# $CUDA_PYTHON to an interpreter that has the packages named below. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Unbuffered, so that a native crash loses no output.
export ORT_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1

nvidia-smi --list-gpus
python=${CUDA_PYTHON:-}
if [ -z "$python" ]; then
    venv=${CUDA_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/ortkit/cuda-venv}
    python=$venv/bin/python
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
    # An older PyTorch brings cuDNN for CUDA 12, whose files overwrite those for 13.
    "$python" -m pip install --quiet --editable ".[cuda,data,hub,test]" \
        "torch>=2.11" transformers "onnxruntime-gpu[cuda,cudnn]" cupy-cuda13x "jax[cuda13]"
fi

# A failing test should not cost the figures: a GPU may be hard to come by.
status=0
"$python" -m pytest --require cuda -m cuda "$@" || status=$?
"$python" benchmarks/cuda_paths.py
"$python" benchmarks/gpu.py || status=$?
exit "$status"
