import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn

import cocolab
from cocolab.storage import Bcrc, Blocks
from cocolab.storage.choice import smallest
from tests.storage.test_formats import weights


def worked_example():
    weight = np.zeros((4, 6), np.float32)
    for row, columns in enumerate([(1, 4), (0, 3, 5)] * 2):
        weight[row, list(columns)] = [10 * row + column + 1 for column in columns]
    return weight


def test_the_arrays_of_a_worked_example():
    bcrc = Bcrc.from_dense(worked_example())
    assert bcrc.reorder.tolist() == [1, 3, 0, 2]
    assert bcrc.offset.tolist() == [0, 3, 6, 8, 10]
    assert bcrc.occurrence.tolist() == [0, 2, 4]
    assert bcrc.stride.tolist() == [0, 3, 5]
    assert bcrc.index.tolist() == [0, 3, 5, 1, 4]
    assert bcrc.weight.tolist() == [11, 14, 16, 31, 34, 36, 2, 5, 22, 25]
    assert (bcrc.index_bytes, bcrc.nbytes) == (4 + 5 + 3 + 3 + 5, 20 + 10 * 4)


@given(weights())
def test_it_gives_the_weight_back_and_lists_each_set_of_columns_once(weight):
    weight = np.concatenate([weight, 2 * weight[::2]])
    bcrc = Bcrc.from_dense(weight)
    bcrc.check()
    np.testing.assert_array_equal(bcrc.to_dense(), weight)
    assert bcrc.index.size == sum(map(len, {tuple(np.flatnonzero(row)) for row in weight}))
    assert smallest(weight).nbytes <= bcrc.nbytes


def test_damage_to_any_entry_is_refused():
    sound = Bcrc.from_dense(worked_example())
    for name, array in sound.arrays.items():
        wrong = [array[:-1], array[:0], array[None], array.astype(np.int64)]
        for place in range(len(array)) if name != "weight" else ():
            wrong.append(array.copy())
            wrong[-1][place] += 6 if name == "index" else 1
        for damaged in wrong:
            with pytest.raises(cocolab.Error):
                dataclasses.replace(sound, **{name: damaged}).check()


def test_a_file_holds_it_where_it_is_smallest(tmp_path):
    model, x = nn.Sequential(nn.Linear(300, 64), nn.Linear(64, 2)).eval(), torch.randn(1, 300)
    pruned = cocolab.prune(model, cocolab.Recipe(pointwise=4, block=16))
    weight = pruned[0].weight.detach().numpy()
    assert smallest(weight).nbytes == Bcrc.from_dense(weight).nbytes
    assert smallest(weight).index_bytes < Blocks.from_dense(weight).index_bytes / 2
    cocolab.compile(pruned, x, threads=1).save(tmp_path / "net.coco")
    assert b'"format":"bcrc"' in (tmp_path / "net.coco").read_bytes()
    torch.testing.assert_close(cocolab.load(tmp_path / "net.coco", threads=1)(x), pruned(x))


def test_it_is_no_value_of_the_storage_flag():
    with pytest.raises(cocolab.Error, match="not available"):
        cocolab.compile(nn.Linear(4, 4).eval(), torch.ones(1, 4), storage="bcrc")
