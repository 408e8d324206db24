"""What was written against a release still works. Each folder here is one release, and is frozen.

To record a release, write its interface.json with `python docs/generate/interface.py`. The plugins
that the first release's manual showed stand for those of all releases.
"""

import ast
import json
import runpy
import subprocess
import sys
from collections import namedtuple
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import graphs
import ortkit
from isolation import run_isolated
from manual import ROOT
from ortkit import runtime
from ortkit.cli import main
from ortkit.testing import ProviderConformance
from plugins import installer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
Argument = namedtuple("Argument", "name kind default")


@pytest.fixture
def release():
    return Path(__file__).parent / "8a704a9"


@pytest.fixture(scope="module")
def interface():
    command = [sys.executable, ROOT / "docs" / "generate" / "interface.py"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.fixture
def install(release, tmp_path, monkeypatch):
    def install(module):
        source = (release / f"{module}.py").read_text(encoding="utf-8")
        installer(tmp_path, monkeypatch, "ortkit.extensions")(module, source)

    return install


def load_plugin(path):
    return SimpleNamespace(**runpy.run_path(str(path)))


def breaks(old, new):
    """What a program written against the `old` interface would miss in the `new` one."""
    for part in ("exports", "hooks", "commands"):
        for name, items in old[part].items():
            if name not in new[part]:
                yield f"{name} is gone"
                continue
            yield from (f"{name} lost {item}" for item in items if item not in new[part][name])
            added = set(new[part][name]).difference(items)
            yield from (f"{name} gained {item}" for item in added if item.endswith("required"))
    for name, text in old["signatures"].items():
        if name not in new["signatures"]:
            yield f"{name} is gone"
        elif text and not accepts_every_use(new["signatures"][name], text):
            yield f"{text} became {new['signatures'][name]}"


def accepts_every_use(new_text, old_text):
    (old_kind, old), (new_kind, new) = parse(old_text), parse(new_text)
    if old_kind != new_kind:
        return False
    for place, before in enumerate(old.values()):
        after = new.get(before.name)
        if after is None or after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if before.kind <= Parameter.POSITIONAL_OR_KEYWORD and list(new).index(after.name) != place:
            return False
        if before.default not in (Parameter.empty, after.default):
            return False
    added = (each for name, each in new.items() if name not in old)
    return all(each.default is not Parameter.empty for each in added)


def parse(text):
    """The kind of thing that a signature describes, and its parameters by name."""
    head, bracket, rest = text.partition("(")
    if not bracket or ":" in head:
        default = text.partition(" = ")[2] or Parameter.empty
        return "attribute", {"": Argument("", Parameter.KEYWORD_ONLY, default)}
    arguments = ast.parse(f"def f({rest}: ...").body[0].args
    positional = [
        *((each, Parameter.POSITIONAL_ONLY) for each in arguments.posonlyargs),
        *((each, Parameter.POSITIONAL_OR_KEYWORD) for each in arguments.args),
    ]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    keywords = [(each, Parameter.KEYWORD_ONLY) for each in arguments.kwonlyargs]
    parameters = [
        Argument(each.arg, kind, ast.unparse(default) if default else Parameter.empty)
        for (each, kind), default in zip(
            positional + keywords, defaults + arguments.kw_defaults, strict=True
        )
    ]
    for star, remainder in (("*", arguments.vararg), ("**", arguments.kwarg)):
        if remainder:
            parameters.append(Argument(star, Parameter.VAR_KEYWORD, star))
    return head.rpartition(" ")[0] or "function", {each.name: each for each in parameters}


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_public_name_parameter_hook_and_flag_remains(release, interface):
    released = json.loads((release / "interface.json").read_text(encoding="utf-8"))
    assert list(breaks(released, interface)) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a, b)", "f(b, a)"),
        ("f(a)", "f(renamed)"),
        ("f(a)", "f(a, b)"),
        ("f(a)", "f(*, a)"),
        ("f(a)", "f(a, /)"),
        ("f(a = 1)", "f(a = 2)"),
        ("f(a = 1)", "f(a)"),
        ("f(**rest)", "f()"),
        ("f()", "async f()"),
        ("f: int", "f()"),
        ("f: int = 1", "f: int = 2"),
    ],
)
def test_a_changed_signature_is_noticed(old, new):
    assert accepts_every_use(old, old)
    assert not accepts_every_use(new, old)


@pytest.mark.parametrize("part", ["exports", "signatures", "hooks", "commands"])
def test_a_removed_name_is_noticed(part, interface):
    name, *kept = interface[part]
    smaller = interface | {part: {key: interface[part][key] for key in kept}}
    assert list(breaks(interface, smaller)) == [f"{name} is gone"]


def test_the_operator_plugin_runs(release, install, tmp_path):
    install("ortkit_frames")
    out = run_isolated(f"""
        import runpy
        sys.path.append({str(tmp_path)!r})
        runpy.run_path({str(release / "loudness.py")!r})
    """)
    assert "[[1000.0, 840.0, 680.0, 520.0]]" in out


def test_the_scenario_plugin_runs(install, capsys):
    install("first_output")
    flags = ["--scenario", "first-output", "--iterations", "2", "--json"]
    assert main(["bench", "--demo", *flags]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["case"] for result in results] == ["all", "first"]


def test_the_provider_plugin_runs_or_names_its_wheel(release):
    """.ci/openvino runs this with the wheel."""
    plugin = load_plugin(release / "ortkit_openvino.py")
    with ortkit.Engine(providers={"released": plugin}) as engine:
        if "OpenVINOExecutionProvider" not in runtime.load().get_available_providers():
            with pytest.raises(ortkit.ProviderError, match="pip install onnxruntime-openvino"):
                engine.session(graphs.double(), provider="released")
            return
        session = engine.session(graphs.double(), provider="released")
        assert "cpu" not in session.placement()
        np.testing.assert_array_equal(session.run({"x": np.ones((2, 4), np.float32)})["y"], 2)


class TestTheTutorialsProvider(ProviderConformance):
    provider = "lean"

    @pytest.fixture
    def engine(self, release):
        with ortkit.Engine({"lean": load_plugin(release / "ortkit_lean.py")}) as engine:
            yield engine
