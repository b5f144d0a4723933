"""The grammar, and the blocks that are chosen from it."""

from collections import Counter
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from cocolab.explore.wootz import space
from cocolab.explore.wootz.sequitur import START, Name, sequitur

# Few letters, and runs of one, make the overlapping repeats that are hard.
runs = st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 6)), max_size=40)
texts = st.text("ab", max_size=120) | runs.map(lambda r: "".join(c * n for c, n in r))
tables = st.lists(
    st.tuples(*[st.sampled_from([0.3, 0.5])] * 6), min_size=1, max_size=12, unique=True
)


@settings(max_examples=400)
@given(texts)
def test_the_grammar_expands_to_its_input_and_keeps_both_invariants(text):
    grammar = sequitur(text)
    assert "".join(grammar.expansion()) == text
    places = {}
    for name, body in grammar.rules.items():
        assert name == START or len(body) > 1
        for position, pair in enumerate(pairwise(body)):
            first = places.setdefault(pair, (name, position))
            assert first in ((name, position), (name, position - 1))  # as in "aaa"
    uses = Counter(part for body in grammar.rules.values() for part in body)
    assert all(uses[name] > 1 for name in grammar.rules if name != START)
    leaves = {x: count for x, count in grammar.frequencies().items() if not isinstance(x, Name)}
    assert leaves == Counter(text)


def test_the_grammar_of_a_known_text():
    grammar = sequitur("abcdbcabcd")
    expansions = {
        "".join(grammar.expansion(name)): len(body) for name, body in grammar.rules.items()
    }
    assert expansions == {"bc": 2, "abcd": 3, "abcdbcabcd": 3}


def test_a_run_replaces_its_parts_only_if_they_never_occur_without_it():
    a, b, c = 0.3, 0.5, 0.7
    blocks = space.blocks_in(space.grammar_of([(a, b, b, c), (a, b, b, a), (c, b, b, a)]))
    assert blocks == [((0, a),), ((1, b), (2, b)), ((3, a),)]


@given(tables)
def test_blocks_cover_exactly_the_pieces_that_are_shared(configurations):
    blocks = space.blocks_in(space.grammar_of(configurations))
    counts = Counter(piece for each in configurations for piece in space.pieces_of(each))
    for each in configurations:
        covered = [piece for block in space.blocks_for(each, blocks) for piece in block]
        assert covered == [piece for piece in space.pieces_of(each) if counts[piece] > 1]
