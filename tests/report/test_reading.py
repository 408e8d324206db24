import json
from pathlib import Path

import pytest

from ortkit._util.json_values import plain
from ortkit.errors import InputError
from ortkit.report.formats.bench import Report, Result
from ortkit.report.reading import read_document

SAMPLES = Path(__file__).parents[1] / "stored"
BENCH = (SAMPLES / "bench-v1.json").read_text("utf-8")


def leaves(value, where=()):
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*where, key))
    else:
        yield where, json.dumps(value)


def changed(in_result=None, **changes):
    stored = json.loads(BENCH) | changes
    if in_result:
        stored["results"][0] |= in_result
    return json.dumps(stored)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "r.json").write_bytes(text.encode(encoding))
        return read_document(tmp_path / "r.json")

    return read


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*-v1.json")), ids=lambda path: path.name)
def test_each_stored_sample_opens_whole(path):
    """Never edit a sample to make this pass: people have reports like it on disk."""
    document = read_document(path)
    assert path.name.startswith(document.kind)
    assert set(leaves(json.loads(path.read_bytes()))) <= set(leaves(plain(document)))


def test_values_have_their_declared_types(read):
    report = read(changed({"items": 1.0, "min_ms": 1}))
    assert isinstance(report, Report)
    assert isinstance(result := report.results[0], Result)
    assert (type(result.items), type(result.min_ms)) == (int, float)
    assert result.samples_ms == (0.236434, 0.367339)
    assert report.inputs[0].shape == (1, 32)


def test_keys_from_a_later_release_are_ignored(read):
    assert read(changed({"watts": 3}, weather="fine")) == read(BENCH)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_powershell_redirect_opens(read, encoding):
    assert read(BENCH.replace("\n", "\r\n"), encoding) == read(BENCH)


def test_the_essential_keys_are_enough(read):
    essential = "schema model provider options environment inputs load_ms first_run_ms"
    stored = json.loads(BENCH)
    minimal = {key: stored[key] for key in (*essential.split(), "peak_rss_bytes", "results")}
    del minimal["results"][0]["round_sizes"]
    report = read(json.dumps(minimal))
    assert report.complete
    assert report.results[0].round_sizes == (2,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "damaged: it is empty"),
        (BENCH[:900], r"damaged: it is cut short, or not JSON \(.*line \d+"),
        ("[" * 100_000, "damaged: it is cut short"),
        (BENCH.replace("0.236434", "NaN"), "damaged: it holds NaN"),
        (BENCH.replace("0.236434", "1e999"), "damaged: it holds 1e999"),
        (BENCH.replace("0.236434", "9" * 400), "damaged: it holds 999"),
        (changed({"p50_ms": "fast"}), r"Expected `float`, got `str`.*results\[0\].p50_ms"),
        (changed({"items": True}), "Expected `int`, got `bool`.*items"),
        (changed({"items": 1.5}), "Expected `int`, got `float`.*items"),
        (changed({"items": 10**400}), "damaged: it holds 1000"),
        (changed({"samples_ms": [1, None]}), r"got `null`.*samples_ms\[1\]"),
        (changed({"samples_ms": [1, -1]}), "negative time"),
        (changed({"samples_ms": [1, 1e308]}), "a time that no call takes"),
        (changed({"samples_ms": [1]}), "1 samples for 2 iterations"),
        (changed({"round_sizes": [1, 2]}), "round_sizes do not add up"),
        (changed({"round_sizes": [2, 0]}), "round_sizes do not add up"),
        (changed(results={}), "Expected `array`, got `object`.*results"),
        (changed(results=[3]), r"Expected `object`.*results\[0\]"),
        (changed(model={}), "missing required field `path`.*model"),
        (changed(schema="1"), 'no schema "1"'),
        (changed(schema=0), "no schema 0"),
        (changed(schema=2, results="anything"), "version 2, which is newer.*Upgrade ortkit"),
        (changed(kind="divine"), "newer kind, 'divine'"),
        ("[1]", "not an ortkit report"),
        ('{"input_ids": [1]}', "not an ortkit report"),
        ('{"error": "No such model."}', "what a failed run printed: No such model."),
    ],
    ids=lambda value: value[-30:] if len(value) < 60 else "",
)
def test_what_cannot_be_read_says_why(read, text, message):
    with pytest.raises(InputError, match=rf"r\.json.*{message}"):
        read(text)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.json"):
        read_document(tmp_path / "gone.json")
