import hashlib
import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.plugin import DeviceInfo, ProviderInfo, Unavailable, hookimpl

QUICK = ("--iterations", 2, "--warmup", 0)
SINGLE = ("--scenario", "single", *QUICK)


def test_the_demo_prints_all_four_scenarios_within_80_columns(cli):
    ran = cli("bench", "--demo", *QUICK)
    assert ran.status == 0
    lines = ran.out.splitlines()
    rows = [line.split()[0] for line in lines if "end_to_end  " in line or "compute  " in line]
    assert rows == ["single"] * 2 + ["batch"] * 6 + ["coarse"] * 2 + ["scratchpad"] * 2
    assert max(map(len, lines)) <= 80
    assert ran.out.isascii()
    assert "\x1b" not in ran.out + ran.err
    for expected in ("p50 ms", "items/s", "sequence_length", "Too few samples"):
        assert expected in ran.out
    assert "scratchpad..." in ran.err


def test_json_and_output_hold_the_same_report(cli, model_file, tmp_path):
    ran = cli("bench", model_file, *QUICK, "--json", "--output", tmp_path / "report.json")
    assert ran.status == 0
    assert ran.json == json.loads((tmp_path / "report.json").read_text())
    sha256 = hashlib.sha256(model_file.read_bytes()).hexdigest()
    assert ran.json["model"] == {"path": str(model_file), "sha256": sha256}
    assert ran.json["complete"]
    assert min(ran.json[key] for key in ("load_ms", "first_run_ms", "peak_rss_bytes")) > 0


def test_whatever_else_prints_stays_out_of_the_json(cli, model_file, monkeypatch):
    original = ortkit.Session.run

    def noisy(self, feeds):
        print("from Python")
        os.write(1, b"from C\n")
        return original(self, feeds)

    monkeypatch.setattr(ortkit.Session, "run", noisy)
    ran = cli("bench", model_file, *SINGLE, "--json")
    assert ran.json["complete"]
    assert "from Python" in ran.err
    assert "from C" in ran.err


def test_flags_override_the_options_file(cli, model_file, tmp_path):
    file = tmp_path / "options.toml"
    ortkit.Options(intra_threads=2, inter_threads=2, mem_arena=False).save(file)
    command = ("bench", "--model-dir", tmp_path, *SINGLE, "--json", "--options", file)
    from_file = {"intra_threads": 2, "inter_threads": 2, "mem_arena": False}
    assert cli(*command).json["options"].items() >= from_file.items()
    options = cli(*command, "--intra-threads", 1, "--enable-mem-arena").json["options"]
    assert options.items() >= {"intra_threads": 1, "inter_threads": 2, "mem_arena": True}.items()


def test_batching_flags_change_only_their_own_part_of_the_options_file(cli, tmp_path):
    model = graphs.save(graphs.double(("batch", "length")), tmp_path / "model.onnx")
    ortkit.Options(batching=ortkit.Batching(max_batch=3)).save(tmp_path / "options.toml")

    def batching(*flags):
        return cli("bench", model, *SINGLE, "--json", *flags).json["options"]["batching"]

    saved = ("--options", tmp_path / "options.toml")
    changed = batching(*saved, "--pad", "length=-1", "--max-delay-ms", 0.5, "--no-verify")
    expected = {"max_batch": 3, "max_delay_ms": 0.5, "pad": {"length": -1}, "verify": False}
    assert changed.items() >= expected.items()
    assert batching(*saved, "--no-batching") is None
    assert batching("--batching")["max_batch"] == 8
    assert batching("--pad", "length")["pad"] == {"length": 0}


def test_the_server_scenario_prints_within_80_columns(cli):
    flags = "--scenario server --rate 2000 --dim sequence_length=4,8 --pad sequence_length"
    ran = cli("bench", "--demo", *flags.split(), "--iterations", 20)
    assert ran.status == 0
    assert max(map(len, ran.out.splitlines())) <= 80
    for expected in ("rate=2000  queue", "max_batch=8", "sequence_length=4, sequence_length=8"):
        assert expected in ran.out


def test_an_option_that_was_not_applied_is_shown(cli, model_file):
    ran = cli("bench", model_file, *SINGLE, "--pinned")
    assert "pinned was not applied" in ran.out


def test_a_fallback_and_a_software_adapter_are_shown(cli, model_file, monkeypatch):
    def plugin(name, probed):
        info = ProviderInfo(name=name, runtime_name="CPUExecutionProvider", api_version=1)
        return SimpleNamespace(
            ortkit_provider_info=hookimpl(lambda: info), ortkit_probe=hookimpl(lambda: probed)
        )

    providers = {
        "absent": plugin("absent", Unavailable("No card")),
        "emulated": plugin("emulated", [DeviceInfo(name="Emulator", software=True)]),
    }
    monkeypatch.setattr("ortkit.bench.runner.Engine", lambda: ortkit.Engine(providers))
    command = ("bench", model_file, *SINGLE, "--provider", "absent,emulated")
    report, text = cli(*command, "--json").json, cli(*command).out
    assert report["provider"] == "emulated"
    assert report["device"] == {"name": "Emulator", "software": True}
    assert "No card" in report["fallbacks"]["absent"]
    assert "software adapter" in report["warnings"][0]
    assert "passed over absent" in text
    assert "software adapter" in text


def test_a_provider_that_nobody_installed_or_named_is_only_in_the_json(cli, model_file):
    absent = "directml" if sys.platform != "win32" else "cuda"
    command = ("bench", model_file, *SINGLE)
    report = cli(*command, "--json").json
    assert absent in report["fallbacks"]
    assert absent in report["not_installed"]
    assert absent not in cli(*command).out


def test_saved_inputs_are_read_back(cli, tmp_path):
    model = graphs.save(graphs.double(("batch", "length")), tmp_path / "model.onnx")
    saved = tmp_path / "inputs.npz"
    assert cli("bench", model, *SINGLE, "--dim", "length=5", "--save-inputs", saved).status == 0
    assert np.load(saved)["x"].shape == (1, 5)
    [note] = cli("bench", model, *SINGLE, "--inputs", saved, "--json").json["inputs"]
    assert note["shape"] == [1, 5]


def test_names_from_a_model_print_as_plain_text(cli, tmp_path):
    name = "[/bold]\x1b[31m:smile:\r"
    nodes = [node("Relu", [name], ["y"])]
    proto = graphs.model(nodes, [tensor(name, ["batch", name])], [tensor("y", None)])
    model = graphs.save(proto, tmp_path / "[red]model.onnx")
    for ran in (cli("bench", model, *QUICK), cli("bench", model, "--shape", "other=1x2")):
        assert r"[/bold]\x1b[31m:smile:\r" in ran.out + ran.err
        assert not {"\x1b", "\r"} & set((ran.out + ran.err).replace("\r\n", "\n"))


def test_a_wrong_scratchpad_is_exit_1(cli, model_file, monkeypatch):
    monkeypatch.setattr(ortkit.Scratchpad, "run", lambda self, feeds: {"y": feeds["x"]})
    ran = cli("bench", model_file, "--scenario", "scratchpad", *QUICK, "--json")
    assert ran.status == 1
    assert ran.json["findings"][0]["failed"]
    assert "DIFFER" in ran.err


def test_a_failure_part_way_keeps_what_had_finished(cli, model_file):
    ran = cli("bench", model_file, "--scenario", "single,coarse", *QUICK, "--json")
    assert ran.status == 2
    assert (ran.json["complete"], len(ran.json["results"])) == (False, 2)
    assert "coarse scenario cannot apply" in ran.json["stop_reason"]


def test_a_fault_in_ortkit_itself_shows_no_traceback_unless_asked(cli, model_file, monkeypatch):
    monkeypatch.setattr(ortkit.Session, "placement", lambda self: 1 / 0)
    ran = cli("bench", model_file, *SINGLE)
    assert ran.status == 2
    assert "ZeroDivisionError" in ran.err
    assert "Traceback" not in ran.err
    monkeypatch.setenv("ORTKIT_TRACEBACK", "1")
    assert "Traceback" in cli("bench", model_file, *SINGLE).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "one of MODEL, --model-dir and --demo"),
        ("model.onnx --demo", "only one of"),
        ("modle.onnx", "Did you mean 'model.onnx'"),
        ("empty.onnx", "empty"),
        ("model.onnx --iteration 3", "--iterations"),
        ("model.onnx --iterations many", "--iterations"),
        ("model.onnx --iterations 0", "from 1 to 1,000,000"),
        ("model.onnx --iterations 99999999999", "from 1 to 1,000,000"),
        ("model.onnx --warmup -1", "--warmup must be from 0"),
        ("model.onnx --callers 100000", "from 1 to 1,024"),
        ("model.onnx --pool-size 0", "pool"),
        ("model.onnx --pool-size 1000000", "pool"),
        ("model.onnx --intra-threads 1000000", "intra"),
        ("model.onnx --batch-sizes 4,0", "--batch-sizes must be from 1"),
        ("model.onnx --batch-sizes 4,x", "whole numbers"),
        ("model.onnx --batch-sizes ,", "is empty"),
        ("model.onnx --candidates 10", "less than --candidates"),
        ("model.onnx --keep 0", "--keep must be from 1"),
        ("model.onnx --seed -1", "--seed must be from 0"),
        ("model.onnx --timeout 0", "above 0"),
        ("model.onnx --timeout nan", "above 0"),
        ("model.onnx --scenario singel", "Did you mean 'single'"),
        ("model.onnx --scenario coarse", "--coarse-model"),
        ("model.onnx --coarse-model gone.onnx", "gone.onnx does not exist"),
        ("model.onnx --provider cpuu", "Did you mean 'cpu'"),
        ("model.onnx --options gone.toml", "gone.toml"),
        ("model.onnx --dim m=2", "'m'"),
        ("model.onnx --dim n=2,0", "1 or more"),
        ("model.onnx --dim n=1,024", "not a size"),
        ("model.onnx --dim n=" + "1," * 64 + "1", "limit is 64"),
        ("model.onnx --dim n=1,2 --save-inputs inputs.npz", "one shape"),
        ("model.onnx --scenario sever", "Did you mean 'server'"),
        ("model.onnx --rate 10", "Add --scenario server"),
        ("model.onnx --scenario server --rate 0", "--rate must be from"),
        ("model.onnx --scenario server --rate nan", "--rate must be from"),
        ("model.onnx --scenario server --rate fast", "takes numbers"),
        ("model.onnx --scenario server --rate 1,500,000", "takes numbers"),
        ("model.onnx --queue-size 0", "queue_size"),
        ("model.onnx --max-batch 0", "max_batch"),
        ("model.onnx --max-delay-ms -1", "max_delay_ms"),
        ("model.onnx --pad lenght", "'lenght'"),
        ("model.onnx --no-batching --max-batch 4", "contradicts"),
        ("model.onnx --output gone/report.json", "folder does not exist"),
        ("model.onnx --output .", "it is a folder"),
        ("model.onnx --output model.onnx", "would replace"),
        ("model.onnx --save-inputs gone/inputs.npz", "--save-inputs"),
        ("--demo --batch-sizes 1000000", "is free"),
        ("--demo --candidates 1000000", "is free"),
    ],
)
def test_bad_input_is_exit_2_before_anything_is_timed(
    cli, model_file, monkeypatch, arguments, message
):
    monkeypatch.chdir(model_file.parent)
    monkeypatch.setattr("ortkit.bench.budget.free_memory_bytes", lambda: 1 << 30)
    model_file.with_name("empty.onnx").touch()
    ran = cli("bench", *arguments.split(), "--json")
    assert ran.status == 2
    assert message in ran.err
    assert message in ran.json["error"]
    assert "single..." not in ran.err
    assert "Unexpected" not in ran.err


def test_an_unknown_command_is_exit_2_with_nothing_on_stdout(cli):
    ran = cli("bnech")
    assert (ran.status, ran.out) == (2, "")
    assert "ortkit --help" in ran.err
