import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
from ortkit import plugin
from ortkit.memory import capsule
from producers import Legacy, Modern, handmade, read_only, unaligned

VERSIONED = b"dltensor_versioned"
needs_versioned = pytest.mark.skipif(
    not capsule.CAN_MAKE_VERSIONED, reason="numpy makes DLPack 1.x capsules from 2.1"
)


@pytest.fixture
def x():
    return np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("wrap", [np.asarray, Legacy, Modern, np.ndarray.__dlpack__])
def test_zero_copy_both_ways(cpu, x, wrap, dtype):
    x = x.astype(dtype)
    tensor = cpu.from_dlpack(wrap(x), copy=False)
    back = np.from_dlpack(tensor)
    assert tensor.data_ptr == back.ctypes.data == x.ctypes.data
    assert (back.dtype, back.shape) == (x.dtype, x.shape)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e8m0fnu", "int4", "uint2"])
def test_dtypes_beyond_numpy_keep_their_type(cpu, name):
    source = cpu.from_host(np.float32([1, 2, 1]).astype(getattr(ml_dtypes, name)))
    tensor = cpu.from_dlpack(source.__dlpack__(max_version=(1, 1)))
    assert (tensor.data_ptr, tensor.dtype) == (source.data_ptr, source.dtype)
    assert tensor.to_numpy().astype(np.float32).tolist() == [1, 2, 1]


@pytest.mark.parametrize("change", [lambda x: x.T, lambda x: x[:, ::-2], lambda x: Legacy(x.T)])
def test_other_layouts_are_copied_or_refused(cpu, x, change):
    assert_array_equal(cpu.from_dlpack(change(x)).view(), np.from_dlpack(change(x)))
    with pytest.raises(ortkit.TensorError, match="not C-contiguous"):
        cpu.from_dlpack(change(x), copy=False)


@pytest.mark.parametrize("change", [lambda x: x.astype(">f4"), unaligned])
def test_what_numpy_will_not_export_is_converted(cpu, x, change):
    assert_array_equal(cpu.from_dlpack(change(x)).view(), x)
    with pytest.raises(ortkit.TensorError, match="without a copy"):
        cpu.from_dlpack(change(x), copy=False)


def test_copy_true_always_copies(cpu, x):
    for source in (x, Legacy(x), cpu.from_host(x)):
        tensor = cpu.from_dlpack(source, copy=True)
        assert tensor.data_ptr != x.ctypes.data
        assert_array_equal(tensor.view(), x)
    assert cpu.from_dlpack(cpu.from_host(x).__dlpack__(copy=True)).data_ptr != x.ctypes.data


@needs_versioned
def test_read_only_memory_leaves_flagged(cpu, x):
    tensor = cpu.from_dlpack(Modern(read_only(x)), copy=False)
    back = np.from_dlpack(tensor)
    assert (back.ctypes.data, back.flags.writeable) == (x.ctypes.data, False)


def test_read_only_memory_reaches_a_legacy_consumer_as_a_copy(cpu, x):
    tensor = cpu.from_dlpack(read_only(x), copy=False)
    assert tensor.data_ptr == x.ctypes.data
    back = cpu.from_dlpack(tensor.__dlpack__())
    assert back.data_ptr != x.ctypes.data
    assert_array_equal(back.view(), x)
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)


@pytest.mark.parametrize("name", [b"dltensor", VERSIONED])
def test_byte_offset_is_honoured_and_the_deleter_called_once_at_the_end(cpu, x, name):
    calls = []
    tensor = cpu.from_dlpack(handmade(x, (3,), name=name, byte_offset=12, deleter=calls.append))
    view = tensor.view()
    tensor.close()
    assert (view.tolist(), calls) == ([3, 4, 5], [])
    del view
    assert len(calls) == 1


def test_padded_sub_byte_elements_are_packed(cpu):
    padded = handmade(np.uint8([1, 2, 3]), (3,), name=VERSIONED, flags=4, code=1, bits=4)
    assert cpu.from_dlpack(padded).to_numpy().astype(int).tolist() == [1, 2, 3]


def test_an_empty_tensor_may_have_no_data(cpu, x):
    tensor = cpu.from_dlpack(handmade(x, (0, 3), data=None))
    assert np.from_dlpack(tensor).shape == tensor.to_numpy().shape == (0, 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": b"something_else"}, "does not hold a DLPack tensor"),
        ({"name": b"used_dltensor"}, "already consumed"),
        ({"name": VERSIONED, "major": 2}, r"DLPack 2\.x"),
        ({"device_type": 2}, "on another device"),
        ({"device_type": 13}, "on another device"),
        ({"code": 5, "bits": 64}, "no tensors of this DLPack type"),
        ({"lanes": 4}, "4 lanes"),
        ({"ndim": -1}, "malformed"),
        ({"data": None}, "NULL"),
    ],
)
def test_capsules_that_cannot_be_read(cpu, x, fields, message):
    with pytest.raises(ortkit.TensorError, match=message):
        cpu.from_dlpack(handmade(x, (2, 3), **fields))


def test_a_producer_that_lies_about_its_device_is_caught(cpu, x):
    class Liar(Legacy):
        def __dlpack__(self):
            return handmade(x, (6,), device_type=2)

    with pytest.raises(ortkit.TensorError, match="on another device"):
        cpu.from_dlpack(Liar(x))
    with pytest.raises(ortkit.TensorError, match="not a DLPack producer"):
        cpu.from_dlpack([1.0])


def test_a_capsule_that_is_never_consumed_lets_go(cpu):
    source = np.ones(3)
    alive, exported = weakref.ref(source), cpu.from_host(source).__dlpack__(max_version=(1, 0))
    del source
    assert alive() is not None
    del exported
    assert alive() is None


def test_export_arguments_are_checked(cpu, x):
    tensor = cpu.from_host(x)
    assert tensor.__dlpack_device__() == (1, 0)
    assert (
        cpu.from_dlpack(tensor.__dlpack__(dl_device=(1, 0), copy=False)).data_ptr == x.ctypes.data
    )
    for arguments in ({"stream": 1}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**arguments)
    with pytest.raises(BufferError, match="no strings"):
        cpu.from_host(["a"]).__dlpack__()


class Copying(Legacy):
    """Exports a copy, and says so, whatever it is asked."""

    def __dlpack__(self, **keywords):
        return handmade(self._array.copy(), self._array.shape, name=VERSIONED, flags=2)


class CopyingWithoutTheKeyword(Copying):
    def __dlpack__(self, stream=None, max_version=None):
        return super().__dlpack__()


class CopyingUnlessForbidden(Legacy):
    """Its capsules are legacy ones, which have no flag."""

    def __dlpack__(self, *, copy=None, **keywords):
        if copy is False:
            raise BufferError("it is compressed")
        return self._array.copy().__dlpack__()


@pytest.mark.parametrize(
    "wrap",
    [Copying, CopyingWithoutTheKeyword, CopyingUnlessForbidden, lambda x: Copying(x).__dlpack__()],
)
def test_a_producers_copy_is_refused_wherever_a_copy_is(engine, cpu, wrap):
    x = np.ones((2, 4), np.float32)
    session = engine.session(graphs.double(), provider="cpu")
    for route in (
        lambda source: cpu.from_dlpack(source, copy=False),
        lambda source: plugin.take_dlpack(source, copy=False),
        lambda source: plugin.import_host_dlpack(source, copy=False),
        lambda source: session.bind({"x": source}),
        lambda source: session.bind({"x": x.copy()}, {"y": source}),
    ):
        with pytest.raises(ortkit.TensorError, match="without a copy"):
            route(wrap(x))
    assert_array_equal(cpu.from_dlpack(wrap(x)).view(), x)
    assert_array_equal(session.run({"x": wrap(x)})["y"], 2 * x)


def test_a_producer_that_copies_by_default_is_asked_not_to(cpu, x):
    class Cautious(Legacy):
        def __dlpack__(self, *, copy=None, **keywords):
            return (x if copy is False else x.copy()).__dlpack__()

    assert cpu.from_dlpack(Cautious(x), copy=False).data_ptr == x.ctypes.data


def test_a_producer_without_the_copy_keyword_still_gives_its_flags(cpu, x):
    class Early(Legacy):
        def __dlpack__(self, stream=None, max_version=None):
            assert max_version
            return handmade(x, x.shape, name=VERSIONED, flags=1)

    taken = plugin.take_dlpack(Early(x), copy=False)
    assert (taken.address, taken.access) == (x.ctypes.data, "read")
