"""An `ExportedProgram` keeps its dynamic dimensions, its conditions and its structure."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import cocolab
from tests.support import assert_all_match, assert_matches


class Branching(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.writes = writes
        self.conv, self.drop = nn.Conv2d(3, 4, 1), nn.Dropout()

    def forward(self, x, *, extra, factor):
        y = self.drop(self.conv(x))
        if self.writes:
            y[:, 0] += 1
        if x.shape[2] % 2 == 0:
            y = y * factor
        return {"map": y, "others": (extra["rows"] + 1, None)}


def arguments(batch=2, height=4, rows=5):
    return (torch.randn(batch, 3, height, 4),), {"factor": 3, "extra": {"rows": torch.randn(rows)}}


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_dimensions_conditions_and_structure(is_loaded, tmp_path):
    model, batch = Branching(writes=not is_loaded).eval(), Dim("batch", max=8)
    shapes = {"x": {0: batch, 2: Dim.AUTO}, "extra": {"rows": {0: 2 * batch + 1}}, "factor": None}
    program = export(model, *arguments(), dynamic_shapes=shapes, strict=is_loaded)
    program = saved_and_loaded(program) if is_loaded else program
    text, ((x,), keywords) = str(program), arguments()
    fast = cocolab.compile(program, {"x": x, **keywords})
    assert str(program) == text and "dense" in set(fast.explain()["kernel"])
    fast.save(tmp_path / "net.coco")
    simple = cocolab.simplify(program, {"x": x, **keywords})
    args, kwargs = arguments(3, 6, 7)
    wanted = model(*args, **kwargs)
    program.state_dict["conv.weight"].data.zero_()
    for network in (fast, cocolab.load(tmp_path / "net.coco"), simple):
        found = network(*args, **kwargs)
        assert found["others"][1] is None
        assert_all_match([found["map"], found["others"][0]], [wanted["map"], wanted["others"][0]])
        for (given, named), cause in [
            (arguments(height=5), "only where .*2.* == 0"),
            (arguments(rows=7), "only where"),
            (arguments(9, rows=19), "to 8"),
        ]:
            with pytest.raises(cocolab.Error, match=cause):
                network(*given, **named)


def test_a_guard_on_one_of_several_unnamed_inputs():
    class Summing(nn.Module):
        def forward(self, *parts):
            return parts[0] + (parts[1].sum() if parts[1].shape[0] % 3 else 0)

    parts = torch.ones(2), torch.ones(4)
    graph = cocolab.simplify(export(Summing(), parts, dynamic_shapes=[(None, {0: Dim.AUTO})]))
    assert graph(parts[0], torch.ones(5)).tolist() == [6, 6]
    with pytest.raises(cocolab.Error, match="only where"):
        graph(parts[0], torch.ones(6))


def test_core_operators_get_the_same_kernels():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3), nn.ConvTranspose2d(8, 4, 2, 2)
    layers += (nn.GroupNorm(2, 4),)
    head = nn.Flatten(), nn.Linear(64, 16), nn.LayerNorm(16), nn.Linear(16, 5), nn.Softmax(1)
    model, x = nn.Sequential(*layers, *head).eval(), torch.randn(2, 3, 8, 8)
    program = export(model, (x,), dynamic_shapes=[{0: Dim.AUTO}]).run_decompositions()
    fast = cocolab.compile(program, x)
    assert list(fast.explain()["kernel"]) == list(cocolab.compile(model, x).explain()["kernel"])
    assert_matches(fast(x := torch.randn(3, 3, 8, 8)), model(x))


def test_a_program_can_be_pruned_as_a_module():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).eval(), torch.randn(2, 8, 5, 5)
    program = export(model, (x,), dynamic_shapes=[{0: Dim.AUTO}])
    with pytest.raises(cocolab.Error, match=r"simplify\(program\)\.to_module"):
        cocolab.prune(program, cocolab.Recipe())
    found, wanted = (
        cocolab.prune(each, cocolab.Recipe(), method="magnitude")
        for each in (cocolab.simplify(program).to_module(), model)
    )
    assert_matches(cocolab.compile(found, x[:1])(x[:1]), wanted(x[:1]))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3)])
def test_training_mode_is_refused(layer):
    with pytest.raises(cocolab.Error, match="exported in training mode"):
        cocolab.compile(export(layer, (x := torch.randn(2, 3),)), x)


@pytest.mark.parametrize("entry", [cocolab.simplify, cocolab.load_model])
def test_a_pt2_file_is_not_opened(entry):
    with pytest.raises(cocolab.Error, match=r"could run any code.*torch\.export\.load"):
        entry("net.pt2")
