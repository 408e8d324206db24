"""The last line of a run that writes nothing gives the true cause."""

import pytest

from ortkit.optimize.tradeoffs import why_nothing
from ortkit.report.formats.optimize import Attempt, Speedup, TriedVersion

TWICE, SAME = Speedup(2, 1.9, 2.1, 8, 4), Speedup(1, 0.98, 1.02, 8, 8)
REFUSING = TriedVersion(name="int8", speedup=Speedup(3, 2.9, 3.1, 9, 3), samples=0, failure="No.")
WRONG = TriedVersion(name="int8", speedup=TWICE, samples=99, failure="No.", flags="--min-kept 0.9")
STOPPED = TriedVersion(name="int8", speedup=None, samples=16, failure="No.")


@pytest.mark.parametrize(
    ("status", "speedup", "versions", "words"),
    [
        ("inaccurate", None, [REFUSING], "3.0x as fast, but it would refuse some inputs"),
        ("inaccurate", None, [REFUSING, WRONG], "2.0x as fast, but its answers would change"),
        ("kept", SAME, [WRONG], "accept that with --min-kept 0.9"),
        ("kept", SAME, [STOPPED], "Too few layers are accurate enough in int8"),
        (
            "kept",
            Speedup(3.2, 0.99, 10, 9, 3),
            [],
            "may be 3.2x as fast. The timings are too noisy",
        ),
        ("not faster", Speedup(0.7, 0.6, 0.8, 0.08, 0.11), [], "A run takes only 0.08 ms"),
        ("not faster", SAME, [], "With int8 it is no faster"),
    ],
)
def test_the_cause_is_named_briefly(status, speedup, versions, words):
    attempt = Attempt(name="int8", status=status, speedup=speedup)
    line = why_nothing([attempt], versions, speedup if status == "kept" else None)
    assert words in line
    assert len(line) < 160
