"""`bench` and `inspect` on models that keep state."""

import pytest

import decoders
import graphs
from ortkit.session.stateful import State

QUICK = ("--iterations", "2", "--warmup", "0")


@pytest.fixture
def run(cli, tmp_path):
    def run(command, proto, *arguments):
        return cli(command, graphs.save(proto, tmp_path / "model.onnx"), *arguments)

    return run


@pytest.fixture
def generate(run):
    return lambda proto, *flags: run("bench", proto, "--scenario", "generate", *QUICK, *flags)


@pytest.fixture
def steps(monkeypatch):
    """The state's length before each step, and the shapes that it was fed."""
    seen, run = [], State.run

    def record(state, feeds):
        seen.append((state.length, {name: value.shape for name, value in feeds.items()}))
        return run(state, feeds)

    monkeypatch.setattr(State, "run", record)
    return seen


@pytest.mark.parametrize("build", [decoders.growing, decoders.grouped, decoders.merged])
def test_generate_times_a_prompt_and_then_single_tokens(generate, provider, build, steps):
    flags = ("--prompt-length", "7", "--steps", "3", "--provider", provider, "--json")
    report = generate(build(), *flags).json
    timed = [(each["case"], each["items"], each["iterations"]) for each in report["results"]]
    assert timed == [("prefill", 7, 2), ("decode", 1, 6)]
    one_sequence = [(0, 7), (7, 1), (8, 1), (9, 1)]
    assert [(past, fed["input_ids"][1]) for past, fed in steps] == 3 * one_sequence
    for past, fed in steps:
        assert fed.keys() <= {"input_ids", "attention_mask"}
        assert fed.get("attention_mask") in (None, (1, past + fed["input_ids"][1]))
    [finding] = report["findings"]
    assert finding["values"]["first_token_ms"] == report["results"][0]["p50_ms"]
    assert finding["values"]["tokens_per_s"] == report["results"][1]["items_per_s"]


def test_a_decoder_of_single_tokens_takes_its_prompt_in_steps(generate, steps):
    proto = decoders.growing()
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    ran = generate(proto, "--prompt-length", "3", "--steps", "2")
    assert "one at a time" in " ".join(ran.out.split())
    assert [past for past, _ in steps] == 3 * [0, 1, 2, 3, 4]


def test_a_recurrent_model_has_steps_a_second(generate):
    report = generate(decoders.lstm(), "--steps", "5", "--callers", "2", "--json").json
    assert [(each["case"], each["iterations"]) for each in report["results"]] == [("decode", 10)]
    assert "steps a second" in report["findings"][0]["summary"]


def test_links_can_be_given(generate):
    assert generate(decoders.cell(4, 4), "--link", "b=a").status == 0


@pytest.mark.parametrize(
    ("proto", "flags", "message"),
    [
        (graphs.double(), [], "no output of the model seems to be fed back to it. Give each link"),
        (decoders.cell(4, 4), [], "state is in doubt"),
        (decoders.cell(), ["--link", "b"], "--link takes OUTPUT=INPUT"),
        (decoders.cell(), ["--link", "b=aa"], "Did you mean 'a'"),
        (decoders.cell(), ["--link", "b=a", "--prompt-length", "4"], "leave out --prompt-length"),
        (
            decoders.cell(),
            [],
            "only shapes suggest that the model has state. If so, give --link b=a",
        ),
        (decoders.cell(), ["--steps", "0"], "--steps must be from 1"),
        (decoders.cell(), ["--steps", "4", "--scenario", "single"], "need --scenario generate"),
    ],
)
def test_mistakes(generate, proto, flags, message):
    ran = generate(proto, *flags)
    assert ran.status == 2
    assert message in " ".join(ran.err.split())


def test_a_default_bench_points_to_generate_and_folds_the_cache(run):
    ran = run("bench", decoders.grouped(3), *QUICK, "--batch-sizes", "2", "--candidates", "17")
    assert "--scenario generate" in " ".join(ran.out.split())
    assert ran.out.count("past_key_values") == 1
    assert "past_key_values.{0..2}.{key,value}" in ran.out
    assert "generate" not in run("bench", graphs.double(), *QUICK).out


@pytest.mark.webgpu
@pytest.mark.parametrize("scenario", ["single", "generate"])
def test_bench_says_how_many_runs_were_replayed(run, tmp_path, scenario):
    (options := tmp_path / "options.toml").write_text('capture_graph = "all"\n')
    flags = ("--scenario", scenario, "--iterations", "8", "--provider", "webgpu")
    flags += ("--link", "b=a") if scenario == "generate" else ()
    assert run("bench", decoders.cell(), *flags, "--json").json["replayed_runs"] is None
    flags += ("--options", options)
    assert run("bench", decoders.cell(), *flags, "--json").json["replayed_runs"] >= 8
    assert "Replayed" in run("bench", decoders.cell(), *flags).out


@pytest.mark.parametrize(
    "build", [decoders.growing, decoders.grouped, decoders.merged, decoders.lstm]
)
def test_inspect_shows_the_links_that_a_state_has(run, engine, build):
    links = run("inspect", build(), "--json").json["state"]["links"]
    assert {e["output"]: e["input"] for e in links} == engine.session(build()).stateful().links


def test_inspect_marks_a_link_that_only_shapes_suggest(run):
    [link] = run("inspect", decoders.cell(), "--json").json["state"]["links"]
    assert (link["output"], link["input"], link["evidence"]) == ("b", "a", "shapes")


def test_inspect_prints_a_cache_once(run):
    printed = " ".join(run("inspect", decoders.grouped(3)).out.split())
    assert "present.{0..2}.{key,value} -> past_key_values.{0..2}.{key,value}" in printed
    assert "starts as [batch, 2, 0, 16], and grows on axis 2 in place" in printed
    assert printed.count("past_key_values") == 2
    assert printed.endswith("--scenario generate")


def test_inspect_shows_metadata(run):
    graphs.helper.set_model_props(proto := graphs.double(), {"sample_rate": "22050"})
    report = run("inspect", proto, "--json").json
    assert (report["metadata"], report["state"]) == ({"sample_rate": "22050"}, None)
    assert "sample_rate: 22050" in run("inspect", proto).out


def test_inspect_lists_a_folder(cli, tmp_path):
    graphs.save(graphs.double(), tmp_path / "encoder.onnx")
    graphs.save(decoders.merged(), tmp_path / "decoder.onnx")
    (tmp_path / "broken.onnx").write_text("<html>")
    report = cli("inspect", tmp_path, "--json").json
    assert [each["inputs"][0]["name"] for each in report["models"]] == ["input_ids", "x"]
    assert list(report["unreadable"]) == [str(tmp_path / "broken.onnx")]
    ran = cli("inspect", tmp_path)
    assert ran.status == 0
    assert all(text in ran.out for text in ("x: float32 [n, 4]", "use_cache is set", "Cannot read"))
    assert "Give the path of one" in " ".join(cli("inspect", tmp_path, "--dim", "n=1").err.split())
