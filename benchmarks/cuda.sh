#!/usr/bin/env bash
# On Linux with an NVIDIA GPU and a driver for CUDA 13: runs the hardware tests, then the benchmarks.
# Arguments go to pytest. docs/cuda.md describes these variables:
#   CUDA_VENV     where to install about 6 GB, which a later run reuses
#   CUDA_PYTHON   an interpreter that has the packages named below, to install nothing
#   CUDA_WHEELS   a folder of wheels to install from, with no network
#   CUDA_MODELS   a folder that has minilm.onnx and resnet50.onnx
#   CUDA_SECONDS  how long one step may take
# With --fetch, it only fills those two folders, which needs a network and no GPU.
set -euo pipefail
for folder in CUDA_VENV CUDA_WHEELS CUDA_MODELS; do
    [ -z "${!folder:-}" ] || export "$folder=$(realpath --canonicalize-missing "${!folder}")"
done
cd "$(dirname "$0")/.."
# Unbuffered, so that a native crash loses no output.
export ORT_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1

ortkit=".[cuda,data,hub,test]"
# Without one of these, only what needs it is left out. An older PyTorch brings cuDNN for CUDA 12,
# whose files overwrite those for 13.
others=("onnxruntime-gpu[cuda,cudnn]" "torch>=2.11" transformers cupy-cuda13x "jax[cuda13]")

# A GPU may be hard to come by, so a step that fails, crashes or hangs does not stop the others.
failed=()
step() {
    timeout --foreground --kill-after 10 "${CUDA_SECONDS:-1800}" "$@" || failed+=("${*:2}")
}

python=${CUDA_PYTHON:-}
if [ -z "$python" ]; then
    venv=${CUDA_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/ortkit/cuda-venv}
    python=$venv/bin/python
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
fi
if [ "${1:-}" = --fetch ]; then
    : "${CUDA_WHEELS:?Name a folder for the wheels.}" "${CUDA_MODELS:?Name a folder for the models.}"
    "$python" -m pip wheel --quiet --wheel-dir "$CUDA_WHEELS" hatchling "$ortkit" "${others[@]}"
fi
if [ -z "${CUDA_PYTHON:-}" ]; then
    install=("$python" -m pip install --quiet ${CUDA_WHEELS:+--no-index --find-links "$CUDA_WHEELS"})
    "${install[@]}" "$ortkit"
    for package in "${others[@]}"; do step "${install[@]}" "$package"; done
fi

if [ "${1:-}" = --fetch ]; then
    step "$python" benchmarks/gpu.py --save-models "$CUDA_MODELS"
else
    if [ -n "${CUDA_MODELS:-}" ]; then
        export MINILM=$CUDA_MODELS/minilm.onnx RESNET=$CUDA_MODELS/resnet50.onnx HF_HUB_OFFLINE=1
    fi
    step "$python" -m ortkit providers
    step "$python" -m pytest --require cuda -m cuda "$@"
    for script in benchmarks/cuda_paths.py benchmarks/gpu.py; do
        rows=$("$python" "$script" --list) || failed+=("$script --list")
        for row in $rows; do step "$python" "$script" "$row"; done
    done
fi

[ "${#failed[@]}" = 0 ] || printf 'Failed, or missed a target: %s\n' "${failed[@]}" >&2
exit $((${#failed[@]} > 0))
