"""Today's networks have no row in torch, and their exports give torch's answers.

They run in their small forms, or with COCOLAB_SCALE=full at their usual sizes.
"""

import os
from pathlib import Path

import pytest
import torch

import cocolab
from figures.networks.catalogue import NETWORKS, YOLOX_FILE, network_of
from tests.emulation import needs, needs_emulator
from tests.export.support import CROSS, answer, link, on_x86_linux
from tests.support import assert_all_match, kernels_of

pytestmark = [on_x86_linux, needs("cc")]
pytest.importorskip("transformers")
ON_ARM = "shufflenet", "swin", "bert"


@pytest.mark.parametrize(
    ("name", "target", "compiler"),
    [
        *((name, "host", "cc") for name in NETWORKS),
        *(pytest.param(name, "neon", CROSS, marks=needs_emulator) for name in ON_ARM),
    ],
)
def test_the_whole_network_runs_from_c(name, target, compiler, tmp_path):
    if name == "yolox" and not Path(os.environ.get("COCOLAB_DATA", ""), YOLOX_FILE).exists():
        pytest.skip(f"needs {YOLOX_FILE} under $COCOLAB_DATA")
    network, example = network_of(name, small=os.environ.get("COCOLAB_SCALE") != "full")
    with torch.no_grad():
        wanted = network(*example)
    fast = cocolab.compile(network, example, target="neon", threads=2)  # which makes no code yet
    assert "torch" not in kernels_of(fast)
    fast.export(tmp_path, target=target)
    assert_all_match(answer(tmp_path, link(tmp_path, compiler), example, wanted), wanted)
