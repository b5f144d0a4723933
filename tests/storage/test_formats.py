import dataclasses

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cocolab
from cocolab.storage import Blocks, Csr, Fkw
from cocolab.storage.choice import FORMATS, encode, smallest, stored_weights
from tests.support import with_patterns

ONE, TWO = (1, 3, 4, 5), (1, 3, 4, 7)


@st.composite
def weights(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shape = (draw(st.integers(1, 9)), draw(st.sampled_from([1, 3, 29, 257])), 3, 3)
    kept = rng.random(shape) < draw(st.sampled_from([0, 0.05, 0.5, 1]))
    return rng.standard_normal(shape, np.float32) * kept


@given(weights(), st.sampled_from(list(FORMATS)), st.booleans())
def test_every_format_gives_the_weight_back(weight, kind, reorder):
    storage = encode(weight, kind, reorder=reorder)
    storage.check()
    np.testing.assert_array_equal(storage.to_dense(), weight)
    assert storage.weight.size == stored_weights(weight)[kind]
    assert smallest(weight).nbytes <= storage.nbytes


@given(weights())
def test_csr_is_scipys(weight):
    ours, theirs = Csr.from_dense(weight), scipy.sparse.csr_array(weight.reshape(len(weight), -1))
    np.testing.assert_array_equal(ours.offset, theirs.indptr)
    np.testing.assert_array_equal(ours.index, theirs.indices)
    np.testing.assert_array_equal(ours.weight.ravel(), theirs.data)


def worked_example():
    weight = np.zeros((3, 4, 9), np.float32)
    for f, row in enumerate([(TWO, ONE, (), ONE), ((), (), TWO, ()), (ONE, (), (), TWO)]):
        for channel, taps in enumerate(row):
            weight[f, channel, list(taps)] = 10 * f + channel + 1
    return weight.reshape(3, 4, 3, 3)


def test_fkw_arrays_of_a_worked_example():
    fkw = Fkw.from_dense(worked_example())
    assert fkw.pattern_set == (ONE, TWO)
    assert fkw.offset.tolist() == [0, 1, 3, 6]
    assert fkw.reorder.tolist() == [1, 2, 0]
    assert fkw.index.tolist() == [2, 0, 3, 1, 3, 0]
    assert fkw.stride.tolist() == [[0, 0, 1], [0, 1, 2], [0, 2, 3]]
    assert fkw.weight[:, 0].tolist() == [13, 21, 24, 2, 4, 1]
    assert (fkw.index_bytes, fkw.nbytes) == (4 + 3 + 6 + 9 + 8, 30 + 24 * 4)


def test_without_reorder_filters_keep_their_order():
    assert Fkw.from_dense(worked_example(), reorder=False).reorder.tolist() == [0, 1, 2]


def test_a_kept_weight_that_is_zero_adds_no_pattern():
    weight = worked_example()
    weight[0, 1, 0, 1] = 0
    assert Fkw.from_dense(weight).pattern_set == (ONE, TWO)


@pytest.mark.parametrize(("channels", "width"), [(256, 1), (257, 2)])
def test_indices_are_the_narrowest_that_fit(channels, width):
    layer = with_patterns(nn.Conv2d(channels, 2, 3), keep=1)
    assert Fkw.from_dense(layer.weight.detach().numpy()).index.itemsize == width


@pytest.mark.parametrize("form", [Fkw, Csr, Blocks])
def test_an_index_out_of_place_is_refused(form):
    sound = form.from_dense(worked_example())
    for name, array in sound.arrays.items():
        wrong = [array[:-1], array.astype(np.int64)]
        if name != "weight":
            wrong.append(array.copy())
            wrong[-1].flat[-1] = 200
        for damaged in wrong:
            with pytest.raises(cocolab.Error):
                dataclasses.replace(sound, **{name: damaged}).check()


def test_fkw_index_is_70_percent_smaller_than_csr_on_vgg16(pruned_vgg):
    weights = [w.detach().numpy() for w in pruned_vgg.parameters() if w.ndim == 4]
    fkw, csr = (sum(form.from_dense(w).index_bytes for w in weights) for form in (Fkw, Csr))
    kept = sum(int(torch.count_nonzero(torch.from_numpy(w))) for w in weights)
    assert 2 * kept <= csr + 2000 < 2.05 * kept  # CSR has 16-bit columns, and no wider
    assert fkw <= 0.3 * csr
