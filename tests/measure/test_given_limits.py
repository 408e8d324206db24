"""--tolerance, --min-cosine and --min-agreement."""

import tracemalloc

import numpy as np
import pytest

from judging import Trial, trial
from ortkit.errors import OptionsError
from ortkit.measure.judge import Standard
from ortkit.measure.limits import Limits
from ortkit.samples.padding import Padding

RNG = np.random.default_rng(0)


def test_one_bad_sample_is_not_hidden_by_the_rest():
    a = np.tile(np.float32([2, 1]), (100, 1))
    b = a.copy()
    b[7], b[9] = (1, 2), (2, 1.1)
    found = trial(a, b, "logits")
    output = found.output
    assert (output.worst_cosine, output.cosine_gap.at) == (pytest.approx(0.8), "row 7")
    assert output.mean_cosine == pytest.approx(0.998, abs=1e-4)
    assert (output.error.value, output.agreement.value, output.differing) == (1, 0.99, 2)
    assert [(each.label, each.top_changed) for each in output.worst] == [
        ("row 7", True),
        ("row 9", False),
    ]
    assert found.failures(min_cosine=0.99) == (
        "Output 'logits' has a cosine of 0.800000 at row 7, below --min-cosine 0.99 "
        "(100 samples judged)."
    )
    assert "top class in 99% of" in found.failures(min_agreement=0.995)
    assert "off by 1 at row 7" in found.failures(tolerance=0.5)
    assert not found.failures(tolerance=1)


@pytest.mark.parametrize("labels", [[3, 5], ["cat", "dog"], [True, False]])
def test_a_changed_label_fails_any_limit_but_an_agreement_that_allows_it(labels):
    found = trial(labels * 50, labels * 49 + labels[:1] * 2)
    assert found.output.agreement.value == 0.99
    assert "row 99" in found.failures(min_cosine=0.5)
    assert found.failures(min_agreement=0.995)
    assert not found.failures(min_agreement=0.98, min_cosine=0.99)


@pytest.mark.parametrize("shape", [(300,), (300, 1), (300, 1, 1)])
def test_scores_of_one_number_are_compared_about_their_mean(shape):
    signal = RNG.normal(size=shape)
    a = signal - 11
    assert "about its mean" in trial(a, -signal - 11).failures(min_cosine=0.99)
    assert "about its mean" in trial(a, a + 1).failures(min_cosine=0.99)
    assert not trial(a, a + RNG.normal(0, 0.05, shape)).failures(min_cosine=0.99)


def test_one_number_that_never_changes_is_compared_about_zero():
    assert trial([[3.0]], [[3.1]]).output.worst_cosine == pytest.approx(1)
    assert trial([[3.0]], [[-3.0]]).output.worst_cosine == pytest.approx(-1)


def test_a_lone_logit_has_two_classes():
    assert trial([[3.0], [0.1]], [[4.0], [-0.1]], "logit").output.agreement.value == 0.5
    assert trial([[3.0], [0.1]], [[4.0], [-0.1]]).output.agreement.value is None


@pytest.mark.parametrize("damage", ["lost", "invented"])
def test_agreement_also_holds_away_from_the_commonest_class(damage):
    a = np.tile(np.float32([2, 0, 0]), (8, 400, 1))
    a[:, 50, 1] = 5
    b = a.copy()
    b[:, 50 if damage == "lost" else 70, 1] = 0 if damage == "lost" else 5
    found = trial(a, b, "logits")
    assert found.output.agreement.value > 0.99
    assert "away from its commonest class" in found.failures(min_agreement=0.99)


def test_agreement_is_asked_of_scores_and_not_of_the_embedding_beside_them():
    scores, vector = np.float32([[1, 2]]), RNG.normal(size=(1, 64))
    both = Trial({"logits": scores, "v": vector}, {"logits": scores, "v": -vector})
    assert not both.failures(min_agreement=1)
    assert trial(vector, -vector).failures(min_agreement=1)


@pytest.mark.parametrize("wrong", [np.float32([2, np.nan]), np.ones(3, "f")])
@pytest.mark.parametrize("limits", [{"min_agreement": 0}, {"defaults": True}])
def test_what_no_number_tells_fails_every_limit(wrong, limits):
    right = np.float32([1, 2])
    found = trial([right] * 3, [right, wrong, right])
    assert "differs at row 1" in found.failures(**limits)
    assert not found.failures()


def test_padding_is_left_out():
    a = np.float32([[[1, 2], [1, 2], [1, 2]]])
    b = np.float32([[[1, 2], [1, 2], [9, 0]]])
    padded = trial(a, b, "logits", padding=[Padding(np.array([[True, True, False]]), None)]).output
    assert (padded.agreement.value, padded.error.value, padded.kept.value) == (1, 0, 1)
    assert trial(a, b, "logits").output.agreement.value == pytest.approx(2 / 3)


def test_memory_does_not_grow_with_the_samples():
    value = RNG.normal(size=(1, 10))
    summary = trial(value, value).summary
    tracemalloc.start()
    held = []
    for count in (200, 300):
        for index in range(count):
            summary.add(f"line {index}", {"y": value}, {"y": -value})
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 10_000


@pytest.mark.parametrize("limit", ["tolerance", "min_cosine", "min_agreement", "min_kept"])
@pytest.mark.parametrize("value", [-2, float("nan")])
def test_a_limit_out_of_range_is_refused(limit, value):
    with pytest.raises(OptionsError, match=limit.replace("_", "-")):
        Limits(**{limit: value})


@pytest.mark.parametrize(
    ("shape", "standard", "needed"),
    [
        ((10,), Standard(Limits(min_agreement=0.99)), 299),
        ((10,), Standard(Limits(min_agreement=0.9)), 29),
        ((10,), Standard(Limits(min_cosine=0.99)), 100),
        ((10,), Standard(has_defaults=True), 100),
        ((10,), Standard(Limits(min_kept=0.999), has_defaults=True), 1000),
        ((50, 10), Standard(has_defaults=True), 32),
        ((50, 10), Standard(Limits(min_cosine=0.99)), 100),
        ((10,), Standard(), 0),
    ],
)
def test_how_many_samples_a_limit_needs(shape, standard, needed):
    a = RNG.normal(size=(12, *shape))
    assert trial(a, a, "logits").judge.holding_to(standard).samples_needed == needed


def test_a_cosine_that_passes_for_new_data_holds_on_new_data():
    """Each trial takes the strictest limit that passes, and tries it on as many new samples."""
    random, broken = np.random.default_rng(1), 0

    def cosines():
        a = random.normal(size=(100, 16))
        noise = random.normal(size=a.shape) * random.lognormal(-3.5, 0.4, (100, 1))
        return trial(a, a + noise).output.cosine_gap

    for _ in range(20):
        broken += cosines().value > cosines().bound
    assert broken <= 4  # with no margin, half would be
