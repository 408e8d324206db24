"""The hook arguments `model` and `cache_dir`, and ortkit_prepare_model."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphs
import isolation
import ortkit
from graphs import node, tensor
from operators import DOMAIN, MIX, custom
from ortkit import compat, runtime
from ortkit.model.source import ModelSource
from ortkit.plugin import SessionConfig, TensorSpec, hookimpl
from ortkit.rewrite import cache
from ortkit.session import piece
from plugins import installer, plugin

X = np.ones((2, 4), np.float32)


class Compiler:
    """Compiles for real: it keeps the graph as the runtime has optimised it."""

    ortkit_provider_info = staticmethod(plugin().ortkit_provider_info)

    def __init__(self):
        self.folders, self.compiled = [], 0

    @hookimpl
    def ortkit_prepare_model(self, model, cache_dir):
        self.folders.append(cache_dir)
        path = cache_dir / "compiled.onnx"
        if not path.exists():
            self.compiled += 1
            self.compile(model.source, path)
        return path

    def compile(self, source, path):
        settings = runtime.load().SessionOptions()
        settings.optimized_model_filepath = str(path)
        settings.graph_optimization_level = runtime.load().GraphOptimizationLevel.ORT_ENABLE_BASIC
        runtime.load().InferenceSession(source, settings)

    def load(self, model=None, **options):
        engine = ortkit.Engine({"mine": self})
        return engine.session(model or graphs.double(), provider="mine", **options)

    def check(self):
        np.testing.assert_array_equal(self.load().run({"x": X})["y"], 2 * X)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler():
    return Compiler()


def test_the_second_load_reuses_the_first(compiler, caplog):
    with caplog.at_level(logging.INFO, "ortkit"):
        compiler.check()
        compiler.check()
    assert (compiler.compiled, len(set(compiler.folders))) == (1, 1)
    said = [" ".join(message.split()[:4]) for message in caplog.messages]
    loaded = "Loaded <ModelProto> on mine"
    assert said == ["Cache miss for a", loaded, "Cache hit for a", loaded]


def test_each_hook_is_called_once_with_the_same_model_and_folder():
    calls = []

    def ortkit_session_config(model, cache_dir):
        calls.append((model, cache_dir))

    def ortkit_prepare_model(model, cache_dir):
        calls.append((model, cache_dir))

    def ortkit_attach(model, cache_dir):
        calls.append((model, cache_dir))

    engine = ortkit.Engine(
        {"mine": plugin(ortkit_session_config, ortkit_prepare_model, ortkit_attach)}
    )
    engine.session(graphs.double(("n", "m", None)), provider="mine", dims={"m": 4})
    ((model, folder),) = set(calls)
    assert (len(calls), folder.is_dir()) == (3, True)
    assert model.inputs == {"x": TensorSpec(("n", 4, None), np.float32)}
    assert model.outputs == {"y": model.inputs["x"]}
    assert not model.is_compiled
    assert model.digest == ModelSource("", data=model.source).sha256()


def test_what_no_hook_names_costs_nothing(root, monkeypatch):
    def ortkit_session_config(model): ...

    monkeypatch.delattr(ModelSource, "sha256")
    engine = ortkit.Engine({"mine": plugin(ortkit_session_config)})
    engine.session(graphs.double(), provider="mine")
    assert not root.exists()


def test_a_config_that_depends_on_the_model_takes_effect():
    def ortkit_session_config(options, model):
        return SessionConfig.from_options(options, intra_threads=len(model.inputs))

    engine = ortkit.Engine({"mine": plugin(ortkit_session_config)})
    with pytest.raises(ortkit.ProviderError, match="cannot honour pinned"):
        engine.session(graphs.double(), provider="mine", pinned=True)
    session = engine.session(graphs.countdown(), provider=["mine"], pinned=True, intra_threads=1)
    assert (session.options.intra_threads, session.options.pinned) == (2, False)
    assert (session.options.provider, list(session.unapplied)) == ("mine", ["pinned"])


@pytest.mark.parametrize(
    "changes",
    [
        {"model": graphs.unary("Neg")},
        {"dims": {"n": 2}},
        {"dim_ranges": {"n": (1, 2, 3)}},
        {"optimization": "basic"},
        {"provider_options": {"level": 3}},
        {"runtime_config": {"session.disable_prepacking": True}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_another_model_or_option_has_its_own_folder(compiler, changes):
    def ortkit_session_config(options):
        return SessionConfig.from_options(options, honours=["dim_ranges"])

    compiler.ortkit_session_config = hookimpl(ortkit_session_config)
    compiler.load()
    compiler.load(**changes)
    assert compiler.compiled == 2


@pytest.mark.parametrize("changed", ["runtime", "processor"])
def test_another_machine_has_its_own_folder(compiler, monkeypatch, changed):
    compiler.load()
    changes = {
        "runtime": (runtime.load(), "__version__", "9.9.9"),
        "processor": (piece, "processor_name", lambda: "another"),
    }
    monkeypatch.setattr(*changes[changed])
    compiler.load()
    assert compiler.compiled == 2


def test_an_upgraded_plugin_has_its_own_folder(tmp_path, monkeypatch, root):
    source = "from plugins import plugin\ndef ortkit_attach(cache_dir): ...\n"
    source += "globals().update(vars(plugin(ortkit_attach)))"
    installer(tmp_path, monkeypatch, "ortkit.providers")("upgraded", source)
    for version in (1, 1, 2):
        (tmp_path / "upgraded-1.0.dist-info/METADATA").write_text(f"Name: u\nVersion: {version}\n")
        ortkit.Engine().session(graphs.double(), provider="outside")
    assert len(list(root.glob("compiled/*/"))) == 2


def test_a_pools_own_options_share_the_folder(compiler):
    compiler.load(intra_threads=1)
    engine = ortkit.Engine({"mine": compiler})
    engine.pool(graphs.double(), provider=["mine"], intra_threads=1, pool_size=2).close()
    assert compiler.compiled == 1


def framed(weight):
    """Two pieces around a Python kernel."""
    nodes = [
        node("Mul", ["x", "weight"], ["a"]),
        custom("Mix", ["a"], ["b"]),
        node("Neg", ["b"], ["y"]),
    ]
    x, y = tensor("x", [2, 1024]), tensor("y", [2, 1024])
    weights = {"weight": np.full(1024, weight, np.float32)}
    return graphs.model(nodes, [x], [y], weights, domains=[DOMAIN])


@pytest.mark.parametrize("kernels", [False, True])
def test_external_weights_count_and_each_piece_has_its_own_folder(tmp_path, kernels):
    calls = []

    def ortkit_session_config(options, model, cache_dir):
        calls.append((cache_dir, list(model.inputs)))
        return SessionConfig.from_options(options, mem_arena=False)

    for folder, weight in (("one", 2), ("two", 3)):
        model, path = framed(weight), tmp_path / folder / "model.onnx"
        if not kernels:
            model.graph.node[1].CopyFrom(node("Identity", ["a"], ["b"]))
        path.parent.mkdir()
        onnx.save(model, path, save_as_external_data=True, location="weights")
        with ortkit.Engine({"mine": plugin(ortkit_session_config)}, [MIX]) as engine:
            session = engine.session(path, provider="mine")
            assert session.run({"x": np.ones((2, 1024), np.float32)})["y"][0, 0] == -weight
            assert not session.options.mem_arena
    assert [inputs for _, inputs in calls] == ([["x"], ["b"]] if kernels else [["x"]]) * 2
    assert len({folder for folder, _ in calls}) == (3 if kernels else 2)  # Neg has no weights


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(graphs.unary("Neg").SerializeToString()),
        lambda file: file.write_bytes(b""),
        lambda file: file.unlink(),
        lambda file: (file.parents[1] / "manifest.json").write_text("[1"),
        lambda file: (file.parents[1] / "manifest.json").write_text("7"),
    ],
    ids=["another model", "empty", "missing", "cut manifest", "odd manifest"],
)
def test_a_damaged_entry_is_rebuilt(compiler, damage):
    compiler.check()
    damage(compiler.folders[0] / "compiled.onnx")
    compiler.check()
    compiler.check()
    assert compiler.compiled == 2


def test_a_file_written_after_the_load_is_not_trusted(compiler):
    compiler.check()
    (compiler.folders[0] / "late").write_text("half of it")
    compiler.check()
    assert ([file.name for file in compiler.folders[0].iterdir()], compiler.compiled) == (
        ["compiled.onnx"],
        1,
    )


def test_whole_files_that_no_longer_load_are_made_again():
    driver, folders = ["old"], []

    def ortkit_attach(cache_dir):
        folders.append(cache_dir)
        if not (cache_dir / "engine").exists():
            (cache_dir / "engine").write_text(driver[0])
        assert (cache_dir / "engine").read_text() == driver[0]

    engine = ortkit.Engine({"mine": plugin(ortkit_attach)})
    for driver[0] in ("old", "new", "new"):
        engine.session(graphs.double(), provider="mine")
    assert len(folders) == 4


def test_a_model_replaced_during_its_load_is_not_kept(compiler, tmp_path):
    path, compile_it = graphs.save(graphs.double(), tmp_path / "model.onnx"), compiler.compile
    compiler.compile = lambda _, to: compile_it(graphs.save(graphs.unary("Neg"), path), to)
    compiler.load(path)
    compiler.compile = compile_it
    compiler.check()


def test_a_killed_writer_leaves_nothing_that_is_used(compiler):
    code = """
        import os, graphs, plugins
        def ortkit_prepare_model(cache_dir):
            (cache_dir / "compiled.onnx").write_bytes(graphs.unary("Neg").SerializeToString())
            print(cache_dir, flush=True)
            os._exit(0)
        engine = ortkit.Engine({"mine": plugins.plugin(ortkit_prepare_model)})
        engine.session(graphs.double(), provider="mine")
    """
    folder = isolation.finish(isolation.start(code))[0].strip()
    compiler.check()
    assert str(compiler.folders[0]) == folder


def test_rival_loads_compile_once(compiler):
    compile_it = compiler.compile
    compiler.compile = lambda *arguments: (time.sleep(0.1), compile_it(*arguments))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: compiler.check(), range(3)))
    assert compiler.compiled == 1


def test_folders_and_fused_graphs_share_one_limit(compiler, root, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    cache.write("a" * 64, b"fused")
    os.utime(root / "fused" / ("a" * 64), (0, 0))
    for size in (1, 2):
        compiler.load(dims={"n": size})
        os.utime(compiler.folders[-1].parent, (size, size))
    assert not list((root / "fused").iterdir())
    with cache.lock_of(compiler.folders[0].parent):  # as another load would hold it
        compiler.load(dims={"n": 3})
    assert all(folder.exists() for folder in compiler.folders)
    cache.write("b" * 64, b"fused")
    assert [folder.exists() for folder in compiler.folders] == [False, False, True]


def test_a_cache_that_cannot_be_used_costs_only_a_warning(compiler, root):
    root.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match=r"Cannot cache compiled models.*ORTKIT_CACHE_DIR"):
        compiler.check()
    assert not compiler.folders[0].exists()


@pytest.mark.parametrize(("result", "fault"), [(b"bytes", "not a path"), ("absent", "not a file")])
def test_a_wrong_result_is_the_plugins_fault(result, fault):
    def ortkit_prepare_model():
        return result

    with pytest.raises(ortkit.ProviderError, match=f"ortkit_prepare_model.*{fault}"):
        ortkit.Engine({"mine": plugin(ortkit_prepare_model)}).session(
            graphs.double(), provider="mine"
        )


def test_the_drop_in_class_shares_the_cache(compiler, monkeypatch):
    monkeypatch.setattr(compat.session, "Engine", lambda: ortkit.Engine({"mine": compiler}))
    for _ in range(2):
        model = graphs.double().SerializeToString()
        session = compat.InferenceSession(model, options=ortkit.Options(provider="mine"))
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)
    assert compiler.compiled == 1
