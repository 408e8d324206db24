"""The hook arguments `model` and `cache_dir`, and ortkit_prepare_model."""

import logging
import os
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest

import graphs
import isolation
import ortkit
from graphs import node, tensor
from operators import DOMAIN, MIX, custom
from ortkit import runtime
from ortkit.model.source import ModelSource
from ortkit.plugin import SessionConfig, TensorSpec, hookimpl
from ortkit.rewrite import cache
from ortkit.session import hook_context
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
        key = "session.optimized_model_external_initializers_file_name"
        settings.add_session_config_entry(key, "compiled.data")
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
        "processor": (hook_context, "processor_name", lambda: "another"),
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


def test_an_edited_plugin_has_its_own_folder(tmp_path, root):
    file = tmp_path / "edited.py"
    for level in (1, 1, 2):
        file.write_text(f"def ortkit_attach(cache_dir): level = {level}")
        mine = plugin(runpy.run_path(str(file))["ortkit_attach"])
        ortkit.Engine({"mine": mine}).session(graphs.double(), provider="mine")
    assert len(list(root.glob("compiled/*/"))) == 2


def test_a_file_that_an_option_names_counts(compiler, tmp_path):
    for scale in ("1", "1", "2"):
        (tmp_path / "scales").write_text(scale)
        compiler.load(provider_options={"table": str(tmp_path / "scales"), "other": "x" * 999})
    assert compiler.compiled == 2


@pytest.mark.parametrize("provider", ["mine", ["mine"]])
def test_a_pool_with_a_session_for_each_worker_compiles_once(compiler, provider):
    def ortkit_session_config(options, model):
        return SessionConfig.from_options(options, optimization="none")

    compiler.ortkit_session_config = hookimpl(ortkit_session_config)
    compiler.ortkit_provider_info = plugin(concurrency="session").ortkit_provider_info
    ortkit.Engine({"mine": compiler}).pool(graphs.double(), provider=provider, pool_size=3).close()
    assert (compiler.compiled, len(compiler.folders)) == (1, 3)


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


def save_with_weights(model, folder):
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def test_a_piece_can_be_compiled_though_its_weights_are_external(compiler, tmp_path):
    for weight in (2, 3, 3):
        path = save_with_weights(framed(weight), tmp_path)
        session = ortkit.Engine({"mine": compiler}, [MIX]).session(path, provider="mine")
        assert session.run({"x": np.ones((2, 1024), np.float32)})["y"][0, 0] == -weight
    assert compiler.compiled == 3


def test_a_piece_is_given_no_weights_from_outside_the_models_folder(compiler, tmp_path):
    (tmp_path / "inner").mkdir()
    model = onnx.load(save_with_weights(framed(2), tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    (path := tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ortkit.ModelError, match="outside the model's folder"):
        ortkit.Engine({"mine": compiler}, [MIX]).session(path, provider="mine")


def test_weights_that_bytes_find_in_the_working_folder_count(tmp_path, monkeypatch):
    digests = set()

    def ortkit_attach(model):
        digests.add(model.digest)

    monkeypatch.chdir(tmp_path)
    for weight in (2, 3):
        model = framed(weight)
        model.graph.node[1].CopyFrom(node("Identity", ["a"], ["b"]))
        data = save_with_weights(model, tmp_path).read_bytes()
        with suppress(ortkit.ModelError):  # some runtimes refuse to look there
            ortkit.Engine({"mine": plugin(ortkit_attach)}).session(data, provider="mine")
    assert len(digests) == 2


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
    (late := compiler.folders[0] / "late" / "later").mkdir(parents=True)
    (late / "engine").write_text("half of it")
    compiler.check()
    assert (late.parent.exists(), compiler.compiled) == (False, 1)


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
    code = f"""
        import os, runpy, graphs
        def die(source, path):
            path.write_bytes(graphs.unary("Neg").SerializeToString())
            print(path.parent, flush=True)
            os._exit(0)
        compiler = runpy.run_path({__file__!r})["Compiler"]()
        compiler.compile = die
        compiler.load()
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


@pytest.mark.parametrize(
    ("content", "fault"),
    [(b"junk", "does not load"), (graphs.countdown().SerializeToString(), "inputs and outputs")],
    ids=["junk", "another model"],
)
def test_a_wrong_file_is_the_plugins_fault_and_is_not_kept(compiler, content, fault):
    compile_it, compiler.compile = compiler.compile, lambda _, path: path.write_bytes(content)
    with pytest.raises(ortkit.ProviderError, match=f"ortkit_prepare_model.*{fault}"):
        compiler.load()
    compiler.compile = compile_it
    compiler.check()
