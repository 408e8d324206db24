"""DLPack with the real libraries. They are large, so only CI installs them."""

import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
import routes

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    return pytest.importorskip("jax.numpy")


@pytest.mark.parametrize("name", ["float32", "int64", "bool", "bfloat16", "float8_e4m3fn"])
def test_torch_both_ways(cpu, torch, name):
    source = torch.from_numpy(X).to(getattr(torch, name))
    expected = source.float().numpy().copy()
    for wrap in (lambda t: t, torch.utils.dlpack.to_dlpack):
        tensor = cpu.from_dlpack(wrap(source), copy=False)
        back = torch.from_dlpack(tensor)
        assert tensor.data_ptr == back.data_ptr() == source.data_ptr()
        assert (tensor.dtype.name, back.dtype) == (name, source.dtype)
        assert_array_equal(tensor.view().astype(np.float32), expected)


def test_torch_packed_float4(cpu, torch):
    source = torch.tensor([0x42, 0x06], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tensor = cpu.from_dlpack(source, copy=False)
    assert (tensor.dtype, tensor.data_ptr) == (ml_dtypes.float4_e2m1fn, source.data_ptr())
    assert tensor.to_numpy().astype(float).tolist() == [1, 2, 4, 0]


@pytest.mark.parametrize("route", routes.UNBOUND)
def test_torch_lazy_negation_keeps_its_sign(engine, cpu, torch, route):
    negated = torch._neg_view(torch.from_numpy(X))
    session = engine.session(graphs.double())
    assert_array_equal(route(session, {"x": negated})["y"], -2 * X)
    assert_array_equal(cpu.from_dlpack(negated).view(), -X)
    assert_array_equal(cpu.from_host(negated).view(), -X)
    with pytest.raises(ortkit.TensorError, match="lazily negated"):
        session.bind({"x": negated})


def test_torch_tensors_can_be_bound(engine, torch):
    x, y = torch.ones(2, 4), torch.empty(2, 4)
    binding = engine.session(graphs.double()).bind({"x": x}, out={"y": y})
    for _ in range(2):
        x += 1
        binding.run()
        assert torch.equal(y, 2 * x)


MOVES = {
    "shared": lambda x: x.share_memory_(),
    "grown": lambda x: x.resize_(64, 4),
    "shrunk": lambda x: x.resize_(1, 4),
    "emptied": lambda x: x.untyped_storage().resize_(0),
    "replaced": lambda x: x.set_(x.clone()),
    "transposed": lambda x: x.t_(),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("moved", ["x", "y"])
@pytest.mark.parametrize("imported", [False, True])
def test_a_binding_refuses_a_torch_tensor_that_has_moved(engine, cpu, torch, move, moved, imported):
    tensors = {"x": torch.ones(2, 4), "y": torch.empty(2, 4)}
    x, y = (cpu.from_dlpack(each) if imported else each for each in tensors.values())
    binding = engine.session(graphs.double(), provider="cpu").bind({"x": x}, out={"y": y})
    binding.run()
    binding.run()
    move(tensors[moved])
    with pytest.raises(ortkit.TensorError, match=f"'{moved}' borrows .* moved or resized"):
        binding.run()


def test_what_borrows_from_torch_notices_a_move_and_copies_do_not(engine, cpu, torch):
    x, session = torch.ones(4, 4), engine.session(graphs.double(), provider="cpu")
    whole = cpu.from_dlpack(x)
    borrowers = [
        whole,
        cpu.from_host(x[2:]),
        cpu.from_host(x.numpy()[2:]),
        cpu.from_host(whole),
        cpu.from_pointer(x.data_ptr(), (1, 4), np.float32, x),
        cpu.from_pointer(x.data_ptr(), (1, 4), np.float32, whole),
    ]
    copies = [cpu.from_dlpack(x, copy=True), cpu.from_host(x.T), cpu.from_dlpack(whole, copy=True)]
    binding = session.bind({"x": x.numpy()})
    x.share_memory_()
    for use in (binding.run, *(each.to_numpy for each in borrowers)):
        with pytest.raises(ortkit.TensorError, match="moved or resized"):
            use()
    with pytest.raises(ortkit.TensorError, match="moved or resized"):
        session.run({"x": whole})
    assert [each.to_numpy().sum() for each in copies] == [16] * 3


def test_torch_refusals_come_as_input_errors(engine, torch):
    with pytest.raises(ortkit.InputError, match=r"Input 'x'.*detach"):
        engine.session(graphs.double()).run({"x": torch.ones(2, 4, requires_grad=True)})


@pytest.mark.parametrize("name", ["float32", "int32", "bool", "bfloat16"])
def test_jax_both_ways(cpu, jnp, name):
    source = jnp.asarray(X).astype(name)
    tensor = cpu.from_dlpack(source, copy=False)
    back = jnp.from_dlpack(tensor)
    assert tensor.data_ptr == back.unsafe_buffer_pointer() == source.unsafe_buffer_pointer()
    assert back.dtype == tensor.dtype == source.dtype

    ours = cpu.empty(X.shape, name)
    ours.copy_from(source)
    address, theirs = ours.data_ptr, jnp.from_dlpack(ours)
    ours.close()
    gc.collect()
    assert theirs.unsafe_buffer_pointer() == address
    assert (theirs == source).all()


def test_jax_arrays_are_fed_but_never_written(engine, cpu, jnp):
    session = engine.session(graphs.double())
    assert_array_equal(routes.bind(session, {"x": jnp.asarray(X)})["y"], 2 * X)
    with pytest.raises(ortkit.TensorError, match="read-only"):
        session.bind({"x": X}, out={"y": jnp.zeros((2, 4))})
    for tensor in (cpu.from_host(jnp.zeros((2, 4))), cpu.from_dlpack(jnp.zeros((2, 4)))):
        assert not np.from_dlpack(tensor).flags.writeable
        with pytest.raises(ortkit.TensorError, match="read-only"):
            tensor.copy_from(X)


def test_pyarrow(engine, cpu):
    pa = pytest.importorskip("pyarrow")
    source = pa.array([1, 2, 3, 4], pa.float32())[1:]
    tensor = cpu.from_dlpack(source, copy=False)
    assert tensor.data_ptr == source.buffers()[1].address + 4
    session = engine.session(graphs.double(["n"]))
    assert session.run({"x": source})["y"].tolist() == [4, 6, 8]
    with pytest.raises(ortkit.InputError, match="null"):
        session.run({"x": pa.array([1, None], pa.float32())})
