import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortkit import Batching, Options, OptionsError

EVERYTHING = Options(
    provider=["cuda:1", "cpu"],
    intra_threads=4,
    inter_threads=2,
    spin=False,
    mem_arena=False,
    arena_limit=2**33,
    arena_extend="exact",
    pinned=True,
    optimization="basic",
    dims={"batch.size": 1, "sequence length": 128},
    provider_options={"use_tf32": False, "cudnn_conv_algo_search": "HEURISTIC"},
    op_libraries=[r"C:\ops\custom.dll"],
    capture_graph=True,
    pool_size=2,
    devices=["cuda:0", "cuda:1"],
)
SERVING = Options(
    queue_size=64,
    overload="error",
    batching=Batching(
        max_batch=16,
        max_delay_ms=0.5,
        pad={"sequence length": 0, "frames": -np.inf, "words": "<pad>"},
        verify=False,
        tolerance=0.001,
    ),
)
BUCKETS = Options(
    batching=Batching(pad={"length": 0}, buckets={"length": (16, 64), "batch": (1, 8)}, split=True)
)
FUSED = Options(provider="cpu", intra_threads=2, spin=True, fuse=True)
COMPILED = Options(
    provider="tensorrt",
    dim_ranges={"sequence_length": (1, 128, 512)},
    cpu_fallback=False,
    runtime_config={"session.disable_prepacking": True},
)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("options-v1.toml", EVERYTHING),
        ("options-v1-serving.toml", SERVING),
        ("options-v1-fuse.toml", FUSED),
        ("options-v1-compiled.toml", COMPILED),
        ("options-v1-buckets.toml", BUCKETS),
    ],
)
def test_a_version_1_file_still_opens(name, options):
    assert Options.load(Path(__file__).parents[1] / "stored" / name) == options


@pytest.mark.parametrize(
    "options", [Options(), EVERYTHING, SERVING, BUCKETS, FUSED, Options(batching={})]
)
def test_files_and_pickles_round_trip(tmp_path, options):
    options.save(tmp_path / "options.toml")
    assert (tmp_path / "options.toml").read_text().startswith("version = 1\n")
    assert Options.load(tmp_path / "options.toml") == options
    assert {pickle.loads(pickle.dumps(options))} == {options}
    assert [path.name for path in tmp_path.iterdir()] == ["options.toml"]


@given(
    name=st.text(),
    value=st.text() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    delay=st.floats(0, 1e18),
)
@settings(max_examples=50, deadline=None)
def test_whatever_is_saved_loads_equal(tmp_path_factory, name, value, delay):
    path = tmp_path_factory.getbasetemp() / "any-options.toml"
    batching = Batching(max_delay_ms=delay, pad={name: value})
    options = Options(dims={name: 1}, provider_options={name: value}, batching=batching)
    options.save(path)
    assert Options.load(path) == options


def test_a_path_that_is_not_unicode_cannot_be_saved(tmp_path):
    with pytest.raises(OptionsError, match=r"Cannot write.*not Unicode"):
        Options(op_libraries=["caf\udce9.so"]).save(tmp_path / "options.toml")


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "options.toml").write_bytes(b"\xef\xbb\xbfversion = 1\r\nintra_threads = 3\r\n")
    assert Options.load(tmp_path / "options.toml") == Options(intra_threads=3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"intra_thread = 2", r"no option 'intra_thread'\. Did you mean 'intra_threads'"),
        (b"self = 2", "no option 'self'"),
        (b"version = 2\nnew_field = 1", "format version 2.*Upgrade ortkit"),
        (b"version = 'one'", "version must be 1"),
        (b"intra_threads = ", "not valid TOML"),
        (b"mem_arena = 'no'", "must be true or false"),
        (b"[batching]\nmax_bach = 2", r"no field 'max_bach'\. Did you mean 'max_batch'"),
        ("spin = true".encode("utf-16"), "not UTF-8"),
        (b"\x08\x08\x12\x07pytorch\xa0\xff", "not UTF-8 text"),
        (bytes(64), "damaged, or binary"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b'version = 1\nprovider = [\n    "cu', "is damaged"),
        (b"dims = " + b"[" * 5000, "is damaged"),
        (b' {"schema": 1, "kind": "tune"}', "is JSON, as a report is"),
        (b"<!DOCTYPE html>", "is HTML"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(OptionsError, match=rf"bad\.toml.*{message}"):
        Options.load(tmp_path / "bad.toml")


def test_missing_places_are_errors(tmp_path):
    with pytest.raises(OptionsError, match="Cannot read"):
        Options.load(tmp_path / "absent.toml")
    with pytest.raises(OptionsError, match="Cannot write"):
        Options().save(tmp_path / "absent" / "options.toml")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("intra_threads", 0, "from 1 to 512"),
        ("inter_threads", 10**9, "from 1 to 512"),
        ("intra_threads", 2.0, "whole number"),
        ("intra_threads", True, "whole number"),
        ("pool_size", -1, "from 1 to 256"),
        ("pool_size", None, "whole number"),
        ("arena_limit", 0, "at least 1"),
        ("optimization", "basics", "Did you mean 'basic'"),
        ("dims", {"n": 0}, "at least 1"),
        ("dims", [("n", 1)], "must map names"),
        ("provider", [], "is empty"),
        ("provider", "cuda,", "must be a name"),
        ("provider_options", {"a": [1]}, "must be text"),
        ("queue_size", 0, "at least 1"),
        ("overload", "drop", "Choose from"),
        ("batching", True, "must be an ortkit.Batching"),
    ],
)
def test_bad_values_are_refused(field, value, message):
    with pytest.raises(OptionsError, match=f"{field}.*{message}"):
        Options(**{field: value})


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("max_batch", 0, "at least 1"),
        ("max_delay_ms", -1, "finite number from 0"),
        ("max_delay_ms", np.inf, "finite number from 0"),
        ("tolerance", np.nan, "finite number from 0"),
        ("pad", ["length"], "must map names"),
        ("pad", {"length": None}, "must be text, a number"),
        ("pad", {"length": np.nan}, "cannot be NaN"),
        ("verify", "no", "true or false"),
        ("split", 1, "true or false"),
        ("buckets", (16, 32), "must map names"),
        ("buckets", {"length": 16}, "must be a list of sizes"),
        ("buckets", {"length": []}, "must be a list of sizes"),
        ("buckets", {"length": [16, 0]}, "at least 1"),
    ],
)
def test_bad_batching_is_refused(field, value, message):
    with pytest.raises(OptionsError, match=f"{field}.*{message}"):
        Batching(**{field: value})


def test_buckets_are_sorted_and_listed_once():
    assert Batching(buckets={"n": np.array([8, 2, 8])}).buckets == {"n": (2, 8)}


def test_provider_spellings():
    assert Options(provider="CUDA:1").provider == "cuda:1"
    assert Options(provider="cuda, CPU") == Options(provider=["cuda", "cpu"])


def test_options_cannot_change():
    dims = {"n": 1}
    options = Options(dims=dims)
    dims["n"] = 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.pool_size = 2
    with pytest.raises(TypeError, match="replace"):
        options.dims["n"] = 3
    assert options.dims == {"n": 1}


@pytest.mark.parametrize(
    "sizes", [5, "1,2,3", (1, 2), (3, 2, 1), (-1, 2, 3), (1, 2.0, 3), (True, 2, 3)], ids=str
)
def test_a_dim_range_is_three_sizes_in_order(sizes):
    with pytest.raises(OptionsError, match=r"dim_ranges\['n'\] must be three whole numbers"):
        Options(dim_ranges={"n": sizes})


def test_a_fixed_dim_must_lie_in_its_range():
    assert Options(dims={"n": 2}, dim_ranges={"n": [0, 1, 2]}).dim_ranges == {"n": (0, 1, 2)}
    with pytest.raises(OptionsError, match="fixes 'n' at 3, and dim_ranges allows 0 to 2"):
        Options(dims={"n": 3}, dim_ranges={"n": (0, 1, 2)})


def test_runtime_config_keys_need_no_quotes_in_a_file(tmp_path):
    path = tmp_path / "options.toml"
    path.write_text('[runtime_config]\nsession.intra_op.spin_duration_us = 5\n"ep.name" = true\n')
    options = Options.load(path)
    assert options.runtime_config == {"session.intra_op.spin_duration_us": 5, "ep.name": True}
    options.save(path)
    assert Options.load(path) == options
