"""Numbers and nesting far past any use are refused, wherever a user can write them."""

import pytest

import cocolab
from cocolab.cli.grids import configurations_from, grid_from
from tests.pruning.students import RECIPE, network, task

DIGITS = "9" * 400
VALUES = {
    "5,000 lists": "[" * 5000 + "]" * 5000,
    "400 lists": "[" * 400 + "]" * 400,
    "400 digits": DIGITS,
    "5,000 digits": "9" * 5000,
    "in a mask": f"[[{DIGITS}, 0, 0, 0, 0, 0, 0, 0, 0]]",
}
FIELDS = ["patterns", "entries", "connectivity", "pointwise", "block", "allocation", "layers"]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("value", VALUES)
def test_a_recipes_text(value):
    for field in (*FIELDS, "version"):
        with pytest.raises(cocolab.Error) as refusal:
            cocolab.Recipe.from_json(f'{{"{field}": {VALUES[value]}}}')
        assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("field", FIELDS)
def test_a_recipes_fields(field):
    for value in (10**400, 10**5000, nested(5000), [[10**400] * 9]):
        with pytest.raises(cocolab.Error, match=field):
            cocolab.Recipe(**{field: value})


@pytest.mark.parametrize(
    ("method", "setting"),
    [
        *(("admm", name) for name in ("epochs", "admm_share", "batch_size", "seed", "device")),
        *(("calibrate", name) for name in ("samples", "rounds", "memory")),
    ],
)
def test_a_methods_settings(method, setting):
    for value in (1e300, 10**400, 10**5000):
        with pytest.raises(cocolab.Error, match=setting):
            cocolab.prune(network(), RECIPE, data=task(), method=method, **{setting: value})


@pytest.mark.parametrize("value", ["5,000 lists", "400 digits", "5,000 digits"])
def test_grids_and_configurations(value, tmp_path):
    path = tmp_path / "file"
    for text in (f'{{"connectivity": [{VALUES[value]}]}}', f"connectivity: [{VALUES[value]}]"):
        path.write_text(text)
        with pytest.raises(cocolab.Error):
            grid_from(path, None)
    path.write_text(f"[[{VALUES[value]}]]")
    with pytest.raises(cocolab.Error):
        configurations_from(str(path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it(encoding, tmp_path):
    recipe = cocolab.Recipe.from_json('{"layers": {"tête": null}}'.encode(encoding))
    assert list(recipe.layers) == ["tête"]
    (path := tmp_path / "grid.yaml").write_text("# café\nconnectivity: [1, 2]", encoding)
    assert grid_from(path, None) == {"connectivity": [1, 2]}
