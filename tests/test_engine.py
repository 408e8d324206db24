import gc
import weakref

import numpy as np
import pytest

import graphs
import ortkit
from graphs import node, tensor
from isolation import run_isolated
from ortkit import runtime
from ortkit.plugin import DeviceInfo, Unavailable
from plugins import plugin

X = np.ones((1, 4), np.float32)


@pytest.fixture
def settings(monkeypatch):
    """The SessionOptions of each session, as the runtime reports them after loading."""
    seen, adopt = [], runtime.NativeSession._adopt
    monkeypatch.setattr(
        runtime.NativeSession,
        "_adopt",
        lambda native, session: (
            seen.append(session.get_session_options()) or adopt(native, session)
        ),
    )
    return seen


def broken():
    def ortkit_probe():
        return Unavailable("There is no driver", "Install it.")

    return plugin(ortkit_probe, priority=99)


def test_options_reach_the_runtime(engine, settings):
    options = ortkit.Options(provider="cpu", intra_threads=1, inter_threads=2, spin=False)
    session = engine.session(graphs.double(), options, intra_threads=3, mem_arena=False)
    (applied,) = settings
    assert (applied.intra_op_num_threads, applied.inter_op_num_threads) == (3, 2)
    assert applied.execution_mode.name == "ORT_PARALLEL"
    assert not applied.enable_cpu_mem_arena
    assert applied.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.options == options.replace(intra_threads=3, mem_arena=False)


def test_memory_is_planned_only_where_the_plans_cannot_pile_up(engine, settings):
    for shape, dims in (([2, 4], {}), (["n", 4], {"n": 2}), (["n", 4], {}), ([-1], {}), (None, {})):
        engine.session(graphs.double(shape), provider="cpu", dims=dims)
    assert [applied.enable_mem_pattern for applied in settings] == [True, True, False, False, False]


def test_optimization_changes_the_graph(engine):
    nodes = [node("Identity", ["x"], ["a"]), node("Relu", ["a"], ["y"])]
    proto = graphs.model(nodes, [tensor("x", [1])], [tensor("y", [1])])
    sessions = (engine.session(proto, provider="cpu", optimization=o) for o in ("none", "all"))
    assert [session.placement() for session in sessions] == [{"cpu": 2}, {"cpu": 1}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"intra_thread": 1}, "Did you mean 'intra_threads'"),
        ({"dims": {"N": 1}}, r"no dim 'N'\. Did you mean 'n'"),
        ({"op_libraries": ["absent.so"]}, "not a file"),
        ({"op_libraries": [__file__]}, "not a library of custom operators"),
        ({"options": "options.toml"}, r"Options\.load"),
    ],
)
def test_bad_options(engine, overrides, message):
    with pytest.raises(ortkit.OptionsError, match=message):
        engine.session(graphs.double(), **overrides)


@pytest.mark.parametrize("name", ["cpu", "CPU", "cpu:0", "CPUExecutionProvider", ["cpu"]])
def test_provider_spellings(engine, name):
    session = engine.session(graphs.double(), provider=name)
    assert (session.provider, session.device) == ("cpu", engine.device("cpu"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cpy", "Did you mean 'cpu'"),
        (["cudaa", "cpu"], "Did you mean 'cuda'"),
        ("cpu:1", "no device 1. It has 0"),
        ("cpu:x", "device number"),
        ("broken", "There is no driver. Install it."),
        (["broken", "absent"], "(?s)No provider can run.*no driver.*no provider 'absent'"),
    ],
)
def test_a_named_provider_that_cannot_run_is_an_error(name, message):
    with pytest.raises(ortkit.ProviderError, match=message):
        ortkit.Engine({"broken": broken()}).session(graphs.double(), provider=name)


@pytest.mark.parametrize("wanted", ["auto", ["broken", "cpu"]])
def test_a_list_or_auto_falls_back_and_records_why(wanted):
    session = ortkit.Engine({"broken": broken()}).session(graphs.double(), provider=wanted)
    assert session.provider != "broken"
    assert "no driver" in session.fallbacks["broken"]


def test_a_provider_that_the_runtime_drops_is_not_the_cpu_in_disguise():
    def ortkit_probe():
        return [DeviceInfo()]

    engine = ortkit.Engine({"liar": plugin(ortkit_probe, runtime_name="VitisAIExecutionProvider")})
    with pytest.raises(ortkit.ProviderError, match="would have run on the CPU"):
        engine.session(graphs.double(), provider="liar")
    assert engine.session(graphs.double(), provider=["liar", "cpu"]).provider == "cpu"


def test_auto_never_falls_to_a_plugin_that_has_not_opted_in(monkeypatch):
    def refuse(*arguments):
        raise ortkit.ProviderError("No.")

    engine = ortkit.Engine({"modest": plugin()})
    monkeypatch.setattr(ortkit.device.provider_of(engine.device("cpu")), "session_config", refuse)
    with pytest.raises(ortkit.ProviderError, match="No provider can run"):
        engine.session(graphs.double())


def test_auto_goes_by_priority_and_skips_software_adapters():
    def ortkit_probe():
        return [DeviceInfo(software=True)]

    engine = ortkit.Engine(
        {"soft": plugin(ortkit_probe, priority=999), "fast": plugin(priority=998)}
    )
    assert engine.device().name == "fast"
    assert engine.device("soft").info.software
    assert ortkit.Engine({"plain": plugin()}).device().name != "plain"


@pytest.mark.parametrize(
    "option",
    [
        {"pinned": True},
        {"arena_limit": 1 << 20},
        {"arena_extend": "exact"},
        {"capture_graph": True},
        {"provider_options": {"typo": 1}},
    ],
)
def test_what_cannot_be_honoured_is_an_error_or_is_listed(engine, option):
    (name,) = option
    with pytest.raises(ortkit.ProviderError, match=f"cannot honour {name}"):
        engine.session(graphs.double(), provider="cpu", **option)
    session = engine.session(graphs.double(), provider=["cpu"], **option)
    assert list(session.unapplied) == [name]
    assert getattr(session.options, name) == getattr(ortkit.Options(), name)


@pytest.mark.parametrize(
    ("concurrency", "workers", "sessions", "threads"),
    [("shared", 1, 1, 8), ("shared", 4, 1, 5), ("shared", 16, 1, 1), ("session", 4, 4, 2)],
)
def test_workers_divide_the_cores(monkeypatch, settings, concurrency, workers, sessions, threads):
    monkeypatch.setattr(ortkit.engine, "usable_cores", lambda: 8)
    with ortkit.Engine({"test": plugin(concurrency=concurrency)}) as engine:
        pool = engine.pool(graphs.double(), provider="test", pool_size=workers)
        assert len(pool.sessions) == pool.options.pool_size == workers
    assert [applied.intra_op_num_threads for applied in settings] == [threads] * sessions


def test_an_absurd_total_of_threads_is_refused(settings):
    engine = ortkit.Engine({"test": plugin(concurrency="session")})
    with pytest.raises(ortkit.OptionsError, match="the limit is 1024"):
        engine.pool(graphs.double(), provider="test", pool_size=200, intra_threads=200)
    assert settings == []


def test_a_pool_spreads_over_devices():
    with ortkit.Engine({"other": plugin()}) as engine:
        pool = engine.pool(graphs.double(), devices=["cpu", "other"], pool_size=3)
        assert [session.provider for session in pool.sessions] == ["cpu", "cpu", "other"]
        assert len(engine.pool(graphs.double(), devices=["cpu", "other"]).sessions) == 2


def test_devices_are_never_ignored(engine):
    with pytest.raises(ortkit.ProviderError, match="no device 7"):
        engine.session(graphs.double(), devices=["cpu:7"])
    with pytest.raises(ortkit.OptionsError, match="devices names only others"):
        engine.pool(graphs.double(), provider="cuda", devices=["cpu"])


def test_closing_an_engine_closes_what_it_made_but_dropping_it_does_not():
    with ortkit.Engine() as engine:
        made = [engine.session(graphs.double()), engine.pool(graphs.double())]
        made.append(engine.session(graphs.double()).scratchpad())
        dropped = weakref.ref(engine.session(graphs.double()))
        assert dropped() is None
    for use in (lambda: engine.session(graphs.double()), engine.device):
        with pytest.raises(ortkit.ClosedError):
            use()
    for runner in made:
        with pytest.raises(ortkit.ClosedError):
            runner.run({"x": X})
    orphan = ortkit.Engine().session(graphs.double())
    gc.collect()
    assert orphan.run({"x": X})["y"].sum() == 8


def test_a_plain_session_imports_nothing_heavy(tmp_path):
    path = graphs.save(graphs.double(()), tmp_path / "model.onnx")
    code = f"""
        import sys, numpy, ortkit
        assert "onnxruntime" not in sys.modules
        session = ortkit.Engine().session({str(path)!r}, provider="cpu")
        session.run(dict(x=numpy.float32(1)))
        heavy = {{"onnx", "sympy", "ml_dtypes", "typer", "rich", "asyncio", "ortkit_cuda"}}
        heavy |= {{"ortkit.serving", "ortkit.shapes", "ortkit.ops", "logging"}}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    run_isolated(code, prelude="")


def test_every_export_is_there_though_none_is_imported_up_front():
    code = """
        import sys, ortkit
        assert "numpy" not in sys.modules and set(ortkit.__all__) <= set(dir(ortkit))
        assert all(getattr(ortkit, name).__name__ == name for name in ortkit.__all__)
    """
    run_isolated(code, prelude="")


def test_without_a_runtime_the_install_command_is_given():
    code = """
        import sys
        sys.modules["onnxruntime"] = None
        import ortkit
        try:
            ortkit.Engine().session(b"model")
        except ortkit.ProviderError as error:
            print(error)
    """
    assert "pip install onnxruntime" in run_isolated(code, prelude="")
