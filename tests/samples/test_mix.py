import json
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


def mix_of(engine, proto, **flags):
    source = locate(proto)
    return find_mix(source, engine.session(source), InputFlags(**flags))


def test_repeated_shapes_are_paired_and_never_crossed(engine, accepting):
    inputs = (graphs.tensor(name, [1, f"{name}_h", f"{name}_w"]) for name in "xyz")
    proto, shapes = accepting(*inputs), ["x=1x2x3", "x=1x4x5", "y=1x6x7", "z=1x1x1", "y=1x8x9"]
    mix = mix_of(engine, proto, shapes=shapes)
    assert mix.shares == ("x=1x2x3 y=1x6x7", "x=1x4x5 y=1x8x9")
    assert [note.shape for note in mix.workloads[mix.shares[1]].notes] == [
        (1, 4, 5),
        (1, 8, 9),
        (1, 1, 1),
    ]
    with pytest.raises(ortkit.InputError, match="one input 2 shapes and another 3"):
        mix_of(engine, proto, shapes=[*shapes, "y=1x2x2"])


def test_a_set_gives_its_median_smallest_and_largest_and_serves_all(engine, encoder, tmp_path):
    lengths = [9, 2, 5, 5, 4, 7, 5]
    lines = (json.dumps({"ids": [index] * length}) for index, length in enumerate(lengths))
    (path := tmp_path / "in.jsonl").write_text("\n".join(lines))
    mix = mix_of(engine, encoder, path=path, values=["scales=1,2,3"])
    assert mix.shares == ("sequence=5", "sequence=2", "sequence=9")
    assert mix.guesses[0] == "Read 7 samples from in.jsonl: keys matched to inputs by name."
    assert mix.first.notes[0].source == "from --inputs, line 3"
    assert mix.first.feeds()["ids"].tolist() == [[2] * 5]
    assert mix.first.feeds(4)["ids"][:, 0].tolist() == [2, 3, 6, 2]
    served = mix.requests()[:7]
    assert sorted(each["lengths"].item() for each in served) == sorted(lengths)
    assert all(each["mask"].shape == each["ids"].shape for each in served)
    assert all(each["scales"].tolist() == [1, 2, 3] for each in served)


def test_a_large_set_is_timed_on_samples_from_all_over_it(engine, tmp_path):
    (path := tmp_path / "in.csv").write_text("".join(f"{n},0,0,0\n" for n in range(1024)))
    mix = mix_of(engine, graphs.double(), path=path)
    assert sorted(each["x"][0, 0] for each in mix.requests()) == list(range(0, 1024, 4))
    assert (mix.shares, mix.guesses[1]) == (("",), "Timings use 256 of them, spread evenly.")


def test_a_sample_that_the_model_rejects_is_named(engine, encoder, tmp_path):
    (path := tmp_path / "in.jsonl").write_text(f'{{"ids": [1]}}\n{{"ids": {[1] * 101}}}')
    with pytest.raises(ortkit.OrtkitError, match=r"in\.jsonl, line 2: "):
        mix_of(engine, encoder, path=path)


def test_a_decoder_reads_each_sample_with_no_past(engine, accepting, tmp_path):
    proto = accepting(
        graphs.tensor("input_ids", ["batch", "sequence_length"], np.int64),
        graphs.tensor("attention_mask", ["batch", "total_sequence_length"], np.int64),
        graphs.tensor("past_key_values.0.key", ["batch", 2, "past_sequence_length", 4]),
    )
    (path := tmp_path / "in.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [3, 4, 5]}')
    shapes = {
        tuple(value.shape for value in each.values())
        for each in mix_of(engine, proto, path=path).requests()
    }
    assert shapes == {((1, n), (1, n), (1, 2, 0, 4)) for n in (2, 3)}
