import gc
import itertools
import weakref

import torch
from hypothesis import given
from hypothesis import strategies as st

import cocolab
from cocolab.kernels.kernel import Buffer
from cocolab.runtime.memory import ALIGNMENT, place_buffers
from tests.support import small_network


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_buffers_that_live_together_never_overlap(described):
    lives = {Buffer(floats): sorted(moments) for floats, *moments in described}
    uses = [[buffer for buffer, life in lives.items() if now in life] for now in range(10)]
    offsets, size = place_buffers(uses, {})
    for buffer, offset in offsets.items():
        assert offset % ALIGNMENT == 0
        assert ALIGNMENT <= offset <= size - ALIGNMENT - 4 * buffer.floats
    for low, high in itertools.combinations(sorted(lives, key=offsets.get), 2):
        if lives[low][0] <= lives[high][1] and lives[high][0] <= lives[low][1]:
            assert offsets[low] + 4 * low.floats <= offsets[high]


def test_a_chain_needs_room_for_two():
    chain = [Buffer(1600) for _ in range(30)]
    _, size = place_buffers(list(itertools.pairwise(chain)), {})
    assert size == 2 * 6400 + 2 * ALIGNMENT


def test_a_sum_lies_over_its_residual_only_if_nothing_reads_that_later():
    source, residual, result = Buffer(100), Buffer(100), Buffer(100)
    uses = [[source, residual], [source, result, residual]]
    offsets, _ = place_buffers(uses, {result: residual})
    assert offsets[result] == offsets[residual] != offsets[source]
    offsets, _ = place_buffers([*uses, [residual]], {result: residual})
    assert len(set(offsets.values())) == 3


def test_a_dropped_network_frees_its_plan_and_its_module():
    x = torch.randn(1, 3, 8, 8)
    fast = cocolab.compile(small_network(), x, threads=1)
    fast(x)
    held = [weakref.ref(fast.build.plan), *map(weakref.ref, fast._variants._module.parameters())]
    del fast
    cocolab.compile(small_network(), x)  # torch remembers its latest export
    gc.collect()
    assert [reference() for reference in held] == [None] * len(held)


def test_compiling_again_and_again_leaves_next_to_nothing_behind():
    model, x = small_network(), torch.randn(1, 3, 8, 8)

    def objects_after(compiles):
        for _ in range(compiles):
            cocolab.compile(model, x)(x)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    assert objects_after(10) - before < 10 * 200  # torch.export alone leaves over 500 each time
