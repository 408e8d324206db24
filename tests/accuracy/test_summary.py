import tracemalloc

import numpy as np
import pytest

from ortkit.accuracy.summary import Summary, Thresholds
from ortkit.errors import OptionsError

RNG = np.random.default_rng(0)


def summarize(a, b, name="y"):
    """Each row is a sample."""
    summary = Summary()
    for index, (first, second) in enumerate(zip(a, b, strict=True)):
        summary.add(f"row {index}", {name: np.array([first])}, {name: np.array([second])})
    return summary


def test_one_bad_sample_is_not_hidden_by_the_rest():
    a = np.tile(np.float32([2, 1]), (100, 1))
    b = a.copy()
    b[7], b[9] = (1, 2), (2, 1.1)
    summary = summarize(a, b)
    output = summary.outputs["y"]
    assert (output.worst_cosine, output.worst_cosine_at) == (pytest.approx(0.8), "row 7")
    assert output.mean_cosine == pytest.approx(0.998, abs=1e-4)
    assert (output.max_error, output.top_agreement, output.differing) == (1, 0.99, 2)
    assert [(each.label, each.top_changed) for each in output.worst] == [
        ("row 7", True),
        ("row 9", False),
    ]
    assert Thresholds(min_cosine=0.99).failures(summary) == [
        "Output 'y' has a cosine of 0.800000 at row 7, below --min-cosine 0.99."
    ]
    assert Thresholds(min_agreement=0.99, tolerance=1).failures(summary) == []
    assert "top class in 99% of" in Thresholds(min_agreement=0.995).failures(summary)[0]
    assert "off by 1 at row 7" in Thresholds(tolerance=0.5).failures(summary)[0]


@pytest.mark.parametrize("labels", [[3, 5], ["cat", "dog"], [True, False]])
def test_a_changed_label_fails_any_limit_but_an_agreement_that_allows_it(labels):
    summary = summarize(labels * 5, labels * 4 + labels[:1] * 2)
    assert summary.outputs["y"].top_agreement == 0.9
    assert "row 9" in Thresholds(min_cosine=0.5).failures(summary)[0]
    assert Thresholds(min_agreement=0.95).failures(summary)
    assert not Thresholds(min_agreement=0.9, min_cosine=0.99).failures(summary)


def test_lone_numbers_have_one_cosine_across_the_samples():
    output = summarize([[3.0], [4.0]], [[4.0], [3.0]]).outputs["y"]
    assert output.worst_cosine == output.mean_cosine == pytest.approx(24 / 25)
    assert output.top_agreement is None
    assert summarize([[3.0], [0.1]], [[4.0], [-0.1]], "logit").outputs["logit"].top_agreement == 0.5


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("logits", RNG.normal(size=(1, 64)), True),
        ("logits", RNG.normal(size=(1, 7, 9)), True),
        ("logits", RNG.normal(size=(1, 1)), False),
        ("out", RNG.normal(size=(1, 1000)), True),
        ("out", RNG.normal(size=(1, 10, 1, 1)), True),
        ("out", np.full((1, 64), 1 / 64), True),
        ("out", np.log(np.full((1, 64), 1 / 64)), True),
        ("out", [{"cat": 0.25, "dog": 0.75}], True),
        ("out", RNG.normal(size=(1, 384)), False),
        ("out", RNG.normal(size=(1, 3, 20, 20)), False),
        ("out", np.full((1, 100), 0.1), False),
        ("sentence_embedding", RNG.normal(size=(1, 300)), False),
        ("last_hidden_state", RNG.normal(size=(1, 5, 384)), False),
    ],
)
def test_what_looks_like_class_scores(name, value, expected):
    summary = Summary()
    summary.add("one", {name: value}, {name: value})
    assert summary.outputs[name].is_class_scores == expected


def test_agreement_is_asked_of_scores_and_not_of_the_embedding_beside_them():
    scores, vector = np.float32([[1, 2]]), RNG.normal(size=(1, 64))
    summary = Summary()
    summary.add("one", {"logits": scores, "v": vector}, {"logits": scores, "v": -vector})
    assert not Thresholds(min_agreement=1).failures(summary)
    assert Thresholds(min_agreement=1).failures(summarize(vector, -vector))


@pytest.mark.parametrize("wrong", [np.float32([[2, np.nan]]), np.ones((1, 3), "f"), None])
def test_what_no_number_tells_fails_every_limit(wrong):
    right = np.float32([[1, 2]])
    summary = Summary()
    for label, actual in (("good", right), ("bad", wrong), ("good", right)):
        summary.add(label, {"y": right}, {"y": actual})
    assert "differs at bad" in Thresholds(min_agreement=0).failures(summary)[0]
    assert not Thresholds().failures(summary)


def test_padding_is_left_out():
    a = np.float32([[[1, 2], [1, 2]]])
    b = np.float32([[[1, 2], [9, 0]]])
    output = Summary().output("logits")
    output.add("one", a, b, real=np.array([[[True, True], [False, False]]]))
    assert (output.top_agreement, output.max_error) == (1, 0)
    output.add("two", a, b)
    assert output.top_agreement == 0.75


def test_memory_does_not_grow_with_the_samples():
    summary, value = Summary(), RNG.normal(size=(1, 10))
    tracemalloc.start()
    held = []
    for count in (200, 300):
        for index in range(count):
            summary.add(f"line {index}", {"y": value}, {"y": -value})
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 10_000


@pytest.mark.parametrize("limit", ["tolerance", "min_cosine", "min_agreement"])
@pytest.mark.parametrize("value", [-2, float("nan")])
def test_a_limit_out_of_range_is_refused(limit, value):
    with pytest.raises(OptionsError, match=limit.replace("_", "-")):
        Thresholds(**{limit: value})
