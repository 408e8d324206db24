"""from_pointer on DirectML: a caller's ID3D12Resource, and the runtime's allocation handles."""

import gc

import numpy as np
import pytest

import direct3d
import graphs
import ortkit
from direct3d import Resource

pytestmark = pytest.mark.directml

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def device(engine):
    return engine.device("directml")


@pytest.fixture
def session(engine):
    return engine.session(graphs.double(), provider="directml")


def wrap(device, address, shape=X.shape, dtype=np.float32, **keywords):
    return device.from_pointer(address, shape, dtype, **keywords)


def test_a_session_works_in_the_callers_own_resources(device, session):
    shape = (50_000, 4)
    source, target = (Resource(device, 800_000, heap=direct3d.SHARED_HEAP) for _ in range(2))
    x, y = (wrap(device, resource.address, shape) for resource in (source, target))
    binding = session.bind({"x": x}, out={"y": y})
    for value in range(1, 6):
        source.mapped(shape)[...] = value
        binding.run()
        # Read past the runtime's queue, so the run must be complete and not merely submitted.
        assert (target.mapped(shape) == 2 * value).all()


def test_a_copy_is_complete_when_it_returns(device):
    resource = Resource(device, X.nbytes, heap=direct3d.SHARED_HEAP)
    tensor = wrap(device, resource.address)
    for source in (X, device.from_host(-X)):
        tensor.copy_from(source)
        np.testing.assert_array_equal(resource.mapped(X.shape), np.asarray(source))


def test_a_resource_is_held_while_used_and_then_released(device, session):
    resource = Resource(device, 256)
    tensor = wrap(device, resource.address)
    tensor.copy_from(X)
    binding = session.bind({"x": tensor})
    binding.run()
    tensor.close()
    assert resource.references() > 1
    binding.close()
    gc.collect()
    session.run({"x": X})  # the runtime lets go of what finished work used at the end of a run
    assert resource.references() == 1


def test_the_caller_may_release_its_own_reference(device, session):
    resource = Resource(device, 256)
    tensor = wrap(device, resource.address)
    assert resource.release() == 1
    tensor.copy_from(X)
    np.testing.assert_array_equal(session.run({"x": tensor})["y"], 2 * X)


def test_two_imports_of_one_resource_overlap(device, session):
    resource = Resource(device, 256)
    x, y = wrap(device, resource.address), wrap(device, resource.address, kind="resource")
    with pytest.raises(ortkit.TensorError, match="overlaps"):
        session.bind({"x": x}, out={"y": y})


@pytest.mark.parametrize(
    ("width", "shape", "dtype", "needed"), [(28, (2, 4), np.float32, 32), (5, (5,), np.uint8, 8)]
)
def test_a_short_resource_is_refused_and_not_kept(device, width, shape, dtype, needed):
    resource = Resource(device, width)
    with pytest.raises(ortkit.TensorError, match=f"needs {needed} bytes.* only {width}"):
        wrap(device, resource.address, shape, dtype)
    gc.collect()
    assert resource.references() == 1


@pytest.mark.parametrize(
    ("flaw", "reason"), [({"texture": True}, "texture"), ({"bindable": False}, "UNORDERED_ACCESS")]
)
def test_a_resource_that_directml_cannot_bind_is_refused(device, flaw, reason):
    resource = Resource(device, 256, **flaw)
    with pytest.raises(ortkit.TensorError, match=reason):
        wrap(device, resource.address)
    assert resource.references() == 1


def test_mixed_up_kinds_are_refused(device):
    tensor = device.from_host(X)
    with pytest.raises(ortkit.TensorError, match="pass kind='allocation'"):
        wrap(device, tensor.data_ptr)
    with pytest.raises(ortkit.TensorError, match="Leave `kind` out"):
        wrap(device, Resource(device, 256).address, kind="allocation")
    with pytest.raises(ortkit.TensorError, match="is not an ID3D12Resource"):
        wrap(device, direct3d.factory())


@pytest.mark.parametrize("kind", [None, "allocation"])
def test_a_host_pointer_is_refused(device, kind):
    for array in (X, np.zeros_like(X)):
        with pytest.raises(ortkit.TensorError, match="use from_host"):
            wrap(device, array.ctypes.data, kind=kind)


def test_a_tensors_handle_is_size_checked_and_held(device):
    tensor = device.from_host(X)
    with pytest.raises(ortkit.TensorError, match=r"needs 48 bytes.* only 32"):
        wrap(device, tensor.data_ptr, (3, 4), kind="allocation")
    flat = wrap(device, tensor.data_ptr, (6,), kind="allocation")
    tensor.close()
    np.testing.assert_array_equal(flat.to_numpy(), X.ravel()[:6])


def test_a_bare_sessions_output_comes_in_by_its_handle(device, session):
    import onnxruntime

    providers = [("DmlExecutionProvider", {"device_id": device.info.device_id})]
    bare = onnxruntime.InferenceSession(graphs.double().SerializeToString(), providers=providers)
    binding = bare.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "dml")
    bare.run_with_iobinding(binding)
    value = binding.get_outputs()[0]
    tensor = wrap(device, value.data_ptr(), owner=(bare, binding, value), kind="allocation")
    del value, binding, bare
    np.testing.assert_array_equal(session.run({"x": tensor})["y"], 4 * X)


def test_an_empty_tensor_needs_no_resource(device):
    assert wrap(device, 0, (0, 4)).to_numpy().shape == (0, 4)
