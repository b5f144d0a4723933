"""The processor's energy counters, RAPL, as Linux shows them for Intel and AMD."""

import re
from dataclasses import dataclass
from pathlib import Path

from cocolab.errors import Error

POWERCAP = Path("/sys/class/powercap")
# A package includes its cores and not its memory. `psys` and `intel-rapl-mmio` would count twice.
_ZONES, _COUNTED = "intel-rapl:*", re.compile(r"package-\d+(-die-\d+)?|dram")


class CounterError(Error):
    """The system has no energy counters that can be read."""


@dataclass(frozen=True)
class Zone:
    name: str
    counter: Path
    largest: int  # microjoules, after which it starts again from 0


class Counters:
    """Counts the joules since it was made.

    A counter may wrap in minutes, so ask more often than that.
    """

    def __init__(self, root: Path) -> None:
        names = {folder: _text(folder / "name") for folder in sorted(root.glob(_ZONES))}
        self.zones = [
            Zone(name, folder / "energy_uj", _number(folder / "max_energy_range_uj"))
            for folder, name in names.items()
            if _COUNTED.fullmatch(name)
        ]
        if all(zone.name == "dram" for zone in self.zones):
            raise CounterError(f"This system has no RAPL counter for its processor under {root}.")
        self._last = {zone: _number(zone.counter) for zone in self.zones}
        self._microjoules = 0

    def joules(self) -> float:
        for zone, last in self._last.items():
            now = self._last[zone] = _number(zone.counter)
            self._microjoules += now - last if now >= last else now + zone.largest - last
        return self._microjoules / 1e6


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except PermissionError:
        raise CounterError(
            f"You may not read {path}, which Linux keeps for root. An administrator can allow it."
        ) from None
    except OSError as error:
        raise CounterError(f"Cannot read {path}: {error.strerror}.") from None


def _number(path: Path) -> int:
    if not (text := _text(path)).isdecimal():
        raise CounterError(f"{path} holds {text[:20]!r}, and no count of microjoules.")
    return int(text)
