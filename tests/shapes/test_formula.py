import operator
import pickle
import random

import pytest

import ortkit
from ortkit.shapes import algebra
from ortkit.shapes.context import guard
from ortkit.shapes.formula import Formula, UndecidedError, symbol

n, m = symbol("n"), symbol("m")


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (n + m - n, "m"),
        (2 * (n + 1) * m - 3, "2*m + 2*m*n - 3"),
        (5 - n, "5 - n"),
        (n * m * 384 // (n * 12), "32*m"),
        ((n // 2 + 1) // 2, "(n + 2) // 4"),
        (algebra.minimum(n, n + 1, 512), "min(n, 512)"),
        (algebra.broadcast(n, algebra.minimum(n, 512)), "n"),
        (2 * symbol("past + 1"), "2*(past + 1)"),
    ],
)
def test_formulas_simplify_and_equal_their_text(formula, text):
    assert formula == text
    assert {text: 1}[formula]
    assert pickle.loads(pickle.dumps(formula)) == formula


def test_a_formula_without_symbols_is_an_int():
    assert type((2 * n + 1) // 2 - n) is int
    assert 4 * n % 2 == 0


def test_evaluating_names_the_missing_dim():
    assert (n * m).evaluate({"n": 2, "m": 3, "other": 1}) == 6
    with pytest.raises(ortkit.ShapeError, match="'m'"):
        (n * m).evaluate({"n": 2})


def random_pair(chance, depth):
    """A formula, and the same calculation on plain numbers."""
    if not depth:
        leaf = chance.choice(["n", "m", "n", -3, 0, 1, 2, 7])
        return symbol(leaf) if isinstance(leaf, str) else leaf, lambda sizes: sizes.get(leaf, leaf)
    (left, first), (right, second) = (random_pair(chance, chance.randrange(depth)) for _ in "ab")
    divisor = chance.choice([2, 3, 4, -2])
    symbolic, plain = chance.choice(
        [
            *((each, each) for each in (operator.add, operator.sub, operator.mul)),
            (algebra.minimum, min),
            (algebra.maximum, max),
            (lambda a, b: (a + b) // divisor,) * 2,
            (lambda a, b: a % divisor,) * 2,
        ]
    )
    return symbolic(left, right), lambda sizes: plain(first(sizes), second(sizes))


def test_simplifying_and_printing_keep_the_value():
    chance = random.Random(0)
    for _ in range(600):
        formula, calculate = random_pair(chance, 5)
        for _ in range(5):
            sizes = {"n": chance.randrange(9), "m": chance.randrange(9)}
            value = formula.evaluate(sizes) if isinstance(formula, Formula) else formula
            assert value == eval(str(formula), dict(sizes)) == calculate(sizes), (formula, sizes)


@pytest.mark.parametrize(
    "arithmetic",
    [lambda d: sum(divmod(d, 4)), lambda d: abs(3 - d), lambda d: d << 2, lambda d: d >> 1],
)
def test_a_shape_functions_arithmetic_agrees_with_ints(arithmetic):
    formula = arithmetic(guard(n))
    assert [formula.evaluate({"n": size}) for size in range(9)] == list(map(arithmetic, range(9)))


@pytest.mark.parametrize(
    "arithmetic", [lambda d: (d + 7) & ~7, lambda d: 2**d, lambda d: d.bit_length(), round]
)
def test_arithmetic_without_a_formula_is_undecided_and_not_an_error(arithmetic):
    with pytest.raises(UndecidedError):
        arithmetic(guard(n))
