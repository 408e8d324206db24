#!/usr/bin/env bash
# Copies OpenVINO's IR reader from conda-forge into the active environment's onnxruntime-openvino,
# whose Linux wheel lacks it. It needs micromamba.
set -euo pipefail
libraries=$(python -c "import onnxruntime; print(onnxruntime.__path__[0])")/capi
openvino=$(echo "$libraries"/libopenvino.so.*.*.*)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --yes --quiet --prefix "$work/env" --channel conda-forge \
    "libopenvino-ir-frontend=${openvino##*.so.}"
cp --dereference "$work"/env/lib/{libopenvino_ir_frontend.so.????,libpugixml.so.1} "$libraries"
