"""What it costs that a session does not depend on the files of its external weights."""

import gc
import tempfile
from pathlib import Path

from harness import MINILM, Targets, in_turn, median_ratio

# isort: split
import onnx
import psutil

import ortkit
from ortkit.model.source import locate

engine, targets = ortkit.Engine(), Targets()

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    onnx.save(onnx.load(locate(MINILM).path), path, save_as_external_data=True, location="weights")
    size = Path(folder, "weights").stat().st_size

    def load(**options):
        engine.session(path, provider="cpu", intra_threads=1, **options).close()

    seconds = in_turn({"own": load, "mapped": lambda: load(map_weights=True)}, rounds=15)
    ratio = median_ratio(seconds["own"], seconds["mapped"])
    targets.at_most("Time to load MiniLM, against map_weights", ratio, 1.3)

    engine.pool(path, provider="cpu").close()  # for its imports
    gc.collect()
    before = psutil.Process().memory_info().rss
    with engine.pool(path, provider="cpu", pool_size=4):
        held = psutil.Process().memory_info().rss - before
    targets.at_most("Memory of four workers, against the weights", held / size, 1.2)

targets.exit()
