"""Providers that work together: chains, shared memory, lists, and what is left to the CPU."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit import runtime
from ortkit.plugin import Buffer, SessionConfig, Unavailable, library_devices
from ortkit.session import model_of
from plugins import plugin

AZURE, WEBGPU = "AzureExecutionProvider", "WebGpuExecutionProvider"
X = np.ones((2, 4), np.float32)
pytestmark = pytest.mark.filterwarnings("error")
# The runtime's Azure provider takes no node, so it shows what the next one gets.
with_azure = pytest.mark.skipif(
    AZURE not in runtime.load().get_available_providers(), reason="needs the Azure provider"
)


def configured(runtime_name="CPUExecutionProvider", info=(), **changes):
    def ortkit_session_config(options):
        return SessionConfig.from_options(options, **changes)

    return plugin(ortkit_session_config, runtime_name=runtime_name, **dict(info))


def load(model=None, provider="mine", others=(), **options):
    plugins = dict(others) | ({"mine": options.pop("mine")} if "mine" in options else {})
    return ortkit.Engine(plugins).session(model or graphs.double(), provider=provider, **options)


def partly_for_the_cpu():
    nodes = [node("Neg", ["x"], ["a"]), node("Hardmax", ["a"], ["y"], name="pick")]
    return graphs.model(nodes, [tensor("x", [2, 4])], [tensor("y", [2, 4])])


@with_azure
@pytest.mark.webgpu
@pytest.mark.parametrize("concurrency", ["shared", "session", "process"])
def test_the_next_provider_takes_what_the_first_cannot(concurrency):
    mine = configured(AZURE, {"concurrency": concurrency}, then=["webgpu"])
    session = load(partly_for_the_cpu(), mine=mine)
    assert (session.provider, session.placement()) == ("mine", {"webgpu": 1, "cpu": 1})
    with ThreadPoolExecutor(4) as threads:  # WebGPU crashes unless its runs take turns
        sums = threads.map(lambda _: session.run({"x": X})["y"].sum(), range(100))
    assert set(sums) == {2}


@with_azure
@pytest.mark.webgpu
def test_a_provider_that_a_plugin_attaches_itself_is_counted():
    def ortkit_attach(session_options):
        session_options.add_provider(AZURE, {})
        session_options.add_provider_for_devices(library_devices("onnxruntime_ep_webgpu")[:1], {})

    assert load(mine=plugin(ortkit_attach, runtime_name=AZURE)).placement() == {"webgpu": 1}


@with_azure
def test_the_next_provider_adds_its_settings_and_guard():
    entered, given = [], []

    class Guard:
        def __enter__(self):
            entered.append(self)

        def __exit__(self, *exception): ...

    def ortkit_session_config(options, cache_dir):
        given.append((dict(options.provider_options), cache_dir))
        entries = {"shared": "second", "own": "second"}
        changes = {"guard": Guard(), "precision": "float16", "serial": True, "entries": entries}
        return SessionConfig.from_options(options, then=["mine", "cpu"], **changes)

    second = plugin(ortkit_session_config, runtime_name=AZURE)
    mine = configured(then={"second": {"key": 1}}, guard=Guard(), entries={"shared": "first"})
    session = load(mine=mine, others={"second": second}, provider_options={"other": 2})
    model = model_of(session)
    assert model.native.providers == ["CPUExecutionProvider", AZURE]
    assert model.config.entries == {"shared": "first", "own": "second"}
    assert (model.config.precision, model.native.lock is runtime.NO_LOCK) == ("float16", False)
    assert [(options, folder.is_dir()) for options, folder in given] == [({"key": 1}, True)]
    entered.clear()
    session.run({"x": X})
    assert len(set(entered)) == len(entered) == 2


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (["absent"], "no provider 'absent'"),
        (["second:3"], "no device 3"),
        pytest.param({"second": {"lvel": 1}}, "Did you mean 'level'", marks=with_azure),
    ],
)
def test_a_chain_never_leaves_a_provider_out(then, reason):
    def ortkit_probe():
        return [ortkit.plugin.DeviceInfo()]

    second = plugin(ortkit_probe, runtime_name=AZURE, option_keys=["level"])
    with pytest.raises(ortkit.ProviderError, match=f"'mine' needs another after it.*{reason}"):
        load(mine=configured(then=then), others={"second": second})


@pytest.mark.parametrize(
    "wrong", [{"then": [None]}, {"precision": "fp16"}, {"optimization": "most"}], ids=str
)
def test_a_wrong_config_is_the_plugins_fault(wrong):
    with pytest.raises(ortkit.ProviderError, match=f"session_config.*{next(iter(wrong))} must"):
        load(mine=configured(**wrong))


def test_a_plugins_entries_need_not_be_text():
    assert load(mine=configured(entries={"session.disable_prepacking": True})).provider == "mine"


@pytest.mark.webgpu
def test_memory_from_shares_tensors_and_the_lock():
    mine = plugin(runtime_name=WEBGPU, memory_from="webgpu")
    mine.ortkit_attach = pytest.importorskip("ortkit_webgpu").ortkit_attach
    with ortkit.Engine({"mine": mine}) as engine:
        first, second = (engine.session(graphs.double(), provider=p) for p in ("webgpu", "mine"))
        middle = first.run_tensors({"x": X})["y"]
        assert middle.to(second.device).data_ptr == middle.data_ptr
        last = first.run_tensors({"x": second.run_tensors({"x": middle})["y"]})["y"]
        np.testing.assert_array_equal(last.to_numpy(), 8 * X)
        assert model_of(first).native.lock is model_of(second).native.lock


def test_memory_from_uses_the_other_plugins_hooks():
    specs = []

    def ortkit_allocate(spec):
        specs.append(spec)
        return Buffer.allocate(spec)

    engine = ortkit.Engine({"mine": plugin(memory_from="Other"), "other": plugin(ortkit_allocate)})
    engine.device("mine").empty((2,), np.float32)
    assert [spec.shape for spec in specs] == [(2,)]


@pytest.mark.parametrize(
    ("lender", "reason"),
    [
        ("absent", "'absent', which is not installed"),
        ("mine", "leads back to itself"),
        ("cyclic", "leads back to itself"),
        ("down", "memory of 'down', which cannot run. No driver. Install it."),
    ],
)
def test_memory_from_names_what_is_wrong(lender, reason):
    def ortkit_probe():
        return Unavailable("No driver", "Install it.")

    others = {"cyclic": plugin(memory_from="mine"), "down": plugin(ortkit_probe)}
    with pytest.raises(ortkit.ProviderError, match=reason):
        load(mine=plugin(memory_from=lender), others=others)


def compiled_for_another():
    context = node("EPContext", ["x"], ["y"], domain="com.microsoft", source="QNNExecutionProvider")
    x, y = tensor("x", [2, 4]), tensor("y", [2, 4])
    return graphs.model([context], [x], [y], domains=["com.microsoft"])


def test_a_list_goes_on_when_one_cannot_load_the_model(tmp_path, caplog):
    def ortkit_prepare_model():
        return graphs.save(graphs.double(), tmp_path / "opened.onnx")

    with caplog.at_level(logging.INFO, "ortkit"):
        session = load(compiled_for_another(), ["cpu", "mine"], mine=plugin(ortkit_prepare_model))
    assert (session.provider, list(session.fallbacks)) == ("mine", ["cpu"])
    assert caplog.messages[0] == f"Passed over provider cpu: {session.fallbacks['cpu']}"


@pytest.mark.parametrize("provider", ["cpu", "auto", ["absent", "cpu"], ["mine", "cpu"]], ids=str)
def test_a_model_that_none_can_load_is_a_model_error(provider):
    with pytest.raises(ortkit.ModelError, match=r"EPContext|compiled for QNN"):
        load(compiled_for_another(), provider, mine=plugin())


@with_azure
def test_cpu_fallback_off_names_the_nodes():
    with pytest.raises(ortkit.ProviderError, match="cpu_fallback is off: 'Neg', 'Hardmax pick'"):
        load(partly_for_the_cpu(), "azure", cpu_fallback=False)
    session = load(provider=["azure", "cpu"], cpu_fallback=False)
    assert (session.provider, list(session.fallbacks)) == ("cpu", ["azure"])


@pytest.mark.webgpu
def test_cpu_fallback_off_allows_a_model_that_the_provider_takes_whole():
    assert load(provider="webgpu", cpu_fallback=False).placement() == {"webgpu": 1}
    with pytest.raises(ortkit.ProviderError, match=r"is off: 'Hardmax pick'\."):
        load(partly_for_the_cpu(), "webgpu", cpu_fallback=False)


@with_azure
def test_a_provider_of_static_shapes_says_which_dims_to_fix():
    with pytest.warns(RuntimeWarning, match="none of the nodes.*Give 'n' a size in dims"):
        load(mine=plugin(runtime_name=AZURE, static_shapes=True))


@pytest.mark.parametrize(("asked", "used", "nodes"), [("all", "none", 2), ("basic", "basic", 1)])
def test_a_provider_may_choose_the_default_graph_level(asked, used, nodes):
    steps = [node("Identity", ["x"], ["a"]), node("Neg", ["a"], ["y"])]
    model = graphs.model(steps, [tensor("x", [2, 4])], [tensor("y", [2, 4])])
    session = load(model, mine=configured(optimization="none"), optimization=asked)
    assert (session.options.optimization, session.placement()) == (used, {"mine": nodes})


def test_runtime_config_wins_over_every_other_entry():
    wanted = {"session.intra_op.spin_duration_us": 7, "session.disable_prepacking": False}
    found = {}

    def ortkit_attach(session_options):
        found.update({key: session_options.get_session_config_entry(key) for key in wanted})

    mine = configured(entries={"session.disable_prepacking": "1"})
    mine.ortkit_attach = ortkit.plugin.hookimpl(ortkit_attach)
    load(mine=mine, runtime_config=wanted)
    assert list(found.values()) == ["7", "0"]
    with pytest.raises(ortkit.OptionsError, match="refuses the config entry ''"):
        load(provider="cpu", runtime_config={"": "1"})


def test_dim_ranges_are_checked_and_listed_where_they_have_no_effect():
    session = load(provider="cpu", dim_ranges={"n": (1, 2, 8)})
    assert (list(session.unapplied), session.options.dim_ranges) == (["dim_ranges"], {})
    with pytest.raises(ortkit.OptionsError, match="no dim 'm'"):
        load(provider="cpu", dim_ranges={"m": (1, 2, 8)})
