import sys
import zipfile
from importlib import metadata

import pytest

from ortkit.plugin import is_installed
from ortkit.plugin.installed import entry_points

FILES = {
    "first/My_Tool-2.0.dist-info/METADATA": "Name: my-tool\nVersion: 2.0\n",
    "first/My_Tool-2.0.dist-info/entry_points.txt": (
        "[other]\nx = json\n\n[some.group]\n# a comment\n"
        "module=os.path\r\n  dotted name = json : JSONDecoder.decode [extra]\n"
    ),
    "first/silent-1.0.dist-info/METADATA": "Name: silent\nVersion: 1.0\n",
    "second/my.tool-1.0.dist-info/METADATA": "Name: my.tool\nVersion: 1.0\n",
    "second/my.tool-1.0.dist-info/entry_points.txt": "[some.group]\nhidden = json\n",
    "second/editable.egg-info/PKG-INFO": "Name: editable\nVersion: 3\n",
    "second/editable.egg-info/entry_points.txt": "[some.group]\negg = json:loads\n",
    "second/one_file-1.0.egg-info": "Name: one-file\nVersion: 1.0\n",
}


@pytest.mark.parametrize("zipped", [False, True])
def test_it_finds_what_importlib_metadata_finds(tmp_path, monkeypatch, zipped):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    if zipped:
        with zipfile.ZipFile(tmp_path / "third", "w") as archive:
            archive.writestr("packed-4.dist-info/METADATA", "Name: packed\nVersion: 4\n")
            archive.writestr("packed-4.dist-info/entry_points.txt", "[some.group]\nzip = json\n")
    places = [str(tmp_path / name) for name in ("first", "second", "third")]
    monkeypatch.setattr(sys, "path", [*places, *sys.path])
    expected = [
        (entry.name, entry.load(), f"{entry.dist.name} {entry.dist.version}")
        for entry in metadata.entry_points(group="some.group")
    ]
    assert len(expected) == 3 + zipped
    assert [(e.name, e.load(), e.origin()) for e in entry_points("some.group")] == expected
    assert all(map(is_installed, ("my-tool", "Silent", "one.file")))
    assert is_installed("packed") == zipped
