"""The search, in real processes. Its moods differ in speed many times over, whatever the noise."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import graphs
import moody
import ortkit
import plugins
from ortkit.model.source import locate
from ortkit.samples import InputFlags
from ortkit.timing import cpu_load
from ortkit.tools.tune import candidate
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.search import Search
from ortkit.tools.tune.space import Space
from ortkit.tools.tune.tuner import Tuner

MOODY = ortkit.Options(provider="moody")


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Searches the given moods and nothing else, in short rounds."""
    plugins.installer(tmp_path, monkeypatch, "ortkit.providers")(
        "ortkit_moody", Path(moody.__file__).read_text(), name="moody"
    )
    monkeypatch.setattr(Space, "_changes", Space._provider_choices)
    monkeypatch.setattr(candidate, "_LONGEST_ROUND_SECONDS", 0.03)
    for name in ("_SCREENING", "_CONFIRMING"):
        monkeypatch.setattr(candidate, name, replace(getattr(candidate, name), most_rounds=6))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = set(psutil.Process().children())

    def run(moods, default=MOODY, **goal):
        monkeypatch.setenv("MOODS", moods)
        tuner = Tuner(default, InputFlags(), Goal(**{"budget_s": 600, **goal}))
        return tuner.run(locate(graphs.double())), tuner.winner

    yield run
    assert set(psutil.Process().children()) <= before
    assert not list(scratch.iterdir())


def outcomes(report):
    return {each.label.removeprefix("mood="): each.status for each in report.candidates}


def test_the_search_goes_on_past_crashes_and_wrong_answers(tune):
    report, winner = tune("crashes wrong asleep quick sloppy")
    assert outcomes(report) == {
        "default": "default",
        "crashes": "crashed",
        "wrong": "mismatch",
        "asleep": "dropped",
        "quick": "kept",
    }
    _, crashed, wrong, *_ = report.candidates
    assert "status 3 while loading the model" in crashed.reason
    assert "farewell" in crashed.reason
    assert "'y' differs at request 1, by 0.5 of the largest value" in wrong.reason
    assert (report.winner, report.confirmation.candidate) == (4, 4)
    assert report.confirmation.ratio.verdict == "faster"
    assert report.summary.startswith("mood=quick wins: in a fresh paired run")
    assert winner.provider_options == {"mood": "quick"}
    assert (winner.provider, winner.intra_threads is None) == ("moody", False)


@pytest.mark.slow
@pytest.mark.parametrize(("others", "busy"), [((0, 0), 0), ((5, 0), 1), ((0, 5), 1), ((5, 5), 1)])
def test_a_machine_that_is_busy_in_the_search_or_the_confirmation_gets_one_warning(
    tune, monkeypatch, others, busy
):
    readings = iter(reading for seconds in others for reading in [(0, 0), (10, seconds)])
    monkeypatch.setattr(cpu_load, "_cpu_seconds", lambda: next(readings))
    report, _ = tune("quick")
    assert sum("other processes took 50%" in each for each in report.warnings) == busy


@pytest.mark.slow
def test_a_winner_that_does_not_repeat_loses_to_the_default(tune):
    report, winner = tune("vain")
    assert outcomes(report)["vain"] == "kept"
    assert (report.winner, winner.provider_options) == (0, {})
    assert report.summary.startswith("The default wins. mood=vain led the search")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mood", "stage", "timeout"), [("hangs", "loading", 10), ("tires", "being timed", 150)]
)
def test_a_hang_is_recorded_and_passed_over(tune, monkeypatch, mood, stage, timeout):
    monkeypatch.setattr(candidate.SearchContext, "timeout", timeout)
    report, winner = tune(f"{mood} quick")
    assert outcomes(report)[mood] == "hung"
    assert stage in report.candidates[1].reason
    assert winner.provider_options == {"mood": "quick"}


@pytest.mark.slow
def test_a_busy_load_gets_more_time_and_is_never_called_hung(tune, monkeypatch):
    monkeypatch.setattr(candidate.SearchContext, "timeout", 3)
    report, winner = tune("toils compiles")
    assert outcomes(report) == {"default": "default", "toils": "unfinished", "compiles": "kept"}
    assert "still busy loading the model" in report.candidates[1].reason
    assert "Raise --budget" in report.candidates[1].reason
    assert winner.provider_options == {"mood": "compiles"}


def test_a_load_gets_twice_as_long_as_the_defaults_took():
    timeouts = []

    def call(task, stage, timeout, deadline, extension):
        timeouts.append(timeout)
        return MOODY, {}

    workers = SimpleNamespace(take=lambda: SimpleNamespace(call=call))
    for seconds in (1, 20):
        context = candidate.SearchContext(Goal(), SimpleNamespace(load_seconds=seconds), workers, 0)
        candidate.LoadedCandidate(context, MOODY, 1).load()
    assert timeouts == [15, 40]


@pytest.mark.slow
def test_a_best_candidate_that_crashes_later_is_not_chosen(tune):
    report, winner = tune("fickle rival")
    assert [each.status for each in report.candidates] == [
        "default",
        "crashed",
        "unfinished",
        "kept",
    ]
    assert [each.against for each in report.candidates] == [None, 0, 1, 0]
    assert winner.provider_options == {"mood": "rival"}


@pytest.mark.slow
def test_the_default_wins_over_slower_candidates(tune, monkeypatch):
    """With nothing to confirm yet, the search may use the time that is kept for that."""
    monkeypatch.setattr(Search, "_time_to_confirm", lambda search: 600)
    report, winner = tune("dozing")
    assert (report.winner, report.confirmation, winner.provider_options) == (0, None, {})
    assert report.summary == "The default wins: no candidate was better, of 1 timed."


@pytest.mark.slow
def test_precision_is_lowered_only_when_asked(tune):
    assert tune("sloppy", lower_precision=True)[1].provider_options == {"mood": "sloppy"}
    assert tune("wrong", tolerance=0.6)[1].provider_options == {"mood": "wrong"}


@pytest.mark.slow
def test_a_limit_on_p99_reduces_callers(tune):
    """The default answers one caller in 4 ms, and 32 in 128 ms."""
    report, _ = tune("", objective="throughput", max_p99_ms=60)
    assert 1 <= report.candidates[0].timings.callers <= 12
    report, _ = tune("", objective="throughput", max_p99_ms=60, callers=32)
    assert (report.candidates[0].timings.callers, report.within_limit) == (32, False)
    assert "over the limit of 60 ms" in report.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mood", "budget_s", "message"),
    [
        ("crashes", 60, "nothing can be tuned.*status 3"),
        ("hangs", 3, "--budget of 3 s is too short"),
    ],
)
def test_a_default_that_cannot_run_is_an_error(tune, mood, budget_s, message):
    with pytest.raises(ortkit.RunError, match=message):
        tune("", MOODY.replace(provider_options={"mood": mood}), budget_s=budget_s)


@pytest.mark.slow
def test_a_crash_under_a_choice_of_providers_points_at_the_plugins(tune):
    default = ortkit.Options(provider=["moody", "cpu"], provider_options={"mood": "crashes"})
    with pytest.raises(ortkit.RunError, match=r"status 3.*name one --provider"):
        tune("", default)
