import numpy as np
import pytest

import graphs
import ortkit
from ortkit import Cascade

VALUES = np.random.default_rng(0).permutation(40).astype(np.float32)


class Stage:
    def __init__(self, score=lambda feeds: feeds["x"]):
        self.score, self.seen = score, []

    def __call__(self, feeds):
        self.seen.append(feeds)
        return self.score(feeds)


def test_the_fine_stage_ranks_the_best_of_the_coarse(engine):
    negate = engine.session(graphs.unary("Neg", ["n"]))
    fine = Stage(lambda feeds: negate.run(feeds)["y"])
    ranking = Cascade(Stage(), fine, keep=3).rank({"x": VALUES})
    assert VALUES[ranking.indices].tolist() == [37, 38, 39]
    assert ranking.scores.tolist() == [-37, -38, -39]
    assert len(fine.seen[0]["x"]) == 3


def test_always_comes_on_top_of_keep():
    worst, best = int(VALUES.argmin()), int(VALUES.argmax())
    ranking = Cascade(Stage(), Stage(), keep=2).rank({"x": VALUES}, always=[worst, best, worst])
    assert ranking.scores.tolist() == [39, 38, 0]


@pytest.mark.parametrize(("count", "coarse_calls", "ranked"), [(0, 0, 0), (30, 0, 30), (31, 1, 16)])
def test_the_threshold(count, coarse_calls, ranked):
    coarse = Stage()
    ranking = Cascade(coarse, Stage()).rank({"x": VALUES[:count]})
    assert (len(coarse.seen), len(ranking.indices)) == (coarse_calls, ranked)


def test_ties_keep_their_order_and_unsigned_scores_do_not_wrap():
    ranking = Cascade(Stage(), Stage()).rank({"x": np.uint8([[0], [5], [5], [9]])})
    assert ranking.indices.tolist() == [3, 1, 2, 0]


def test_feeds_without_candidates_are_passed_whole():
    fine, state = Stage(), np.zeros((2, 40, 8))
    Cascade(Stage(), fine, keep=4).rank({"x": VALUES, "query": np.ones((1, 8)), "rate": 16000})
    feeds = {"x": VALUES, "state": state, "scales": np.ones(3)}
    Cascade(Stage(), fine, keep=4, batch_axes={"x": 0, "state": 1}).rank(feeds)
    assert [[np.shape(value) for value in seen.values()] for seen in fine.seen] == [
        [(4,), (1, 8), ()],
        [(4,), (2, 4, 8), (3,)],
    ]
    with pytest.raises(ortkit.InputError, match="batch_axes"):
        Cascade(Stage(), fine).rank(feeds)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda feeds: feeds["x"][1:], "one number for each of its 40 rows"),
        (lambda feeds: {"y": feeds["x"]}, "one number"),
        (lambda feeds: [[1], [1, 2]], "one number"),
        (lambda feeds: np.where(feeds["x"] == 7, np.nan, 0), "NaN"),
    ],
)
def test_scores_that_cannot_be_ranked(score, message):
    with pytest.raises(ortkit.RunError, match=f"coarse stage.*{message}"):
        Cascade(score, Stage()).rank({"x": VALUES})


def test_bad_arguments():
    with pytest.raises(ortkit.OptionsError, match="keep"):
        Cascade(Stage(), Stage(), keep=0)
    for row in (40, -1, 1.0):
        with pytest.raises(ortkit.InputError, match="from 0 to 39"):
            Cascade(Stage(), Stage()).rank({"x": VALUES}, always=[row])
    rank = Cascade(Stage(), Stage()).rank
    for always in (0, None, np.array(0)):
        with pytest.raises(ortkit.InputError, match="list of row indices"):
            rank({"x": VALUES}, always)
    with pytest.raises(ortkit.InputError, match="not list"):
        rank([VALUES])
    with pytest.raises(ortkit.InputError, match="Feed 'x'"):
        rank({"x": [np.ones(2), np.ones(3)]})


def test_text_reaches_the_fine_stage_unchanged():
    def fine(feeds):
        assert feeds["x"].tolist() == ["b\0"]
        return [1]

    assert Cascade(lambda _: [0, 1], fine, 1, 0).rank({"x": ["a", "b\0"]}).indices == [1]
