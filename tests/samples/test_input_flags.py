import numpy as np
import pytest

from graphs import tensor, unary
from ortkit.errors import InputError


@pytest.mark.parametrize(
    "text", ["2x3x8x8", "2,3,8,8", "[2, 3, 8, 8]", "(2,3,8,8,)", " 2 X 3 x 8 x 8", "2 3 8 8"]
)
@pytest.mark.parametrize("name", ["input:0", "a/b.c", "odd=name"])
def test_shapes_as_people_type_them(workload, accepting, name, text):
    found = workload(accepting(tensor(name, [None] * 4)), shapes=[f"{name}={text}"])
    assert (found.feeds()[name].shape, found.items) == ((2, 3, 8, 8), 2)


def test_a_lone_inputs_name_can_be_left_out(workload):
    assert workload(unary("Relu"), shapes=["5x4"]).items == 5


def test_a_mask_and_every_batch_follow_a_size_that_was_set(workload, accepting):
    proto = accepting(*(tensor(name, [None, None], np.int64) for name in ("ids", "mask", "other")))
    feeds = workload(proto, shapes=["ids=2x9"]).feeds()
    assert [value.shape for value in feeds.values()] == [(2, 9), (2, 9), (2, 64)]


def test_a_batch_that_was_set_can_still_be_varied(workload, encoder):
    found = workload(encoder, dims=["batch=4", "sequence=9"])
    assert (found.items, found.guesses) == (4, ())
    assert found.feeds(8)["ids"].shape == (8, 9)


def test_values_fill_an_input_or_make_its_row(workload, encoder):
    found = workload(encoder, values=["scales=0.6, 1,0.8", "mask=0", "ids=4,5,6"], dims=["batch=2"])
    feeds = found.feeds()
    assert feeds["scales"].tolist() == pytest.approx([0.6, 1, 0.8])
    assert feeds["mask"].tolist() == [[0, 0, 0]] * 2
    assert feeds["ids"].tolist() == [[4, 5, 6]] * 2
    assert feeds["lengths"].tolist() == [3, 3]
    assert found.notes[0].source == "from --value"


@pytest.mark.parametrize(
    ("dtype", "text", "expected"),
    [
        (object, "[CLS] one, two", ["[CLS] one, two"]),
        (object, '["a", "b"]', ["a", "b"]),
        (bool, "True,false", [True, False]),
        (np.uint64, "18446744073709551615,1", [2**64 - 1, 1]),
        (np.int64, "1e3", [1000]),
    ],
)
def test_values_of_each_type(workload, dtype, text, expected):
    found = workload(unary("Identity", ["batch"], dtype), values=[f"x={text}"])
    assert found.feeds()["x"].tolist() == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dims": ["sequense=8"]}, "no free dim 'sequense'. Did you mean 'sequence'"),
        ({"shapes": ["idz=1x8"]}, "no input 'idz'. Did you mean 'ids'"),
        ({"values": ["scale=1"]}, "no input 'scale'. Did you mean 'scales'"),
        ({"dims": ["sequence"]}, "Write --dim NAME=N"),
        ({"dims": ["sequence=0"]}, "1 or more, not 0"),
        ({"dims": ["sequence=-4"]}, "1 or more, not -4"),
        ({"dims": ["sequence=1.5"]}, "whole number"),
        ({"dims": ["sequence=4", "sequence=5"]}, "given twice"),
        ({"dims": [f"batch={10**25}"]}, "the limit is"),
        ({"dims": ["sequence=101"]}, "positions for 100 tokens. Try --dim sequence=100"),
        ({"shapes": ["ids=0x8"]}, "1 or more, not 0"),
        ({"shapes": ["ids=1xx8"]}, "whole number"),
        ({"shapes": ["ids="]}, "shape is missing"),
        ({"shapes": ["ids=1x2x3"]}, r"takes \[batch, sequence\]"),
        ({"shapes": ["scales=4"]}, r"takes \[3\]"),
        ({"shapes": ["ids=1x8"], "dims": ["sequence=9"]}, "--shape ids makes 'sequence' 8, but"),
        ({"values": ["scales=1,2"]}, r"takes \[3\]"),
        ({"values": ["scales=fast"]}, "'fast' is not a number"),
        ({"values": ["scales=1e40"]}, "does not fit the input's float32"),
        ({"values": ["ids=1.5"]}, "does not fit the input's int64"),
        ({"values": ["lengths=3000000000"]}, "does not fit the input's int32"),
        ({"values": ["ids=50"]}, "Give 'ids' values from 0 to 49"),
        ({"values": ["ids=1,2,3"], "dims": ["sequence=2"]}, "3 values do not fill"),
        ({"seed": -1}, "--seed must be 0 or more"),
    ],
)
def test_bad_flags_name_the_cause(workload, encoder, flags, message):
    with pytest.raises(InputError, match=message):
        workload(encoder, **flags)
