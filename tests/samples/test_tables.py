"""CSV, workbooks, Parquet, JSON, JSON Lines and folders of arrays, as sets of samples."""

import json
import tracemalloc
from datetime import date
from decimal import Decimal

import numpy as np
import pytest
from onnx import numpy_helper

from graphs import tensor
from ortkit.errors import InputError
from ortkit.samples import InputFlags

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
        "customer_id,a,b,c,Label\n7,1,2.5,3,0\n8,4,5,-1234.5,1\n",
        "Measurements,,\n1,2.5,3\n4,5,-1234.5\n",
        "name,2019,2020,2021\nfirst,1,2.5,3\nsecond,4,5,-1234.5\n",
        "a,b,c\n$1,2.5 €,3\n£4,5,-$1234.5\n",
        'version,a,b,c,label\nv1.2,1,"2,5",3,1.5\nv1.3,4,5,"-1234,5",2.5\n',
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
        ("in.csv", "customerid,a,b\n1,2,3\n", "besides column 'customerid'"),
        ("in.csv", "a,b,label_encoded\n1,2,3\n", "besides column 'label_encoded'"),
        ("in.csv", "a,b,Target Value\n1,2,3\n", "besides column 'Target Value'"),
        ("in.csv", "1,2,5O\n1,2,3\n4,5,6\n", "line 1: column 3: '5O' is not a number"),
        ("in.csv", bytes(range(256)), "it is not text"),
        ("in.csv", "a,b,c\n", "a header and no rows"),
        ("in.csv", "\n\n", "holds no inputs"),
        ("in.ods", "PK", ".ods files are not read"),
        ("in.jsonl", '{"x": [1, 2, 3]}\n{"x": [1, 2', "line 2: not valid JSON"),
        ("in.jsonl", '{"x": [1, 2, 3]}\n{"z": [1, 2, 3]}', "line 2: it lacks 'x'"),
        ("in.jsonl", '{"x": [1, 2, 3]}\n{"x": [1, 2]}', "line 2: .*does not fit"),
        ("in.jsonl", '{"xx": [1, 2, 3]}', "no input 'xx'"),
        ("in.jsonl", '{"a": 1, "b": "$2", "c": 3, "label": 0}', "line 1: key 'b': .* is text"),
        ("missing.csv", None, "missing.csv: No such file"),
    ],
)
def test_a_fault_is_named_with_its_line(read, name, content, message):
    with pytest.raises(InputError, match=message):
        list(read(name, content, X))


@pytest.mark.parametrize(
    "text",
    [
        "rating,a,b,c\naverage,1,2,3\nsum,4,5,6\nTotal,7,8,9\n",
        "0,1,2\n1,2.5,3\n0,1,2\n",
        "0,1,2\n" * 3,
        "1,,\n1,2,3\n4,5,6\n",
        "Ann,1,,\nBob,1,2,3\nCy,4,5,6\n",
    ],
)
def test_no_row_that_fits_is_dropped(read, text):
    assert len(values(read("in.csv", text, X))) == 3


def test_a_likely_total_is_pointed_out(read):
    samples = read("in.csv", "name,a,b,c\nAnn,1,2,3\nTotal,1,2,3\n", X)
    assert "line 3 is read as a sample, though it starts with 'Total'" in samples.description


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("a,b,label\n1,2,0\n", "label"),
        ("id,a,b\n7,1,2\n", "id"),
        ("PassengerId,a,b\n7,1,2\n", "PassengerId"),
        ("x1,x2,y\n1,2,0\n", "y"),
        (",a,b\n0,1,2\n", "a"),
        ("No.,a,b\n7,1,2\n", "No."),
        ("smoker,age,bmi,charges\nyes,19,27.9,16884\n", "smoker"),
        ("share,a,b,churn\n12%,1,2,0\n", "share"),
        ("a,b,weight,quality\n1,2,3 kg,5\n", "weight"),
        ("age,sex,fare,survived\n22,male,7.25,0\n", "sex"),
        ("sex,age,fare,survived\nmale,22,7.25,0\nfemale,38,71.3,1\n", "survived"),
        ("age,ticket class,fare,survived\n22,3,7.25,0\n", "ticket class"),
    ],
)
def test_a_label_or_an_id_never_takes_a_features_place(read, text, named):
    with pytest.raises(InputError, match=f"'{named}'.*--columns"):
        read("in.csv", text, X)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("in.csv", "c,Price (EUR),z,label\n3,1,9,2.5\n", ["price (eur)", "label", "c"]),
        ("in.csv", "z,a,b,c\n9,1,2.5,3\n", ["a:c"]),
        ("in.csv", "9,1,2.5,8,3\n", ["2:3", "5"]),
        ("in.jsonl", '{"z": 9, "c": 3, "b": 2.5, "a": 1}', ["a", "b", "c"]),
        ("in.jsonl", '{"old": [0, 0, 0], "new": [1, 2.5, 3]}', ["new"]),
        ("in.json", '{"old": [0, 0, 0], "new": [1, 2.5, 3]}', ["x=new"]),
    ],
)
def test_columns_are_chosen_by_name_number_or_range(read, name, text, columns):
    assert values(read(name, text, X, flags=InputFlags(columns=columns))) == ROWS[:1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["widht"], "Did you mean 'width'"), (["width", "b"], "2 values"), (["4"], "no such column")],
)
def test_a_wrong_choice_is_refused(read, columns, message):
    with pytest.raises(InputError, match=message):
        read("in.csv", "width,b,c\n1,2,3\n", X, flags=InputFlags(columns=columns))


@pytest.mark.parametrize("name", ["price", "speed"])
def test_a_misnamed_column_does_not_leave_its_input_to_be_generated(read, name):
    inputs = tensor(name, ["n", 1]), tensor("rooms", ["n", 1], np.int64)
    inputs += (tensor("city", ["n", 1], object),)
    text = "in EUR,rooms,city\n1.5,3,Lyon\n"
    with pytest.raises(InputError, match=f'--columns "{name}=in EUR,rooms,city"'):
        read("in.csv", text, *inputs)
    for columns in ([f"{name}=in EUR", "rooms", "city"], ["city", "in EUR", "rooms"]):
        samples = read("in.csv", text, *inputs, flags=InputFlags(columns=columns))
        assert values(samples, name) == [[[1.5]]]
    samples = read("in.csv", text, *inputs, flags=InputFlags(values=[f"{name}=7"]))
    assert values(samples, name) == [[[7]]]


def test_whole_numbers_beside_a_name_need_no_tokenizer(read):
    samples = read("in.csv", "name,a,b\nAnn Lee,1,2\n", tensor("x", ["n", 2], np.int64))
    assert values(samples) == [[[1, 2]]]


def test_a_row_of_too_many_columns_is_refused(read):
    with pytest.raises(InputError, match="line 1 is over the limit of 500,000 columns"):
        read("in.csv", "1," * 600_000, X)


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = pytest.importorskip("openpyxl").Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "in.xlsx")

    return save


def test_a_workbook_is_read_as_a_table(read, workbook):
    rows = [["day", "a", "b", "c"], [date(2024, 1, 2), 1, 2.5, 3], [None, 4, "5", -1234.5]]
    workbook(May=[["Measurements"], [], *([None, *row] for row in rows)])
    samples = read("in.xlsx", None, X)
    assert values(samples) == ROWS
    assert [sample.label for sample in samples] == ["row 4", "row 5"]


def test_one_of_several_sheets_is_chosen(read, workbook):
    may = [["a", "b", "c"], [1, 2.5, 3]]
    workbook(Notes=[["Read me"]], May=may)
    assert values(read("in.xlsx", None, X)) == ROWS[:1]
    workbook(April=[[7, 8, 9]], May=may)
    with pytest.raises(InputError, match=r"'April', 'May'.*--columns"):
        read("in.xlsx", None, X)
    for columns in (["May!"], ["May!a", "b", "c"]):
        assert values(read("in.xlsx", None, X, flags=InputFlags(columns=columns))) == ROWS[:1]


def test_a_formula_with_no_result_is_not_a_missing_value(read, workbook):
    workbook(May=[[1, 2, "=A1+B1"]])
    with pytest.raises(InputError, match="formula in C1 has no saved result"):
        read("in.xlsx", None, X)


@pytest.mark.parametrize(
    "columns",
    [
        {"a": [1, 4], "b": [Decimal("2.5"), Decimal(5)], "c": [3, -1234.5], "label": [0, 1]},
        {"day": [date(2024, 1, 2), None], "x": [[1, 2.5, 3], [4, 5, -1234.5]]},
        {"0": [1, 4], "1": [2.5, 5], "2": [3, -1234.5], "__index_level_0__": [7, 8]},
    ],
)
def test_parquet_is_read_as_a_table(read, tmp_path, columns):
    table = pytest.importorskip("pyarrow").table(columns)
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(table, tmp_path / "in.parquet", row_group_size=1)
    assert values(read("in.parquet", None, X)) == ROWS


@pytest.mark.parametrize(("name", "module"), [("in.xlsx", "openpyxl"), ("in.parquet", "pyarrow")])
def test_a_damaged_file_is_named(read, name, module):
    pytest.importorskip(module)
    with pytest.raises(InputError, match=name):
        read(name, "a,b,c\n1,2,3\n", X)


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
