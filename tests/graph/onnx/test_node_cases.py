"""ONNX's own node tests: each passes or is refused by name, and none gives a wrong answer."""

import pytest

from cocolab.graph.calls.onnx_calls import REFERENCES
from cocolab.graph.calls.onnx_schemas import NEWEST_OPSET, OLDEST_OPSET, schema_of
from tests.graph.onnx.node_cases import cases, check, run_simplified

KNOWN_OPSET = 29  # the newest that the references were written for


@pytest.fixture(scope="module")
def outcomes():
    """None for a case that passes, a reason for one that is refused, or what went wrong."""

    def outcome(case):
        try:
            return check(case)
        except Exception as error:
            return error

    return [(case, outcome(case)) for case in cases()]


def test_most_cases_pass_and_none_gives_a_wrong_answer(outcomes):
    assert not {case.name: error for case, error in outcomes if isinstance(error, Exception)}
    passed = sum(outcome is None for _, outcome in outcomes)
    assert passed >= (1940 if NEWEST_OPSET >= KNOWN_OPSET else 0.75 * len(outcomes))


def test_each_case_still_passes_when_simplified_for_any_size_and_exported(outcomes):
    """Of the long expansions into simple operators, one in five; `node_cases` runs them all."""
    for number, (case, outcome) in enumerate(outcomes):
        if outcome is None and ("_expanded" not in case.name or number % 5 == 0):
            assert check(case, run_simplified) is None, case.name


def test_references_know_every_input_and_attribute_of_every_opset():
    unknown = {
        (op_type, name)
        for op_type, reference in REFERENCES.items()
        for opset in range(OLDEST_OPSET, min(NEWEST_OPSET, KNOWN_OPSET) + 1)
        if (schema := schema_of(op_type, opset))
        for name in (*schema.inputs, *schema.defaults)
        if not reference.knows(name)
    }
    assert not unknown
