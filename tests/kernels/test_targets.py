"""What the host is taken to be, on systems that these tests do not run on."""

import platform

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from cocolab.kernels import targets

# As LLVM reports them.
MACS = "arm64-apple-darwin24.0.0", "arm64", {}
LINUX = "aarch64-unknown-linux-gnu", "aarch64", {"neon": True, "crc": True, "lse": True}


@pytest.mark.parametrize(
    ("triple", "machine", "report", "has_dot"), [(*MACS, True), (*LINUX, True), (*LINUX, False)]
)
def test_arm_gets_sdot_where_the_system_has_it(triple, machine, report, has_dot, monkeypatch):
    monkeypatch.setattr(targets.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(targets, "_host_report", lambda: report)
    monkeypatch.setattr(targets, "target_named", targets.target_named.__wrapped__)  # uncached
    monkeypatch.setitem(__cpu_features__, "ASIMDDP", has_dot)
    host = targets.target_named("host")
    assert (host.name, host.dot.instruction) == ("neon", "sdot" if has_dot else "portable")
    assert targets.target_named("neon-dot").runs_here == has_dot
