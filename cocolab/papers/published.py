"""Figures as the papers give them, each with its source."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Published:
    """One row of a `published.csv`. `checked` says against what the value was verified."""

    paper: str
    table: str
    model: str
    dataset: str
    setting: str
    metric: str
    value: float
    unit: str
    device: str
    checked: str

    @property
    def source(self) -> str:
        return f"{self.paper}, {self.table}"

    @property
    def setup(self) -> str:
        return "; ".join(filter(None, [self.model, self.dataset, self.setting]))

    def less(self, other: "Published") -> "Published":
        """The difference between two accuracies of one table, in points."""
        points = (self.value - other.value) * {"%": 1, "fraction": 100}[self.unit]
        setting = f"{self.metric} of '{self.setting}' less that of '{other.setting}'"
        return replace(self, setting=setting, value=round(points, 6), unit="points")


@dataclass(frozen=True)
class Source:
    path: Path

    def rows(self) -> list[Published]:
        with self.path.open(encoding="utf-8", newline="") as file:
            rows: list[dict] = list(csv.DictReader(file))
        return [replace(Published(**row), value=float(row["value"])) for row in rows]

    def find(self, **columns: str) -> Published:
        """The one row that has exactly these values."""
        found = [row for row in self.rows() if columns.items() <= vars(row).items()]
        if len(found) != 1:
            raise LookupError(f"{self.path} has {len(found)} rows with {columns}.")
        return found[0]


PUBLISHED = Source(Path(__file__).with_name("published.csv"))
