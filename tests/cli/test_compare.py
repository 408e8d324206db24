"""Live comparisons: the command line, the timing, and the limits."""

import psutil
import pytest

import graphs
from ortkit.cli import compare_sides
from ortkit.errors import RunError
from ortkit.report.reading import read_document
from ortkit.timing.rounds import Round
from ortkit.tools.compare.sides import SideTimer

QUICK = ("--iterations", 6, "--warmup", 1, "--provider", "cpu")


@pytest.fixture(autouse=True)
def folder(model_file, monkeypatch):
    monkeypatch.chdir(model_file.parent)
    graphs.save(graphs.double(), model_file.with_name("copy.onnx"))
    model_file.with_name("one.toml").write_text("intra_threads = 1")
    model_file.with_name("three.toml").write_text("intra_threads = 3")
    return model_file.parent


@pytest.fixture
def clock(monkeypatch):
    """Runs each turn for real, and then gives it the time that the test chose for its side."""
    time_cases, milliseconds, order = SideTimer.time_cases, {"A": 1, "B": 1}, []

    def timed(self, counts):
        order.append(letter := self.spec.letter)
        time_cases(self, counts)
        ms = milliseconds[letter]
        ms = ms(len(order)) if callable(ms) else ms
        return [Round((ms,) * count, ms * count) for count in counts]

    monkeypatch.setattr(SideTimer, "time_cases", timed)
    return milliseconds, order


def test_two_models(cli, folder):
    ran = cli("compare", "model.onnx", "copy.onnx", *QUICK, "--json", "--output", "c.json")
    assert ran.status == 0
    assert read_document("c.json").to_json() == ran.out
    [row], [output] = ran.json["rows"], ran.json["outputs"]
    assert [len(row[side]["samples_ms"]) for side in "ab"] == [6, 6]
    assert row["ratio"]["low"] < row["ratio"]["value"] < row["ratio"]["high"]
    assert (output["name"], output["agreement"], output["max_error"]) == ("y", "same", 0)
    assert (ran.json["b"]["label"], ran.json["measure"]) == ("copy.onnx", "latency")


@pytest.mark.parametrize(
    ("arguments", "threads"),
    [
        ("model.onnx --options-a one.toml --options-b three.toml", [1, 3]),
        ("model.onnx one.toml three.toml", [1, 3]),
        ("three.toml one.toml --model model.onnx", [3, 1]),
        ("model.onnx three.toml --options one.toml", [1, 3]),
        ("model.onnx model.onnx --options-a three.toml --options one.toml", [3, 1]),
        ("model.onnx one.toml three.toml --intra-threads 2", [2, 2]),
    ],
)
def test_ways_to_give_options(cli, arguments, threads):
    report = cli("compare", *arguments.split(), *QUICK, "--json").json
    assert [report[side]["options"]["intra_threads"] for side in "ab"] == threads
    is_noise = any("same model with the same options" in each for each in report["warnings"])
    assert is_noise == (threads[0] == threads[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no models"),
        ("model.onnx", "nothing to compare it with"),
        ("one.toml three.toml", "no models"),
        ("model.onnx copy.onnx --demo", "3 models"),
        ("model.onnx cpu cuda", "no file or folder 'cpu'"),
        ("model.onnx old.json", "with one other report"),
        ("model.onnx one.toml --options-b three.toml", "not both"),
    ],
)
def test_other_forms_are_shown_the_right_ones(cli, arguments, message):
    ran = cli("compare", *arguments.split())
    assert ran.status == 2
    assert message in ran.err
    assert "ortkit compare model.onnx --provider-a cpu --provider-b cuda" in ran.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fail-above 0.1", "a percentage such as 10%"),
        ("--fail-above -5%", "a percentage such as 10%"),
        ("--tolerance nan", "--tolerance must be"),
        ("--min-cosine 99", "--min-cosine must be"),
        ("--tolerance 0 --no-check-outputs", "Drop one"),
        ("--format json", "give --json"),
        ("--format markdown --json", "both say what to print"),
        ("--output copy.onnx", "would replace a file in use"),
        ("--provider-b nonesuch", "B (copy.onnx, nonesuch): "),
    ],
)
def test_bad_flags(cli, flags, message):
    ran = cli("compare", "model.onnx", "copy.onnx", *flags.split())
    assert ran.status == 2
    assert message in ran.err


def test_labels_say_what_differs():
    a, b = compare_sides.live_sides(["m.onnx"], [], (None, "cuda"), (None, None))
    assert (a.label(b), b.label(a)) == ("default provider", "cuda")


@pytest.mark.parametrize(
    ("b_ms", "verdict", "status"), [(1.25, "slower", 1), (1.08, "slower", 0), (0.5, "faster", 0)]
)
def test_fail_above(cli, clock, b_ms, verdict, status):
    milliseconds, order = clock
    milliseconds["B"] = b_ms
    ran = cli("compare", "model.onnx", "copy.onnx", *QUICK, "--fail-above", "10%")
    assert ran.status == status
    assert f"B is {verdict} than A: it takes {b_ms:.2f} times as long" in ran.out
    assert ("beyond --fail-above 10%" in ran.err) == bool(status)
    assert "".join(order) == "ABBA" * 3


def test_a_slowdown_that_is_in_doubt_passes_with_a_warning(cli, clock):
    clock[0]["B"] = lambda turn: 2.5 if turn % 2 else 0.8
    ran = cli("compare", "model.onnx", "copy.onnx", *QUICK, "--fail-above", "10%", "--json")
    assert ran.json["rows"][0]["ratio"]["value"] > 1.25
    assert (ran.status, ran.json["rows"][0]["verdict"]) == (0, "inconclusive")
    assert "cannot tell whether B keeps to --fail-above 10%" in ran.json["warnings"][0]


def test_each_size_has_a_row_and_a_wider_interval(cli, clock):
    clock[0]["B"] = lambda turn: 1 + turn % 4 / 10
    one, two = (
        cli("compare", "model.onnx", "copy.onnx", *QUICK, "--dim", sizes, "--json").json["rows"]
        for sizes in ("n=2", "n=2,5")
    )
    assert [(row["name"], row["b"]["items"]) for row in two] == [("n=2", 2), ("n=5", 5)]
    assert two[0]["ratio"]["high"] > one[0]["ratio"]["high"]


def test_finished_rounds_outlive_a_failure(cli, clock):
    def fail_late(turn):
        if turn > 6:
            raise RunError("The device is lost.")
        return 2

    clock[0]["B"] = fail_late
    ran = cli("compare", "model.onnx", "copy.onnx", *QUICK, "--json")
    assert (ran.status, ran.json["complete"]) == (2, False)
    assert ran.json["stop_reason"] == "The device is lost."
    assert ran.json["rows"][0]["a"]["iterations"] == 3


def test_the_other_side_has_no_threads_while_one_is_timed(cli, folder, monkeypatch):
    (folder / "many.toml").write_text("intra_threads = 33\nspin = false")
    time_case, threads = SideTimer._time_case, []

    def counting(*arguments):
        threads.append(psutil.Process().num_threads())
        return time_case(*arguments)

    monkeypatch.setattr(SideTimer, "_time_case", counting)
    cli("compare", "model.onnx", "copy.onnx", *QUICK, "--options", "many.toml")
    assert len(threads) == 12
    assert 16 < max(threads) - psutil.Process().num_threads() < 48


def test_pools_are_compared_by_throughput(cli, folder):
    (folder / "pool.toml").write_text("pool_size = 2\n[batching]\nmax_batch = 2")
    report = cli("compare", "model.onnx", "pool.toml", "--iterations", 16, "--json").json
    assert (report["measure"], report["settings"]["callers"]) == ("throughput", 4)
    assert report["b"]["options"]["batching"]["max_batch"] == 2
    assert report["rows"][0]["b"]["round_sizes"] == [4] * 4
    lone = cli("compare", "model.onnx", "pool.toml", *QUICK, "--callers", 1, "--json").json
    assert "B has no requests to merge" in lone["warnings"][0]


def test_a_fallback_to_the_cpu_is_a_warning(cli, engine):
    absent = "directml" if engine.device("auto").name.startswith("cuda") else "cuda"
    ran = cli("compare", "model.onnx", "--provider-b", f"{absent},cpu", *QUICK)
    assert f"B fell back to cpu, since {absent} could not run." in ran.out


@pytest.mark.webgpu
def test_two_providers(cli):
    report = cli("compare", "--demo", "--provider-b", "webgpu", *QUICK, "--json").json
    assert [report[side]["provider"] for side in "ab"] == ["cpu", "webgpu"]
    assert report["outputs"][0]["cosine"] > 0.9999
    assert any("nodes on the CPU" in warning for warning in report["warnings"])
