#!/usr/bin/env bash
# Retakes report.png from a real run. Needs ortkit[cpu,hub,report], Chromium and a quiet machine.
set -euo pipefail
picture=$(realpath "$(dirname "$0")")/report.png
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

ortkit bench hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --provider cpu --dim sequence_length=16 \
    --scenario single,batch --iterations 200 --html report.html

flags=(--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --hide-scrollbars --user-data-dir="$work/profile")
((EUID)) || flags+=(--no-sandbox) # Chromium does not start as root with its sandbox
chromium "${flags[@]}" --window-size=960,1250 --force-device-scale-factor=1.5 \
    --screenshot=page.png "file://$work/report.html" 2>/dev/null

# A palette makes it a third of the size. Pillow comes with matplotlib.
python3 - "$picture" <<'PYTHON'
import sys
from PIL import Image

page = Image.open("page.png").convert("RGB")
page.quantize(64, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(sys.argv[1], optimize=True)
PYTHON
