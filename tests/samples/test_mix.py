from collections import Counter

import numpy as np
import pytest

import graphs
import ortkit
from ortkit.bench.demo import demo_model
from ortkit.bench.runner import Benchmark
from ortkit.bench.settings import Settings
from ortkit.model.source import locate
from ortkit.samples import InputFlags, find_mix


def requests(engine, shape, **flags):
    source = locate(graphs.double(shape))
    mix = find_mix(source, engine.session(source), InputFlags(**flags))
    return [request["x"] for request in mix.requests()]


@pytest.mark.parametrize(
    ("dims", "shares"),
    [
        (["rows=2, 3", "columns=5"], {(1, 2, 5): 1, (1, 3, 5): 1}),
        (["rows=2,2,2,3", "columns=5"], {(1, 2, 5): 3, (1, 3, 5): 1}),
        (["rows=2,3", "columns=4,5"], {(1, 2, 4): 1, (1, 2, 5): 1, (1, 3, 4): 1, (1, 3, 5): 1}),
    ],
)
def test_requests_differ_and_have_each_shape_in_its_share(engine, dims, shares):
    values = requests(engine, ("batch", "rows", "columns"), dims=dims)
    assert len({value.tobytes() for value in values}) == len(values)
    each = len(values) // sum(shares.values())
    assert Counter(value.shape for value in values) == {s: n * each for s, n in shares.items()}


def test_requests_follow_the_seed(engine):
    first, again, other = (requests(engine, ("batch", 4), seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not {value.tobytes() for value in first} & {value.tobytes() for value in other}


@pytest.mark.parametrize("count", [3, 300])
def test_each_row_of_a_file_is_a_request(engine, tmp_path, count):
    rows = np.arange(4 * count, dtype=np.float32).reshape(count, 4)
    np.savez(tmp_path / "rows.npz", x=rows)
    values = requests(engine, ("batch", 4), path=tmp_path / "rows.npz")
    np.testing.assert_array_equal(np.concatenate(values)[:count], rows)


def test_other_scenarios_run_once_for_each_shape():
    flags, settings = InputFlags(["sequence_length=8,16,8"]), Settings(iterations=1, warmup=0)
    report = Benchmark(ortkit.Options(), flags, settings).run(demo_model())
    assert report.shapes == ("sequence_length=8", "sequence_length=16", "sequence_length=8")
    assert len({(r.scenario, r.case, r.path) for r in report.results}) == len(report.results) == 24
    assert report.results[0].case == "batch=1 sequence_length=8"
    stages = {f.values["shape"]: f.values["cheap_stage"] for f in report.findings[:2]}
    assert stages == {
        "sequence_length=8": "sequence_length 8 -> 2",
        "sequence_length=16": "sequence_length 16 -> 4",
    }


def test_a_size_that_the_model_rejects_is_an_error(engine):
    with pytest.raises(ortkit.InputError, match="positions for 32 tokens"):
        find_mix(demo_model(), engine.session(demo_model()), InputFlags(["sequence_length=8,99"]))
