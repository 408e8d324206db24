"""Each kind of output passes with a little noise, and fails when it is damaged."""

import numpy as np
import pytest

import graphs
from graphs import node, tensor
from judging import Trial, trial
from ortkit.measure.judge import Answer, Judge, Standard, describe_outputs
from ortkit.measure.limits import Limits
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph

each_seed = pytest.mark.parametrize("seed", range(3))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def boxes_and_scores(z):
    return np.concatenate([640 * sigmoid(z[:, :4]), sigmoid(2 * z[:, 4:] - 6)], axis=1)


# Its name, the shape of a sample, the output from standard normal values, and where to damage them.
KINDS = {
    "a number with an offset": ("y", (1,), lambda z: 1013 + z, np.s_[:]),
    "a reranker's score": ("logits", (1,), lambda z: z - 9, np.s_[:]),
    "the smallest of three numbers": ("y", (3,), lambda z: z * [500, 5, 0.01], np.s_[:, 2]),
    "numbers called logits": ("logits", (3,), lambda z: z + np.array([40, 3, 0]), np.s_[:, 2]),
    "numbers that look like classes": ("logits", (3,), lambda z: z / 20, np.s_[:, 2]),
    "a forecast's seasons": (
        "y",
        (24, 3),
        lambda z: z + 100 * np.arange(24)[:, None],
        np.s_[..., 0],
    ),
    "several labels": ("probs", (8,), lambda z: sigmoid(z + 8 * np.eye(8)[0]), np.s_[:, 1:]),
    "the logits of several labels": ("logits", (8,), lambda z: z + 8 * np.eye(8)[0], np.s_[:, 5]),
    "a rate that is tiny": ("y", (1,), lambda z: sigmoid(z / 2 - 8), np.s_[:]),
    "scores beside boxes": ("output0", (12, 60), boxes_and_scores, np.s_[:, 4:]),
    "boxes beside scores": ("output0", (12, 60), boxes_and_scores, np.s_[:, 2]),
    "scores after boxes": ("y", (5, 20), lambda z: boxes_and_scores(z).swapaxes(1, 2), np.s_[:, 4]),
    "one channel of an embedding": ("embedding", (64,), lambda z: z + 5, np.s_[:, 9]),
    "the first token": ("hidden", (32, 64), lambda z: z, np.s_[:, 0]),
    "one token of one text": ("hidden", (32, 64), lambda z: z, np.s_[17, 5]),
    "one row": ("embedding", (64,), lambda z: z, np.s_[17]),
    "class scores": ("logits", (10,), lambda z: 3 * z, np.s_[:]),
    "probabilities": ("y", (10,), lambda z: softmax(3 * z), np.s_[:]),
    "a thousand probabilities": ("y", (1000,), lambda z: softmax(4 * z), np.s_[:]),
    "a rare tag": ("logits", (16, 3), lambda z: z * [0, 2, 2] - [0, 4, 4], np.s_[..., 1]),
    "the classes of pixels": ("logits", (5, 6, 10), lambda z: 3 * z, np.s_[:, 1]),
    "features after a Relu": (
        "y",
        (64,),
        lambda z: np.maximum(z - np.arange(64) / 16, 0),
        np.s_[:],
    ),
    "bytes": (
        "y",
        (4, 4, 3),
        lambda z: np.clip(128 + 40 * z, 0, 255).astype(np.uint8),
        np.s_[..., 1],
    ),
}


@each_seed
@pytest.mark.parametrize("kind", KINDS)
def test_noise_passes_and_damage_is_caught(kind, seed):
    name, shape, make, place = KINDS[kind]
    random = np.random.default_rng(seed)
    z = random.normal(size=(120, *shape))
    noisy = z + random.normal(0, 0.015, z.shape)
    assert trial(make(z), make(noisy), name).failures(defaults=True, for_new_data=True) == ""
    noisy[place] += random.normal(0, 0.6, noisy[place].shape)
    assert repr(name) in trial(make(z), make(noisy), name).failures(defaults=True)


def test_the_worst_channel_is_named_with_its_error_against_spread():
    random = np.random.default_rng(0)
    a = 1000 + random.normal(size=(400, 3)) * [100, 10, 1]
    output = trial(a, a + np.array([1, 1, 0.5])).output
    assert output.channels == (
        pytest.approx(0.1, rel=0.1),
        pytest.approx(0.5, rel=0.1),
        "index 2 of axis 1",
    )


def test_texts_of_any_length_are_pooled():
    random = np.random.default_rng(0)
    a = [random.normal(size=(length, 16)) for length in random.integers(1, 30, 60)]
    b = [each + 0.02 for each in a]
    assert trial(a, b).output.channels.median == pytest.approx(0.02, rel=0.1)
    b[40][-1] *= -1
    assert "worst position at row 40" in trial(a, b).failures(defaults=True)


def test_a_near_tie_costs_little_and_a_confident_change_nearly_all():
    a = np.log([[0.5, 0.49, 0.01], [0.9, 0.09, 0.01]])
    swapped = a[:, [1, 0, 2]]
    for row, kept in enumerate((0.49 / 0.5, 0.09 / 0.9)):
        assert trial(a[[row]], swapped[[row]]).output.kept.value == pytest.approx(kept)
    assert trial(np.exp(a), np.exp(swapped)).output.kept.value == pytest.approx(0.58 / 1.4)


@each_seed
def test_swapped_near_ties_pass_though_agreement_falls(seed):
    random = np.random.default_rng(seed)
    a = random.normal(0, 2, (200, 20, 300))
    found = trial(a, a + random.normal(0, 0.1, a.shape), "logits")
    assert found.output.agreement.value < 0.95
    assert found.failures(defaults=True, for_new_data=True) == ""


@pytest.mark.parametrize(
    ("as_output", "noise", "is_good"),
    [(softmax, 0.095, True), (softmax, 0.19, False), (np.asarray, 0.19, False)],
)
def test_the_verdict_on_accuracy_kept_does_not_turn_on_which_near_ties_tip(
    as_output, noise, is_good
):
    random = np.random.default_rng(0)
    a = random.normal(0, 2, (18_000, 30))
    b = a + random.normal(0, noise, a.shape)
    truth = softmax(a)[range(len(a)), b.argmax(1)].sum() / softmax(a).max(1).sum()
    assert truth > 0.996 if is_good else 0.985 < truth < 0.99
    draws = zip(np.split(as_output(a), 120), np.split(as_output(b), 120), strict=True)
    found = [trial(old, new, "scores").output.kept for old, new in draws]
    assert np.mean([(each.bound >= 0.99) == is_good for each in found]) >= 0.95  # its confidence
    assert is_good or max(each.value for each in found) > 0.993  # so counting would be misled


def test_errors_that_all_favour_the_background_count_in_full():
    random = np.random.default_rng(0)
    a = random.normal(0, 4, (30_000, 3)) + np.array([9, 0, 0])
    b = a + np.array([0.4, 0, 0]) + random.normal(0, 0.02, a.shape)
    assert trial(a, b, "logits").failures(defaults=True)
    draws = zip(np.split(a, 30), np.split(b, 30), strict=True)
    passed = [not trial(*e, "logits").failures(defaults=True, for_new_data=True) for e in draws]
    assert sum(passed) <= 1


def test_scores_that_round_to_one_probability_lose_nothing():
    a = np.random.default_rng(0).normal(0, 2, (100, 4)).astype(np.float32)
    a[0] = [0.01, np.nextafter(np.float32(0.01), np.float32(1)), -3, -3]
    assert trial(a, a, "logits").output.kept.bound == pytest.approx(1)


def test_masked_classes_and_exact_ties_lose_nothing_on_average():
    a = np.random.default_rng(0).normal(0, 2, (100, 4))
    a[:, 3], a[::2, 2], a[::5, 1] = -np.inf, -1e9, a[::5, 0]
    assert trial(a, a, "logits").output.kept.bound == pytest.approx(1)
    assert trial(a, np.where(a == -1e9, -65504, a), "logits").output.kept.bound == pytest.approx(1)


def test_accuracy_is_also_kept_away_from_the_commonest_class():
    random = np.random.default_rng(0)
    a = random.normal(0, 8, (100, 50, 3)) - [0, 28, 28]
    found = trial(a, a - [0, 1.2, 1.2], "logits")
    assert found.output.kept.value > 0.99
    assert found.output.channels.worst < 0.2
    assert "of its accuracy away from its commonest class" in found.failures(defaults=True)


def test_a_label_may_change_with_a_near_tie_of_its_scores_but_not_alone():
    random = np.random.default_rng(0)
    a = random.normal(0, 2, (300, 100))
    b = a + random.normal(0, 0.06, a.shape)
    old, new = ({"label": each.argmax(1), "probabilities": softmax(each)} for each in (a, b))
    assert Trial(old, new).output.agreement.value < 0.99
    assert Trial(old, new).failures(defaults=True) == ""
    assert "'label' keeps" in Trial(old, new | {"label": b.argmin(1)}).failures(defaults=True)


def test_values_that_are_not_finite_on_both_sides_hide_nothing():
    a = np.random.default_rng(0).normal(size=(50, 4))
    a[::2, 0], a[::3, 1] = np.nan, -np.inf
    assert trial(a, a + 0.01).failures(defaults=True) == ""
    assert "of its spread" in trial(a, a + 0.5).failures(defaults=True)


def test_a_constant_output_may_change_only_a_little():
    a = np.full((20, 3), 7.0)
    assert trial(a, a + 0.001).failures(defaults=True) == ""
    assert trial(a, a + 3).failures(defaults=True)


def ending_in(operator, shape, *more, **attributes):
    nodes = [node(operator, ["x", "w"], ["z"], **attributes), *more]
    nodes += [node("Identity", nodes[-1].output, [name]) for name in ("y", "logits")]
    weights = {"w": np.ones(shape, np.float32)}
    return Graph(graphs.model(nodes, [tensor("x", None)], [tensor("y", None)], weights))


NORMAL = np.random.default_rng(0).normal
TRANSPOSED = node("Transpose", ["z"], ["turned"], perm=[0, 2, 1])


@pytest.mark.parametrize(
    ("name", "value", "evidence", "axis"),
    [
        ("logits", NORMAL(size=64), {}, 1),
        ("logits", NORMAL(size=(7, 9)), {}, 2),
        ("logits", NORMAL(size=1), {}, None),
        ("logits", NORMAL(size=(5, 24, 40)), {}, 1),
        ("logits", NORMAL(size=(24, 24, 5)), {}, 3),
        ("logits", NORMAL(size=(21, 16, 8)), {"graph": ending_in("Conv", (21, 3, 1, 1))}, 1),
        ("logits", NORMAL(size=(4, 4, 21)), {"graph": ending_in("MatMul", (3, 21))}, 3),
        ("logits", NORMAL(size=(9, 7)), {"graph": ending_in("MatMul", (3, 9), TRANSPOSED)}, 1),
        ("logits", NORMAL(size=(9, 7)), {"config": {"id2label": dict.fromkeys("abcdefghi")}}, 1),
        ("logits", NORMAL(size=3), {"config": {"problem_type": "regression"}}, None),
        ("y", NORMAL(size=(7, 64)), {"config": {"vocab_size": 64}}, 2),
        ("y", NORMAL(size=(7, 9)), {"graph": ending_in("MatMul", (3, 9))}, 2),
        ("y", NORMAL(size=1000), {}, 1),
        ("y", NORMAL(size=(10, 1, 1)), {}, 1),
        ("y", softmax(NORMAL(size=(30, 8, 8)), 0), {}, 1),
        ("y", np.log(softmax(NORMAL(size=64))), {}, 1),
        ("y", NORMAL(size=384), {}, None),
        ("y", NORMAL(size=(3, 20, 20)), {}, None),
        ("y", NORMAL(size=3) * 1000, {}, None),
        ("y", np.full(100, -0.1), {}, None),
        ("probs", sigmoid(NORMAL(size=8)), {}, None),
        ("sentence_embedding", NORMAL(size=300), {}, None),
        ("last_hidden_state", NORMAL(size=(5, 384)), {}, None),
    ],
)
def test_the_evidence_for_class_scores_and_their_axis(name, value, evidence, axis):
    scores = trial([value], [value], name, **evidence).output.output.scores
    assert (scores and scores.axis) == axis


@pytest.mark.parametrize(("level", "swing", "noise"), [(500, 3, 0.1), (15, 8, 0.25)])
def test_a_forecast_is_not_held_to_its_highest_hour(level, swing, noise):
    normal = np.random.default_rng(0).normal
    a = normal(level, swing, (200, 1)) + normal(size=(200, 24))
    found = trial(a, a + normal(0, noise, a.shape))
    assert not found.output.output.has_classes
    assert found.failures(defaults=True, for_new_data=True) == ""


@pytest.mark.parametrize("filler", [-1e4, -1e9, np.finfo("f").min, -np.inf])
def test_the_filler_of_a_mask_hides_no_error(filler):
    normal = np.random.default_rng(0).normal
    a, is_masked = normal(size=(200, 64)), normal(size=(200, 64)) > 0

    def failures(b):
        pair = (np.float32(np.where(is_masked, filler, each)) for each in (a, b))
        return trial(*pair, "values").failures(defaults=True)

    assert failures(a + 0.02) == ""
    assert "median channel" in failures(a + 0.3)
    assert "worst position at row 7" in failures(a + (np.arange(200) == 7)[:, None])


def test_a_top_class_is_a_label_in_any_dtype():
    nodes = [node("ArgMax", ["x"], ["top"]), node("Cast", ["top"], ["y"], to=2)]
    graph = Graph(graphs.model(nodes, [tensor("x", None)], [tensor("y", None)]))
    a = np.random.default_rng(0).integers(0, 20, (50, 16, 16), np.uint8)
    b = a.copy()
    b[3, 0, 0] += 20
    assert trial(a, b, graph=graph).failures(defaults=True) == ""
    b[:, 0] += 1
    assert "of its accuracy" in trial(a, b, graph=graph).failures(defaults=True)


def studied(given, declared, shape, state=()):
    """A judge that has studied one answer, which it takes for the outputs "logits" and "h"."""
    spec = TensorSpec(shape=declared, dtype=np.dtype("f"))
    inputs = {"x": TensorSpec(shape=given, dtype=np.dtype("f"))}
    outputs = describe_outputs(inputs, {"logits": spec, "h": spec})
    judge = Judge(outputs, Standard(Limits(min_kept=0.99), has_defaults=True), state)
    judge.study([Answer(dict.fromkeys(outputs, NORMAL(size=shape)))])
    return judge


@pytest.mark.parametrize(
    ("declared", "shape", "rows"),
    [
        (("n", 5), (200, 5), 200),
        (("sequence", 5), (200, 5), 1),
        (("T", 1, 5), (200, 1, 5), 1),
        (("n", "batch", 5), (200, 2, 5), 2),
    ],
)
def test_the_steps_of_one_sequence_are_not_many_samples(declared, shape, rows):
    judge = studied(declared, declared, shape)
    assert (judge.outputs["logits"].rows, judge.samples_needed > 1) == (rows, rows < 32)


def test_the_rows_of_a_fixed_batch_are_not_classes():
    output = studied((8, 128), (8, 1), (8, 1)).outputs["logits"]
    assert (output.has_classes, output.is_one_number, output.rows) == (False, True, 8)
    assert studied((8,), (8,), (8,)).outputs["logits"].has_classes


def test_state_is_never_held_to_its_top_class():
    limits = studied(("n", 5), ("n", 5), (9, 5), state=["h"]).limits
    assert (limits["logits"].min_kept, limits["h"].min_kept) == (0.99, None)


def test_integers_that_were_rounded_from_numbers_are_not_labels():
    graph = ending_in("MatMul", (3, 4), node("Cast", ["z"], ["whole"], to=7))
    a = np.random.default_rng(0).integers(0, 640, (200, 4))
    assert trial(a, a + 1, graph=graph).failures(defaults=True) == ""
    assert "of its spread" in trial(a, a + 60, graph=graph).failures(defaults=True)
    assert "of its accuracy" in trial(a % 5, a % 5 + 1, graph=graph).failures(defaults=True)


def test_agreement_does_not_lift_the_limits_of_numbers_beside_the_classes():
    normal = np.random.default_rng(0).normal
    a = {"logits": normal(0, 3, (200, 5)), "size": normal([20, 5, 0], 1, (200, 3))}
    found = Trial(a, a | {"size": a["size"] + 1})
    assert "'size' is off by" in found.failures(defaults=True, min_agreement=0.99)


@pytest.mark.parametrize("width", [3, 300])
def test_a_guess_at_classes_widens_no_limit(width):
    a = np.random.default_rng(0).normal(size=(120, width))
    found = trial(a, a + 0.01)
    assert found.output.output.scores.is_a_guess
    limits = found.judge.holding_to(Standard(has_defaults=True)).limits["y"]
    assert (limits.min_kept, limits.max_median_channel, limits.max_worst_channel) == (
        0.99,
        0.1,
        0.2,
    )
