"""Formulas in free sizes, against the same arithmetic on whole numbers."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cocolab.graph import sizes
from cocolab.graph.sizes import Undecided, symbol

OPERATIONS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.floordiv: operator.floordiv,
    operator.mod: operator.mod,
    sizes.smaller: min,
    sizes.larger: max,
}
formulas = st.recursive(
    st.sampled_from("ab") | st.integers(-3, 8),
    lambda parts: st.tuples(st.sampled_from(list(OPERATIONS)), parts, parts),
    max_leaves=7,
)


def work_out(formula, names, functions):
    if isinstance(formula, tuple):
        function, *parts = formula
        return functions.get(function, function)(*(work_out(p, names, functions) for p in parts))
    return names.get(formula, formula)


@settings(max_examples=600)
@given(formulas, st.integers(0, 20), st.integers(0, 20))
def test_a_formula_has_the_value_and_the_bounds_of_its_arithmetic(formula, a, b):
    numbers = {"a": a, "b": b}
    try:
        wanted = work_out(formula, numbers, OPERATIONS)
    except ZeroDivisionError:
        assume(False)
    size = work_out(formula, {name: symbol(name) for name in numbers}, {})
    least, most = sizes.bounds(size)
    assert sizes.substitute(size, numbers) == wanted
    assert least <= wanted <= most


def test_formulas_that_are_equal_are_written_alike():
    a, b = symbol("a"), symbol("b")
    assert a * b * 12 // (a * 4) == 3 * b
    assert (a + 1) * (a - 1) - a * a == -1
    assert ((a - 1) // 2 + 1 - 1) // 2 + 1 == (a + 3) // 4
    assert symbol("a + b") != a + b


def test_a_question_that_depends_on_the_symbols_is_not_answered():
    a = symbol("a")
    assert a + 1 > 0
    assert not sizes.equal(a, -1)
    for question in (lambda: a > 0, lambda: sizes.equal(a, 1), lambda: bool(a)):
        with pytest.raises(Undecided):
            question()
