import copy
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from cocolab.errors import InputError
from cocolab.pruning import Recipe

PLUS = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(),
        Recipe(patterns=None, connectivity=3.6, pointwise=2, block=(4, 2)),
        Recipe(patterns="pconv"),
        Recipe(patterns=[PLUS], entries=5),
        Recipe(layers={"b*": {"block": [2, 2], "patterns": [PLUS]}, "a": None}),
    ],
)
def test_a_recipe_survives_json_pickling_and_copying(recipe):
    for twin in (
        Recipe.from_json(recipe.to_json()),
        pickle.loads(pickle.dumps(recipe)),
        copy.deepcopy(recipe),
        dataclasses.replace(recipe),
    ):
        assert twin == recipe
        assert hash(twin) == hash(recipe)


def test_equal_things_spelled_differently_are_one_recipe():
    spellings = [[PLUS], np.array([PLUS]), torch.tensor([PLUS]).bool(), [torch.tensor(PLUS), PLUS]]
    assert len({Recipe(patterns=masks) for masks in spellings}) == 1
    assert Recipe(patterns=np.int64(8), connectivity=np.float32(2)) == Recipe(connectivity=2)


def test_the_order_of_layers_matters():
    assert Recipe(layers={"*": None, "a": {}}) != Recipe(layers={"a": {}, "*": None})


def test_a_recipe_cannot_be_changed():
    layers = {"a": {"connectivity": 2}}
    recipe = Recipe(layers=layers)
    layers["a"]["connectivity"] = 3
    assert recipe.layers == {"a": {"connectivity": 2}}
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.entries = 3
    with pytest.raises(TypeError):
        recipe.layers["a"]["connectivity"] = 3


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"patterns": 0}, "patterns"),
        ({"patterns": True}, "patterns"),
        ({"patterns": 2.5}, "patterns"),
        ({"patterns": "8"}, "patterns"),
        ({"patterns": []}, "patterns"),
        ({"patterns": PLUS}, "list of 3x3 masks"),
        ({"patterns": [np.full((3, 3), 2)]}, "zeros and ones"),
        ({"patterns": [np.zeros((3, 3))]}, "keeps nothing"),
        ({"patterns": "pconv", "entries": 3}, "entries is 3"),
        ({"entries": 10}, "entries"),
        ({"connectivity": 0.5}, "at least 1"),
        ({"connectivity": float("nan")}, "connectivity"),
        ({"pointwise": float("inf")}, "pointwise"),
        ({"block": 0}, "block"),
        ({"block": (1, 2, 3)}, "block"),
        ({"allocation": "globel"}, "global"),
        ({"allocation": "even"}, "uniform"),
        ({"conectivity": 2}, "Did you mean 'connectivity'"),
        ({"layers": ["a"]}, "layers must be a dict"),
        ({"layers": {"a": 2}}, r"layers\['a'\]"),
        ({"layers": {"a": {"entries": 0}}}, r"layers\['a'\]: entries"),
        ({"layers": {"a": {"rate": 2}}}, "Unknown field 'rate'"),
    ],
)
def test_an_impossible_recipe_is_refused(fields, complaint):
    with pytest.raises(InputError, match=complaint):
        Recipe(**fields)


def test_hand_written_json_needs_no_version():
    text = '\ufeff{"patterns": 6.0,\r\n "layers": {"fc": null}}'
    expected = Recipe(patterns=6, layers={"fc": None})
    assert Recipe.from_json(text) == Recipe.from_json(text.encode("utf-8")) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"patterns": 8', "not valid JSON"),
        ("[8]", "JSON object"),
        ('{"version": 2}', "version 2"),
        ('{"entries": 3, "entries": 4}', "'entries' 2 times"),
        ('{"cls": 1}', "Unknown recipe field"),
    ],
)
def test_bad_json_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        Recipe.from_json(text)


def test_a_recipe_of_version_1_opens_whole():
    saved = (Path(__file__).parents[1] / "formats" / "recipe-version-1.json").read_bytes()
    layers = {
        "layer4.*": {"patterns": [PLUS], "entries": 4, "connectivity": 2},
        "layer1": {"patterns": "pconv", "entries": 4},
        "tête": {"patterns": None, "pointwise": 1.5, "block": 1},
        "conv1": None,
    }
    rates = {"patterns": 6, "entries": 5, "connectivity": 3.6, "pointwise": 2, "block": (8, 4)}
    assert Recipe.from_json(saved) == Recipe(**rates, allocation="global", layers=layers)
