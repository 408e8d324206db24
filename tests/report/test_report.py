import json
from pathlib import Path

import numpy as np

import ortkit
from ortkit._util.json_values import plain
from ortkit.bench.demo import demo_model
from ortkit.bench.runner import Benchmark
from ortkit.bench.settings import Settings
from ortkit.report.formats.bench import Skip
from ortkit.samples import InputFlags

SAMPLE = Path(__file__).parents[1] / "stored" / "bench-v1.json"
KEYED_BY_PROVIDER = {".placement", ".fallbacks"}


def keys_and_types(value, where=""):
    if isinstance(value, dict) and where not in KEYED_BY_PROVIDER:
        for key, item in value.items():
            yield from keys_and_types(item, f"{where}.{key}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from keys_and_types(item, f"{where}[]")
    else:
        yield where, type(value)


def test_a_report_still_has_every_key_and_type_of_the_stored_sample():
    """Never edit the sample to make this pass: people have reports like it on disk."""
    report = Benchmark(ortkit.Options(), InputFlags(), Settings(iterations=2)).run(demo_model())
    today = json.loads(report.to_json()) | {"skipped": plain([Skip("coarse", "why")])}
    stored = json.loads(SAMPLE.read_text())
    assert today["schema"] == stored["schema"] == 1
    assert set(keys_and_types(stored)) <= set(keys_and_types(today))


def test_values_become_strict_json():
    values = {"nan": float("nan"), 1: np.float32("inf"), "array": np.arange(2), "path": Path("a")}
    assert plain(values) == {"nan": None, "1": None, "array": [0, 1], "path": "a"}
