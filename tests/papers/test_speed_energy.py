from pathlib import Path
from types import SimpleNamespace

import pytest

from cocolab.papers import reproduce
from cocolab.papers.speed import energy
from cocolab.papers.speed.counters import CounterError, Counters

LARGEST = 10_000_000
ZONES = {
    "intel-rapl:0": "package-0",
    "intel-rapl:0:0": "core",
    "intel-rapl:0:1": "dram",
    "intel-rapl:1": "package-1",
    "intel-rapl:2": "psys",
    "intel-rapl-mmio:0": "package-0",
}


@pytest.fixture
def powercap(tmp_path):
    (tmp_path / "intel-rapl").mkdir()
    for zone, name in ZONES.items():
        (tmp_path / zone).mkdir()
        (tmp_path / zone / "name").write_text(f"{name}\n")
        (tmp_path / zone / "max_energy_range_uj").write_text(f"{LARGEST}\n")
        (tmp_path / zone / "energy_uj").write_text("9000000\n")
    return tmp_path


def spend(powercap, microjoules):
    for counter in powercap.glob("*/energy_uj"):
        counter.write_text(f"{(int(counter.read_text()) + microjoules) % LARGEST}\n")


def test_packages_and_memory_count_once_each_however_often_they_wrap(powercap):
    counters = Counters(powercap)
    assert counters.joules() == 0
    for turn in range(1, 6):
        spend(powercap, 6_000_000)
        assert counters.joules() == 3 * 6 * turn


def test_a_call_gets_its_share_of_the_joules(powercap):
    meter, source = energy.meter_for(None, powercap)
    assert energy.millijoules(lambda: spend(powercap, 700), meter, 0.01) == pytest.approx(2.1)
    assert source.startswith("measured by RAPL")
    with pytest.raises(CounterError, match="stand still"):
        energy.millijoules(lambda: None, meter, 0)


def test_watts_multiply_the_time_and_are_no_measurement(powercap, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    meter, source = energy.meter_for(6, powercap)
    assert energy.millijoules(lambda: now.append(now[-1] + 0.25), meter, 1) == 1500
    assert source == "not measured: our time x the 6 W given"


def forbid(powercap, monkeypatch):
    """Tests may run as root, whom a file's mode does not stop."""
    read = Path.read_text

    def refusing(path, **options):
        if path.name == "energy_uj":
            raise PermissionError(13, "Permission denied")
        return read(path, **options)

    monkeypatch.setattr(Path, "read_text", refusing)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (forbid, "You may not read"),
        (lambda root, _: (root / "intel-rapl:1/energy_uj").write_text(""), "no count"),
        (lambda root, _: (root / "intel-rapl:1/energy_uj").unlink(), "Cannot read"),
        (lambda root, _: [f.write_text("psys") for f in root.glob("*/name")], "no RAPL counter"),
    ],
)
def test_without_counters_nothing_is_measured(powercap, monkeypatch, spoil, words):
    spoil(powercap, monkeypatch)
    found = reproduce("energy", scale="quick", powercap=powercap)
    assert found.table().ours.isna().all()
    assert set(found.table().verdict) == {"not measurable here"}
    assert words in found.notes()[0]


def test_an_estimate_is_labelled_and_is_never_set_against_a_chip(monkeypatch):
    monkeypatch.setattr(energy, "_measure", lambda subjects, *_: dict.fromkeys(subjects, (1, 2, 3)))
    table = reproduce("energy", scale="quick", watts=5).table()
    ours, chips = table[table.unit == "mJ"], table[table.unit == "x"]
    assert ours.what.str.endswith("(estimate)").all()
    assert set(ours.ours) == {2}
    assert chips.ours.isna().all()
    assert chips.published.max() == 40
