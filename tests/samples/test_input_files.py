import json

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from graphs import tensor, unary
from ortkit.errors import InputError

IDS = np.array([[1, 2, 3], [4, 5, 6]])


def as_npz(folder):
    np.savez_compressed(folder / "in.npz", ids=IDS.astype(">i2"))
    return folder / "in.npz"


def as_npy_folder(folder):
    np.save(folder / "ids.npy", np.asfortranarray(IDS))
    (folder / "._ids.npy").write_bytes(b"left by a Mac")
    return folder


def as_test_data(folder):
    (folder / "test_data_set_0").mkdir()
    for name in ("input_0.pb", "output_0.pb"):
        data = numpy_helper.from_array(IDS).SerializeToString()
        (folder / "test_data_set_0" / name).write_bytes(data)
    return folder


def as_json(encoding):
    def write(folder):
        text = json.dumps({"ids": IDS.astype(float).tolist()}, indent=1)
        (folder / "in.json").write_text(text, encoding, newline="\r\n")
        return folder / "in.json"

    return write


@pytest.mark.parametrize(
    "write", [as_npz, as_npy_folder, as_test_data, as_json("utf-8-sig"), as_json("utf-16")]
)
def test_given_inputs_are_used_and_the_rest_made_to_match(workload, encoder, tmp_path, write):
    found = workload(encoder, path=write(tmp_path))
    feeds = found.feeds()
    assert (feeds["ids"].tolist(), feeds["ids"].dtype) == (IDS.tolist(), np.int64)
    assert feeds["mask"].shape == (2, 3)
    assert feeds["lengths"].tolist() == [3, 3]
    assert (found.items, found.generated) == (2, False)
    assert found.feeds(3)["ids"].tolist() == IDS[[0, 1, 0]].tolist()


def test_a_file_name_may_stand_in_for_an_awkward_input_name(workload, accepting, tmp_path):
    np.save(tmp_path / "scope_x_0.npy", np.ones(4))
    found = workload(accepting(tensor("scope/x:0", ["n", 4])), path=tmp_path)
    assert found.feeds()["scope/x:0"].tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("dtype", ["f", ml_dtypes.bfloat16, np.uint8, bool, object])
@pytest.mark.parametrize(("name", "shape"), [("file", ["n", 4]), ("a/b:0", [])])
def test_saved_inputs_read_back(workload, accepting, tmp_path, name, shape, dtype):
    proto = accepting(tensor(name, shape, dtype))
    found = workload(proto, seed=3)
    found.save(tmp_path / "saved")
    again = workload(proto, path=tmp_path / "saved").feeds()[name]
    assert again.dtype == dtype
    assert np.array_equal(again, found.feeds()[name])


def test_saving_into_a_missing_folder_is_an_input_error(workload, encoder, tmp_path):
    with pytest.raises(InputError, match="--save-inputs: cannot write"):
        workload(encoder).save(tmp_path / "missing" / "in.npz")


def test_objects_are_never_unpickled(workload, encoder, tmp_path):
    np.savez(tmp_path / "in.npz", ids=IDS.astype(object))
    with pytest.raises(InputError, match="pickled objects, which are never loaded"):
        workload(encoder, path=tmp_path / "in.npz")


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 256], np.uint8),
        ([-1, 1], np.uint64),
        ([2.0**63], np.int64),
        ([np.nan], np.int32),
        ([0.5], np.int64),
        ([2], bool),
        ([70000], np.float16),
        ([1j], np.float32),
        (["1"], np.float32),
        ([1], object),
    ],
)
def test_values_that_do_not_fit_are_refused(workload, tmp_path, values, dtype):
    np.save(tmp_path / "any.npy", values)
    with pytest.raises(InputError, match=r"does not fit|the input takes"):
        workload(unary("Identity", ["n"], dtype), path=tmp_path / "any.npy")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.json", None, "No such file|cannot find|not found"),
        ("in.json", b"", "not valid JSON"),
        ("in.json", b"{}", "holds no inputs"),
        ("in.json", b'{"ids": []}', "1 or more, not 0"),
        ("in.json", b"[1, 2]", "must be an object"),
        ("in.json", b'{"idz": [[1]]}', "Did you mean 'ids'"),
        ("in.json", b'{"ids": [[1]], "ids": [[2]]}', "given twice"),
        ("in.json", b'{"ids": [[1, 2], [3]]}', "rows differ in length"),
        ("in.json", b'{"ids": [[1, null]]}', "None is not one"),
        ("in.json", b'{"ids": [[1, "2"]]}', "'2' is not one"),
        ("in.json", b'{"ids": [[1, NaN]]}', "does not fit"),
        ("in.json", b'{"ids": [[1, 2]], "mask": [[1]]}', "Make them agree"),
        ("in.npz", b"PK\x03\x04 cut short", "not a zip file"),
        ("ids.npy", b"\x93NUMPY", "not a whole .npy array"),
        ("input_0.pb", b"\xff\xff", "--inputs"),
    ],
)
def test_bad_files_name_the_cause(workload, encoder, tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        workload(encoder, path=tmp_path / name)
