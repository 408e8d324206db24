"""A loaded model must not depend on its files."""

import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import ortkit
from isolation import run_isolated
from ortkit._util import mappings
from ortkit.compat import InferenceSession
from ortkit.lazy_model import Model
from ortkit.model.source import ChangedError, locate
from ortkit.runtime import NativeSession
from ortkit.session import loading, weights

LOOKUP = "y = Gather(table, ids)"
IDS = {"ids": np.int64([0, 3999])}
on_linux = pytest.mark.skipif(not mappings.can_list(), reason="needs Linux")


def save(folder, value, *, in_a_branch=False):
    body = LOOKUP
    if in_a_branch:
        branch = "b () => (float[n, 64] z) { z = Gather(table, ids) }"
        other = "b () => (float[n, 64] w) { w = Gather(ones, ids) }"
        body = f"""count = Size(ids)  any = Cast<to = 9>(count)
            y = If(any) <then_branch = {branch}, else_branch = {other}>"""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> g (int64[n] ids) => (float[n, 64] y) {{{body}}}'
    )
    values = np.full((4000, 64), value, np.float32)
    if in_a_branch:
        for each, name in zip(model.graph.node[-1].attribute, ("table", "ones"), strict=True):
            each.g.initializer.append(from_array(values, name))
    else:
        model.graph.initializer.append(from_array(values, "table"))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.data")
    return folder / "model.onnx"


def overwrite(model, value):
    with model.with_name("weights.data").open("r+b") as file:
        file.write(np.full((4000, 64), value, np.float32).tobytes())


@pytest.fixture(params=["as on this system", "as off Linux"])
def system(request, monkeypatch):
    if request.param == "as off Linux":
        monkeypatch.setattr(mappings, "can_list", lambda: False)


@pytest.mark.usefixtures("system")
def test_a_pool_keeps_its_answers_until_it_is_reloaded(tmp_path):
    live, new = save(tmp_path / "live", 1), save(tmp_path / "new", 2)
    with ortkit.Engine().pool(live, provider="cpu", pool_size=2) as pool:
        shutil.copy(new.with_name("weights.data"), live.parent)
        assert (pool.run(IDS)["y"] == 1).all()
        pool.reload(live)
        shutil.rmtree(live.parent)
        assert (pool.run(IDS)["y"] == 2).all()


@pytest.mark.usefixtures("system")
def test_bytes_with_a_folder_of_weights(tmp_path):
    model = save(tmp_path / "a folder", 1)
    entry = {"session.model_external_initializers_file_folder_path": str(model.parent)}
    session = ortkit.Engine().session(model.read_bytes(), provider="cpu", runtime_config=entry)
    overwrite(model, 2)
    assert (session.run(IDS)["y"] == 1).all()


@pytest.mark.usefixtures("system")
@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_link_out_of_the_folder_is_still_refused(tmp_path):
    model = save(tmp_path / "live", 1)
    model.with_name("weights.data").rename(tmp_path / "secret")
    model.with_name("weights.data").symlink_to(tmp_path / "secret")
    with pytest.raises(ortkit.ModelError):
        ortkit.Engine().session(model, provider="cpu")


@on_linux
@pytest.mark.parametrize("in_a_branch", [False, True])
def test_emptying_the_file_does_not_end_the_process(tmp_path, in_a_branch):
    model = save(tmp_path / "live", 1, in_a_branch=in_a_branch)
    run_isolated(f"""
        path, feeds = {str(model)!r}, {{"ids": np.int64([0, 3999])}}
        session = engine.session(path, provider="cpu")
        from ortkit.compat import InferenceSession
        drop_ins = [InferenceSession(path, options=each) for each in (None, ortkit.Options(), None)]
        drop_ins[-1].set_providers(["CPUExecutionProvider"])
        os.truncate({str(model.with_name("weights.data"))!r}, 0)
        assert (session.run(feeds)["y"] == 1).all()
        assert all((each.run(None, feeds)[0] == 1).all() for each in drop_ins)
    """)


@on_linux
def test_other_mappings_of_the_file_are_left_alone(tmp_path):
    model = save(tmp_path / "live", 1)
    mapped = ortkit.Engine().session(model, provider="cpu", map_weights=True)
    view = np.memmap(model.with_name("weights.data"), np.float32, "c")
    owning = ortkit.Engine().session(model, provider="cpu")
    overwrite(model, 2)
    assert (mapped.run(IDS)["y"][0, 0], view[0], owning.run(IDS)["y"][0, 0]) == (2, 2, 1)


@on_linux
def test_threads_may_load_one_model_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "_PART_BYTES", 2**16)
    model, engine, sessions = save(tmp_path / "live", 1), ortkit.Engine(), []

    def load():
        sessions.extend(engine.session(model, provider="cpu", intra_threads=1) for _ in range(5))

    threads = [threading.Thread(target=load) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert str(model.parent) not in Path("/proc/self/maps").read_text()
    assert [session.run(IDS)["y"].sum() for session in sessions] == [128] * 20


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_load_that_leaves_weights_mapped_keeps_other_loads_out(tmp_path, monkeypatch, drop_in):
    """One that ran beside it would copy its mappings while the runtime unmaps them."""
    model, is_free = save(tmp_path / "live", 1), []

    def try_the_lock():
        lock = weights._locks[model.with_name("weights.data").resolve()]
        is_free.append(lock.acquire(blocking=False))

    @contextmanager
    def during_the_load(*_):
        thread = threading.Thread(target=try_the_lock)
        thread.start()
        thread.join()
        yield

    monkeypatch.setattr("ortkit.session.weights.unchanged", during_the_load)
    if drop_in:
        InferenceSession(model, options=ortkit.Options(map_weights=True))
    else:
        ortkit.Engine().session(model, provider="cpu", map_weights=True)
    assert is_free == [False]


@pytest.mark.usefixtures("system")
def test_weights_that_change_during_the_load_are_an_error(tmp_path, monkeypatch):
    model, adopt = save(tmp_path / "live", 1), NativeSession._adopt

    def interrupted(self, session):
        adopt(self, session)
        os.utime(model.with_name("weights.data"), (1, 1))

    engine = ortkit.Engine()
    engine.device("cpu")
    monkeypatch.setattr(NativeSession, "_adopt", interrupted)
    with pytest.raises(ortkit.ModelError, match="changed while it was being read"):
        engine.session(model, provider="cpu")


def test_a_change_during_the_load_does_not_cost_a_model_its_guards():
    original, guarded = locate(b"original"), locate(b"guarded")

    def attempt(form):
        assert form is guarded
        raise ChangedError("changed")

    with pytest.raises(ChangedError):
        loading.open_guarded(attempt, original, guarded)


def test_state_is_found_as_before_once_the_file_has_gone(tmp_path):
    proto = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17]>
        g (float[1, 1, 1] x, float[1, 1, 1] a, float[1, 1, 1] b)
          => (float[1, 1, 1, 1] y, float[1, 1, 1] p, float[1, 1, 1] q)
        <float[1, 4, 1] w = {1, 2, 3, 4}> { y, q, p = LSTM<hidden_size = 1>(x, w, w, , , a, b) }"""
    )
    onnx.save(proto, path := tmp_path / "model.onnx")
    sessions = [ortkit.Engine().session(path, provider="cpu") for _ in range(2)]
    states = [sessions[0].stateful()]
    path.unlink()
    states.append(sessions[1].stateful())
    feeds = {"x": np.ones((1, 1, 1), np.float32)}
    first, second = ([state.run(feeds)["y"].item() for _ in range(3)] for state in states)
    assert first == second
    assert len(set(first)) == 3


def test_a_session_reads_no_small_tensor_from_weights_that_have_changed(tmp_path):
    source = locate(save(tmp_path / "live", 1))
    kept = Model(source)
    assert kept.source is source
    os.utime(source.path.with_name("weights.data"), (1, 1))
    assert kept.source.path is None
