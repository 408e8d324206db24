"""A recogniser is judged by what it spells, and not by the frame in which a letter appears."""

import numpy as np
import pytest

from judging import trial
from ortkit.measure.ctc import retimed
from ortkit.memory.spec import TensorSpec

SOUND = {"sound": TensorSpec(("batch", "samples"), np.float32)}
IDS = {"ids": TensorSpec(("batch", "tokens"), np.int64)}


def picks(frames):
    return np.array(["_AB".index(each) for each in frames])


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("_AA_B", "__A_B", "_AA_B"),
        ("A__B_", "_AB__", "A__B_"),
        ("_A_A_", "_AAA_", "_AAA_"),  # a double letter became one
        ("_AAA_", "_A_A_", "_A_A_"),
        ("_A_B_", "___BB", "___B_"),
        ("AB", "BA", "BA"),
        ("A______", "AAAAAA_", "AAAAAA_"),  # held for too long to be a matter of timing
    ],
)
def test_only_changes_that_spell_the_same_are_undone(old, new, result):
    assert retimed(picks(old), picks(new), 0).tolist() == picks(result).tolist()


def failures(change, inputs=SOUND, lengths=range(20, 60), classes=30):
    """`change` alters the top classes of a recording, which are a letter in every third frame."""
    random, old, new = np.random.default_rng(0), [], []
    for letters in lengths:
        frames = np.zeros(3 * letters, int)
        frames[::3] = random.integers(1, classes, letters)
        scores = random.normal(0, 2, (len(frames), classes))
        old.append(scores + 14 * np.eye(classes)[frames])
        change(frames)
        new.append(scores + 14 * np.eye(classes)[frames])
    return trial(old, new, "logits", inputs=inputs).failures(defaults=True)


def held_longer(frames):
    frames[1] = frames[0]


def lost(frames):
    frames[0] = 0


def test_a_letter_may_be_held_longer_but_not_lost():
    assert "accuracy" not in failures(held_longer)
    assert "worst position" not in failures(held_longer)
    assert "of its accuracy away from its commonest class" in failures(lost)


@pytest.mark.parametrize(
    ("frames", "scores"),
    [
        (np.s_[300], lambda old: old[301]),
        (np.s_[300:312], lambda old: old[301]),
        (np.s_[300:330], lambda old: old[300]),
        (np.s_[300:312], lambda old: old[300:312] - 9 * (old[300:312] < 8)),
    ],
    ids=["a lost letter", "a lost word", "a stuck letter", "wrong scores that spell the same"],
)
def test_a_long_recording_does_not_hide_a_ruined_stretch(frames, scores):
    random, old = np.random.default_rng(0), []
    for letters in range(200, 240):
        tops = np.zeros(3 * letters, int)
        tops[::3] = random.integers(1, 30, letters)
        old.append(random.normal(0, 1, (len(tops), 30)) + 14 * np.eye(30)[tops])
    new = [each.copy() for each in old]
    new[7][frames] = scores(old[7])
    found = trial(old, new, "logits", inputs=SOUND).failures(defaults=True)
    assert "worst position at row 7" in found


@pytest.mark.parametrize("other", [{"inputs": IDS}, {"lengths": [20] * 40}, {"classes": 9}])
def test_tags_boxes_and_events_are_each_an_answer(other):
    assert "worst position" in failures(held_longer, **other)
