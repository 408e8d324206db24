"""The cache of fused graphs: its key, damage, rival writers, and folders that cannot be used."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphs
import isolation
import ortkit
from encoders import encoder, tokens
from ortkit import runtime
from ortkit.rewrite import cache as entries
from ortkit.rewrite.fusion import fused, rewriting
from ortkit.session import variants

KEY = "ab" * 32
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")


@pytest.fixture
def rewritten(monkeypatch):
    """Each model that was fused afresh."""
    made, rewrite = [], rewriting.rewrite

    def rewrite_and_note(*arguments):
        made.append(rewrite(*arguments))
        return made[-1]

    monkeypatch.setattr(rewriting, "rewrite", rewrite_and_note)
    return made


def assert_fused_and_right(engine, model):
    session = engine.session(model, fuse=True)
    assert (session.options.fuse, session.unapplied) == (True, {})
    expected = engine.session(model).run(tokens())["hidden"]
    np.testing.assert_allclose(session.run(tokens())["hidden"], expected, atol=2e-5)


def save_with_external_weights(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def test_the_same_content_is_fused_once_and_never_changed(engine, tmp_path, cache, rewritten):
    path = graphs.save(encoder(), tmp_path / "models" / "model.onnx")
    before = path.read_bytes(), path.stat().st_mtime_ns
    for model in (path, path, encoder()):
        assert_fused_and_right(engine, model)
    assert len(rewritten) == len(list(cache.iterdir())) == 1
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert list(path.parent.iterdir()) == [path]


def test_a_hit_does_not_import_onnx(engine, tmp_path):
    path = graphs.save(encoder(), tmp_path / "model.onnx")
    engine.session(path, fuse=True)
    code = f"""
        assert ortkit.Engine().session({str(path)!r}, fuse=True).options.fuse
        assert "onnx" not in sys.modules
    """
    isolation.run_isolated(code, prelude="import sys, ortkit\n")


def test_nothing_to_fuse_is_remembered(engine, monkeypatch):
    first = engine.session(graphs.double(), fuse=True)
    monkeypatch.delattr(rewriting, "rewrite")
    assert engine.session(graphs.double(), fuse=True).unapplied == first.unapplied


@pytest.mark.parametrize("changed", ["runtime", "processor", "recipe"])
def test_another_setting_has_its_own_entry(engine, monkeypatch, cache, changed):
    engine.session(graphs.double(), fuse=True)
    changes = {
        "runtime": (runtime.load(), "__version__", "9.9.9"),
        "processor": (variants, "processor_name", lambda: "another"),
        "recipe": (fused, "RECIPE_VERSION", 0),
    }
    monkeypatch.setattr(*changes[changed])
    engine.session(graphs.double(), fuse=True)
    assert len(list(cache.iterdir())) == 2


def test_changed_external_weights_are_fused_again(engine, tmp_path, cache):
    path = save_with_external_weights(encoder(), tmp_path / "model")
    assert_fused_and_right(engine, path)
    weights = path.with_name("weights")
    halved = np.fromfile(weights, np.float32) / 2
    engine.close()  # Windows keeps mapped files from being written
    halved.tofile(weights)
    assert_fused_and_right(ortkit.Engine(), path)
    assert len(list(cache.iterdir())) == 2


@posix_only
def test_external_weights_behind_links_as_in_a_hub_cache(engine, tmp_path):
    blobs = save_with_external_weights(encoder(), tmp_path / "blobs").parent
    (tmp_path / "snapshot").mkdir()
    for blob in list(blobs.iterdir()):
        (tmp_path / "snapshot" / blob.name).symlink_to(blob.rename(blobs / f"hash-of-{blob.name}"))
    assert_fused_and_right(engine, tmp_path / "snapshot" / "model.onnx")


def test_weights_outside_the_folder_are_not_read(engine, tmp_path, rewritten):
    path = save_with_external_weights(encoder(), tmp_path / "model")
    path.with_name("weights").rename(tmp_path / "ghts")
    path.write_bytes(path.read_bytes().replace(b"weights", b"../ghts"))
    with pytest.raises(ortkit.ModelError):
        engine.session(path, fuse=True)
    assert not rewritten


def test_missing_external_weights_are_explained(engine, tmp_path):
    path = save_with_external_weights(encoder(), tmp_path / "model")
    path.with_name("weights").unlink()
    with pytest.raises(ortkit.ModelError, match="weights"):
        engine.session(path, fuse=True)


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(flip(path.read_bytes(), 32)),
        lambda path: path.write_bytes(flip(path.read_bytes(), -2000)),
        lambda path: path.unlink(),
    ],
    ids=["empty", "truncated", "flipped kind", "flipped weight", "missing"],
)
def test_a_damaged_entry_is_rebuilt(engine, cache, rewritten, damage):
    engine.session(encoder(), fuse=True)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    damage(path)
    assert_fused_and_right(engine, encoder())
    assert (len(rewritten), path.read_bytes()) == (2, whole)


def test_an_entry_under_another_name_is_not_used(cache):
    entries.write(KEY, b"model")
    (cache / KEY).rename(cache / KEY[::-1])
    assert entries.read(KEY[::-1]) is None


def test_threads_may_all_miss_at_once(engine, cache):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(assert_fused_and_right, [engine] * 4, [encoder() for _ in range(4)]))
    assert len(list(cache.iterdir())) == 1


@pytest.mark.slow
def test_processes_may_all_miss_at_once(cache):
    code = """
        import encoders, warnings
        warnings.simplefilter("error")
        for _ in range(3):
            session = engine.session(encoders.encoder(), provider="cpu", fuse=True)
            print(session.options.fuse, session.run(encoders.tokens())["hidden"].sum())
    """
    children = [isolation.start(code) for _ in range(3)]
    (answer,) = {isolation.finish(child) for child in children}
    assert (answer[0].count("True"), answer[1]) == (3, "")
    assert len(list(cache.iterdir())) == 1


def test_a_reader_sees_only_whole_entries_while_processes_write():
    prelude = "from ortkit.rewrite import cache\n"
    code = "for _ in range(30): cache.write({!r}, bytes([{}]) * 500_000)"
    entries.write(KEY, bytes(500_000))
    writers = [isolation.start(code.format(KEY, number), prelude) for number in (1, 2)]
    seen = set()
    while any(writer.poll() is None for writer in writers):
        seen.add(entries.read(KEY))
    assert [isolation.finish(writer) for writer in writers] == [("", "")] * 2
    if sys.platform == "win32":  # where a file cannot be opened while it is replaced
        seen.discard(None)
    assert seen <= {bytes([number]) * 500_000 for number in range(3)}


@pytest.mark.filterwarnings("error")
def test_an_entry_that_a_rival_holds_open_on_windows_costs_no_warning(cache, monkeypatch):
    def refuse(draft, entry):
        raise PermissionError(errno.EACCES, "Access denied", str(draft), None, str(entry))

    monkeypatch.setattr(os, "replace", refuse)
    entries.write(KEY, b"model")
    assert not list(cache.iterdir())


def test_a_killed_writer_leaves_no_entry_and_its_draft_is_cleared(cache):
    code = f"os.fsync = lambda _: os._exit(9); cache.write({KEY!r}, b'model')"
    isolation.finish(isolation.start(code, "import os\nfrom ortkit.rewrite import cache\n"))
    assert any(cache.iterdir())
    assert entries.read(KEY) is None
    entries.write(KEY, b"model")
    assert list(cache.iterdir()) == [cache / KEY]


@pytest.mark.parametrize(("limit", "most"), [("MOST_BYTES", 3500), ("MOST_ENTRIES", 3)])
def test_the_entry_used_longest_ago_makes_room(cache, monkeypatch, limit, most):
    monkeypatch.setattr(entries, limit, most)
    first, second, third, fourth = (digit * 64 for digit in "1234")
    for age, key in enumerate((first, second, third)):
        entries.write(key, bytes(1000))
        os.utime(cache / key, (age, age))
    (cache / "notes.txt").write_bytes(bytes(5000))
    entries.read(first)
    entries.write(fourth, bytes(1000))
    assert {path.name for path in cache.iterdir()} == {first, third, fourth, "notes.txt"}


def test_a_folder_that_cannot_be_made_costs_only_a_warning(engine, cache):
    cache.parent.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match=r"Cannot cache.*ORTKIT_CACHE_DIR"):
        assert_fused_and_right(engine, encoder())


def test_a_full_disk_costs_only_a_warning(engine, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert_fused_and_right(engine, encoder())
    assert not list(cache.iterdir())


@posix_only
def test_the_folder_is_private(cache, monkeypatch):
    cache.mkdir(mode=0o755, parents=True)
    entries.write(KEY, b"model")
    assert cache.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    assert entries.read(KEY) is None
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        entries.write(KEY, b"model")


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("ORTKIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "ortkit" in entries.folder().parts
    assert sys.platform != "linux" or entries.folder() == tmp_path / "ortkit" / "fused"
