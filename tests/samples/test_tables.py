"""CSV, JSON, JSON Lines and folders of arrays, as sets of samples."""

import json
import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper

from graphs import tensor
from ortkit.errors import InputError

X = tensor("x", ["batch", 3])
ROWS = [[[1, 2.5, 3]], [[4, 5, -1234.5]]]


def values(samples, name="x"):
    return [sample.feeds[name].tolist() for sample in samples]


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n1,2.5,3\n4,5,-1234.5\n",
        "1,2.5,3\n4,5,-1234.5",
        "\ufeffa,b,c\r\n1,2.5,3\r\n\r\n4,5,-1234.5\r\n,,\r\n",
        "a;b;c\n1;2,5;3\n4;5;-1.234,5\n",
        "sep=;\na;b;c\n1;2,5;3\n4;5;-1234,5\n",
        'a, b, c\n"1", "2.5", "3"\n4, 5, "-1,234.5"\n',
        "a\tb\tc\n1\t2.5\t3\n4\t5\t\N{MINUS SIGN}1234.5\n",
        "# a b c\n1.0e+00 2.5e+00 3.0e+00\n4.0e+00 5.0e+00 -1.2345e+03\n",
        "# a,b,c\n1,2.5,3\n4,5,-1234.5\n",
        "Measurements,,\nof May,,\n\na,b,c\n1,2.5,3\n4,5,-1234.5\n",
        ",a,b,c\n0,1,2.5,3\n1,4,5,-1234.5\n",
        ",0,1,2\n0,1,2.5,3\n1,4,5,-1234.5\n",
        "id,a,b,c,species\n7,1,2.5,3,rose\n8,4,5,-1234.5,iris\n",
        "a,b,c,\n1,2.5,3,\na,b,c,\n4,5,-1234.5,\n",
        "name,a,b,c\nfirst,1,2.5,3\nsecond,4,5,-1234.5\nTotal,5,7.5,-1231.5\n",
        ",Size,,Mass\nid,a,b,c\n7,1,2.5,3\n8,4,5,-1234.5\n",
        'x\n"[1, 2.5, 3]"\n"[4, 5, -1234.5]"\n',
    ],
)
def test_csv_as_people_save_it(read, text):
    assert values(read("in.csv", text, X)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", '{"x": [[1, 2.5, 3]]}\n\n{"x": [[4, 5, -1234.5]]}\n'),
        ("in.jsonl", '\ufeff{"id": 1, "x": [1, 2.5, 3]}\r\n{"x": [4, 5, -1234.5], "id": 2}'),
        ("in.jsonl", "[1, 2.5, 3]\n[4, 5, -1234.5]\n"),
        ("in.jsonl", '[\n{"x": [1, 2.5, 3]},\n{"x": [4, 5, -1234.5]}\n]'),
        ("in.json", '{"x": [1, 2.5, 3]}\n{"x": [4, 5, -1234.5]}\n'),
        ("in.json", '[{"x": [[1, 2.5, 3]]},\n {"x": [[4, 5, -1234.5]]}]'),
        ("in.json", '[{"a": 1, "b": 2.5, "c": 3}, {"c": -1234.5, "b": 5, "a": 4}]'),
        ("in.json", '{"x": [[1, 2.5, 3], [4, 5, -1234.5]]}'),
        ("in", '{"x": [1, 2.5, 3]}\n{"x": [4, 5, -1234.5]}\n'),
    ],
)
def test_json_as_people_save_it(read, name, text):
    assert values(read(name, text, X)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "a,b,c\n1,2,3\n4,5\n", "line 3: the table has 3 columns, and this row 2"),
        ("in.csv", "a,b,c\n1,2,3\n4,5,6\n4,5O,6\n", "line 4: column 'b': '5O' is not a number"),
        ("in.csv", "a;b;c\n1;2;1.234\n", "'1.234' could be 1.234 or 1234"),
        ("in.csv", "a,b\n1,2\n", "a row has 2 values for it"),
        ("in.csv", "a,b,c\n1,2,3\n".encode("utf-16"), "not UTF-8 text"),
        ("in.csv", "a,b,c\n1,2,3\n".encode("utf-16-le"), "not UTF-8 text"),
        ("in.csv", "é,b,c\n1,2,3\n".encode("cp1252"), "not UTF-8 text"),
        ("in.csv", "a,b,c\n", "a header and no rows"),
        ("in.csv", "\n\n", "holds no inputs"),
        ("in.xlsx", "PK", ".xlsx files are not read"),
        ("in.jsonl", '{"x": [1, 2, 3]}\n{"x": [1, 2', "line 2: not valid JSON"),
        ("in.jsonl", '{"x": [1, 2, 3]}\n{"z": [1, 2, 3]}', "line 2: it lacks 'x'"),
        ("in.jsonl", '{"x": [1, 2, 3]}\n{"x": [1, 2]}', "line 2: .*does not fit"),
        ("in.jsonl", '{"xx": [1, 2, 3]}', "no input 'xx'"),
        ("missing.csv", None, "missing.csv: No such file"),
    ],
)
def test_a_fault_is_named_with_its_line(read, name, content, message):
    with pytest.raises(InputError, match=message):
        list(read(name, content, X))


def test_columns_are_matched_to_inputs_by_name(read):
    inputs = tensor("age", ["n", 1]), tensor("town", ["n", 1], object)
    samples = read("in.csv", "Town,note,age\nOslo,a,31\n007,b,\n", *inputs)
    assert values(samples, "town") == [[["Oslo"]], [["007"]]]
    np.testing.assert_equal(values(samples, "age"), [[[31]], [[np.nan]]])
    assert [sample.label for sample in samples] == ["line 2", "line 3"]
    assert samples.description == (
        "Read 2 samples from in.csv: columns matched to inputs by name; column 'note' left out."
    )


def test_each_sample_has_its_own_shapes_and_is_completed_to_match(read):
    inputs = [tensor(name, ["b", "t"], np.int64) for name in ("input_ids", "attention_mask")]
    samples = read("in.jsonl", '{"input_ids": [7, 8, 9]}\n{"input_ids": [[5]]}', *inputs)
    assert values(samples, "attention_mask") == [[[1, 1, 1]], [[1]]]


@pytest.mark.parametrize("form", ["npz", "pb"])
def test_a_folder_holds_a_sample_in_each_file_or_data_set(read, tmp_path, form):
    (folder := tmp_path / "data").mkdir()
    for length in (10, 2, 1):
        x = np.ones((1, length), "f")
        if form == "npz":
            np.savez(folder / f"{length}.npz", x=x)
        else:
            (inner := folder / f"test_data_set_{length}").mkdir()
            (inner / "input_0.pb").write_bytes(numpy_helper.from_array(x).SerializeToString())
    samples = read("data", None, tensor("x", [1, "length"]))
    assert [sample.feeds["x"].size for sample in samples] == [1, 2, 10]


def test_samples_are_spread_through_the_set(read):
    samples = read("in.csv", "".join(f"{index},0,0\n" for index in range(10)), X)
    assert [sample.label for sample in samples.spread(3)] == ["line 1", "line 5", "line 8"]
    assert len(samples) == len(list(samples.spread(99))) == 10


def test_a_large_set_is_never_held(read, tmp_path):
    line = json.dumps({"x": [0.123456] * 1000}) + "\n"
    samples = read("in.jsonl", line * 100, tensor("x", ["batch", 1000]))
    tracemalloc.start()
    assert sum(1 for _ in samples) == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(line) * 30
