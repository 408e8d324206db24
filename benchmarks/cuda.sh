#!/usr/bin/env bash
# On Linux with an NVIDIA GPU and a driver for CUDA 13: runs the hardware tests, then the benchmark.
# It installs about 6 GB into $CUDA_VENV, which a later run reuses. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export ORT_DISABLE_TELEMETRY=1

venv=${CUDA_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/ortkit/cuda-venv}
nvidia-smi --list-gpus
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --editable ".[cuda,test]" \
    "onnxruntime-gpu[cuda,cudnn]" torch cupy-cuda13x "jax[cuda13]"

# A failing test should not cost the figures: a GPU may be hard to come by.
status=0
"$venv/bin/python" -m pytest --require cuda -m "cuda and not download" "$@" || status=$?
"$venv/bin/python" benchmarks/cuda_paths.py
exit "$status"
