import os
import sys
import tempfile

import pytest

import isolation
from ortkit._util.files import replacing, write_atomically
from ortkit._util.scratch import working_folder

HOLDER = """
import pathlib, time
from ortkit._util.files import replacing
from ortkit._util.scratch import working_folder
with working_folder() as folder, replacing(pathlib.Path({target!r})) as file:
    (folder / "copy").write_bytes(b"weights")
    file.write(b"half")
    print("holding", flush=True)
    time.sleep(120)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_what_a_killed_process_left_goes_and_what_a_live_one_holds_stays(tmp_path, temporary):
    (out := tmp_path / "out").mkdir()
    (temporary / ".ortkit-notes.tmp").write_text("the user's own")

    def left_after_another_run():
        with working_folder():
            write_atomically(out / "result", b"whole")
        return sorted(path.name for path in tmp_path.glob("*/**/*"))

    child = isolation.start(HOLDER.format(target=str(out / "result")), prelude="")
    try:
        assert child.stdout.readline() == "holding\n"
        assert "copy" in left_after_another_run()
        assert len(list(out.glob("*.tmp"))) == 1
    finally:
        child.kill()
        child.communicate()
    assert left_after_another_run() == [".ortkit-notes.tmp", "result"]


def test_folders_of_one_process_leave_each_other_alone(temporary):
    with working_folder() as outer:
        with working_folder() as inner:
            assert outer.is_dir()
            assert not any(inner.iterdir())
        assert os.name != "posix" or outer.stat().st_mode & 0o077 == 0
    assert not any(temporary.iterdir())


def test_a_failed_write_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyError), replacing(path):
        raise KeyError
    with pytest.raises(FileNotFoundError):
        write_atomically(tmp_path / "absent" / "file", b"new")
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("file", b"old")]


@pytest.mark.skipif(sys.platform == "win32", reason="there are no such signals")
@pytest.mark.parametrize(
    ("name", "handler", "status"),
    [("SIGHUP", "SIG_DFL", 130), ("SIGTERM", "SIG_DFL", 130), ("SIGHUP", "SIG_IGN", 0)],
)
def test_a_command_that_is_stopped_while_it_writes_cleans_up(tmp_path, name, handler, status):
    child = isolation.start(
        f"""
        import os, signal, sys
        from ortkit.cli import main
        signal.signal(signal.{name}, signal.{handler})
        os.fsync = lambda file: signal.raise_signal(signal.{name})
        flags = ["--scenario", "single", "--iterations", "2", "--provider", "cpu"]
        sys.exit(main(["bench", "--demo", *flags, "--output", {str(tmp_path / "report.json")!r}]))
        """,
        prelude="",
    )
    _, errors = isolation.finish(child)
    assert child.returncode == status, errors
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"] * (status == 0)
